//! `cargo xtask bench`: ours and its peers, in one run. It reports; a missed target is no failure.

mod activity;
mod approval;
mod beside;
mod caches;
mod changes;
mod chart;
mod churn;
mod command;
mod git;
mod idle;
mod images;
mod isolation;
mod large_copy;
mod marker;
mod memory;
mod network;
mod npm_mirror;
mod peers;
mod pipe;
mod project;
mod report;
mod sampling;
mod scale;
mod search;
mod secrets;
mod setting;
mod setup;
mod snapshots;
mod start;
mod terminal;
mod wire;
mod workloads;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use self::project::{furnish, furnish_and_trust};
use self::report::Row;
use self::setting::{Setting, Size};
use crate::{compile, packages};

/// A name, what prepares its setting, and what measures.
type Group = (&'static str, fn(Setting) -> Result<Setting>, fn(&Setting) -> Result<Vec<Row>>);

/// `setup` is last, since it takes as long as all the others.
const GROUPS: [Group; 25] = [
    ("pause", furnish_and_trust, start::after_a_pause),
    ("start", furnish_and_trust, start::back_to_back),
    ("first", furnish_and_trust, start::first),
    ("exec", furnish_and_trust, command::exec),
    ("churn", furnish_and_trust, churn::run),
    ("pipe", Ok, pipe::run),
    ("terminal", Ok, terminal::run),
    ("peers", furnish_and_trust, start::other_peers),
    ("images", furnish_and_trust, images::run),
    ("snapshots", furnish_and_trust, snapshots::run),
    ("git", Ok, git::run),
    ("command", Ok, command::run),
    ("marker", Ok, marker::run),
    ("idle", furnish_and_trust, idle::run),
    ("workloads", Ok, workloads::run),
    ("go", Ok, caches::go),
    ("npm", Ok, caches::npm),
    ("scale", Ok, scale::run),
    ("isolation", Ok, isolation::run),
    ("network", Ok, network::run),
    ("secrets", Ok, secrets::run),
    ("changes", Ok, changes::run),
    ("search", Ok, search::run),
    ("approval", Ok, approval::run),
    ("setup", Ok, setup::run),
];

#[derive(clap::Args)]
pub struct Options {
    /// The groups to run [default: all]
    #[arg(value_name = "NAME", value_parser = GROUPS.map(|(name, ..)| name))]
    names: Vec<String>,
    /// Leave this group out, such as `setup`, which makes two release builds
    #[arg(long, value_name = "NAME", value_parser = GROUPS.map(|(name, ..)| name), hide_possible_values = true)]
    skip: Vec<String>,
    /// Instead of the groups, compare the hot paths with those of the `sandboxd` and `sbx` in this directory
    #[arg(long, value_name = "DIR", conflicts_with_all = ["names", "skip"])]
    beside: Option<PathBuf>,
    /// Few samples on small inputs, only to see that each benchmark runs
    #[arg(long)]
    quick: bool,
    /// Use the debug build
    #[arg(long)]
    debug: bool,
    /// Also draw the ratios in this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let other = options.beside.as_deref().map(other_build).transpose()?;
    packages::install(&[packages::BUILD, packages::BENCH])?;
    let programs = if options.debug { compile::debug()? } else { compile::release()? };
    let size = if options.quick { Size::Quick } else { Size::Full };
    let machine = report::machine(&Setting::new(&programs, size)?)?;

    let (rows, failed) = match &other {
        Some(other) => {
            // No `sbx.toml`, which an earlier release cannot trust.
            let setting = |programs| Setting::new(programs, size).and_then(furnish);
            (beside::run(&setting(&programs)?, &setting(other)?)?, Vec::new())
        }
        None => run_groups(options, &programs, size),
    };

    println!("{}\n{machine}", report::table(&rows));
    if options.quick || options.debug {
        println!("\nWith --quick or --debug, these figures only show that the benchmarks run.");
    }
    if let Some(path) = &options.svg {
        std::fs::write(path, chart::draw(&rows)).with_context(|| format!("write {}", path.display()))?;
    }
    ensure!(failed.is_empty(), "these did not run to the end: {}", failed.join(", "));
    Ok(())
}

/// The absolute path of `dir`, since the benchmarks run its programs from other directories.
fn other_build(dir: &Path) -> Result<PathBuf> {
    for name in ["sandboxd", "sbx"] {
        ensure!(dir.join(name).is_file(), "--beside {}: the directory has no `{name}`", dir.display());
    }
    Ok(std::path::absolute(dir)?)
}

/// Runs the chosen groups. Returns their rows, those with a goal first, and the names of the groups that failed.
fn run_groups(options: &Options, programs: &Path, size: Size) -> (Vec<Row>, Vec<&'static str>) {
    let (mut rows, mut failed) = (Vec::new(), Vec::new());
    let has = |names: &[String], name: &str| names.iter().any(|listed| listed == name);
    let is_chosen = |name| (options.names.is_empty() || has(&options.names, name)) && !has(&options.skip, name);
    for (name, prepare, measure) in GROUPS.into_iter().filter(|(name, ..)| is_chosen(name)) {
        eprintln!("xtask: measuring {name}");
        let start = Instant::now();
        match Setting::new(programs, size).and_then(prepare).and_then(|setting| measure(&setting)) {
            Ok(more) => {
                eprintln!("{}xtask: {name} took {} s", report::lines(&more), start.elapsed().as_secs());
                rows.extend(more);
            }
            Err(error) => {
                eprintln!("xtask: {name}: {error:#}");
                failed.push(name);
            }
        }
    }
    rows.sort_by_key(|row| row.goal.is_none());
    (rows, failed)
}
