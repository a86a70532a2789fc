//! `cargo xtask bench`: ours and its peers, taking turns in one run. It reports; a missed target is no failure.

mod approval;
mod beside;
mod caches;
mod changes;
mod chart;
mod churn;
mod command;
mod git;
mod idle;
mod isolation;
mod marker;
mod memory;
mod network;
mod npm_mirror;
mod peers;
mod pipe;
mod report;
mod sampling;
mod scale;
mod secrets;
mod setting;
mod start;
mod terminal;
mod wire;
mod workloads;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::report::Row;
use self::setting::{Setting, Size};
use crate::{compile, packages};

type Group = fn(&Setting) -> Result<Vec<Row>>;

const GROUPS: [(&str, Group); 17] = [
    ("start", start::run),
    ("git", git::run),
    ("command", command::run),
    ("churn", churn::run),
    ("terminal", terminal::run),
    ("marker", marker::run),
    ("idle", idle::run),
    ("pipe", pipe::run),
    ("workloads", workloads::run),
    ("go", caches::go),
    ("npm", caches::npm),
    ("scale", scale::run),
    ("isolation", isolation::run),
    ("network", network::run),
    ("secrets", secrets::run),
    ("changes", changes::run),
    ("approval", approval::run),
];

#[derive(clap::Args)]
pub struct Options {
    /// The groups to run [default: all]
    #[arg(value_name = "NAME", value_parser = GROUPS.map(|(name, _)| name))]
    names: Vec<String>,
    /// Instead of the groups, compare the hot paths with those of the `sandboxd` and `sbx` in this directory
    #[arg(long, value_name = "DIR", conflicts_with = "names")]
    beside: Option<PathBuf>,
    /// Few rounds on small inputs, only to see that each benchmark runs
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
        Some(other) => (beside::run(&Setting::new(&programs, size)?, &Setting::new(other, size)?)?, Vec::new()),
        None => run_groups(&options.names, &programs, size),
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

/// Runs the groups in `names`, or all if it is empty. Returns their rows, and the names of those that failed.
fn run_groups(names: &[String], programs: &Path, size: Size) -> (Vec<Row>, Vec<&'static str>) {
    let (mut rows, mut failed) = (Vec::new(), Vec::new());
    let is_chosen = |name: &str| names.is_empty() || names.iter().any(|chosen| chosen == name);
    for (name, group) in GROUPS.into_iter().filter(|(name, _)| is_chosen(name)) {
        eprintln!("xtask: measuring {name}");
        match Setting::new(programs, size).and_then(|setting| group(&setting)) {
            Ok(more) => rows.extend(more),
            Err(error) => {
                eprintln!("xtask: {name}: {error:#}");
                failed.push(name);
            }
        }
    }
    (rows, failed)
}
