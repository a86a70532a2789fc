//! `cargo xtask fuzz`: each target of `fuzz/` under cargo-fuzz, for a set time.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{self, Run};
use crate::{packages, workspace};

const CARGO_FUZZ: &str = "cargo-fuzz@^0.13";

/// No input may take longer or need more, since one thread serves all of a user's sandboxes.
const BOUNDS: [&str; 3] = ["-timeout=5", "-malloc_limit_mb=256", "-max_len=2048"];

#[derive(clap::Args)]
pub struct Options {
    /// The targets to run [default: all]
    names: Vec<String>,
    /// How long to run each
    #[arg(long, default_value_t = 60)]
    seconds: u32,
}

pub fn run(options: &Options) -> Result<()> {
    packages::install(&[packages::BUILD, &["g++"]])?;
    let (program, work) = (cargo_fuzz()?, workspace::target_dir()?.join("fuzz"));
    let fuzz = |action: &str| {
        let mut command = Command::new(&program);
        // The parsers are safe Rust, so a sanitizer would add nothing but the need for a nightly compiler.
        command.args([action, "--sanitizer=none", "--features=libfuzzer", "--codegen-units=16", "--target-dir"]);
        command.arg(&work).env("CARGO_PROFILE_RELEASE_LTO", "off").env("CARGO_PROFILE_RELEASE_STRIP", "false");
        command.current_dir(workspace::root());
        command
    };
    fuzz("build").run()?;
    let all = Command::new(&program).arg("list").current_dir(workspace::root()).read()?;
    let names = if options.names.is_empty() { all.lines().map(str::to_owned).collect() } else { options.names.clone() };
    let mut failed = Vec::new();
    for name in names {
        let (corpus, seeds) = (work.join("corpus").join(&name), workspace::root().join("fuzz/seeds").join(&name));
        fs::create_dir_all(&corpus)?;
        let mut run = fuzz("run");
        run.arg(&name).args([corpus, seeds]).arg("--").args(BOUNDS).arg(format!("-max_total_time={}", options.seconds));
        let output = run.output().context("start cargo-fuzz")?;
        let log = String::from_utf8_lossy(&output.stderr);
        let lines: Vec<&str> = log.lines().collect();
        let shown = if output.status.success() { 1 } else { 60 };
        println!("{name}: {}", lines[lines.len().saturating_sub(shown)..].join("\n"));
        failed.extend((!output.status.success()).then_some(name));
    }
    ensure!(failed.is_empty(), "{} failed; fix the fault, and keep the input in fuzz/seeds", failed.join(", "));
    Ok(())
}

fn cargo_fuzz() -> Result<PathBuf> {
    let root = workspace::target_dir()?.join("tools/cargo-fuzz");
    let own = root.join("bin/cargo-fuzz");
    if let Some(program) = shell::find("cargo-fuzz").or_else(|| own.exists().then(|| own.clone())) {
        return Ok(program);
    }
    workspace::cargo().args(["install", "--debug", "--locked", CARGO_FUZZ, "--root"]).arg(root).run().map(|()| own)
}
