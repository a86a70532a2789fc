//! `cargo xtask lint`: all that can be checked without running a test.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell::{self, Run};
use crate::{conda, docs, packages, python, workspace};

const CARGO_DENY: &str = "cargo-deny=0.19";

pub fn run() -> Result<()> {
    packages::install(&[packages::BUILD])?;
    workspace::cargo().args(["fmt", "--all", "--check"]).run()?;
    workspace::cargo().args(["clippy", "--locked", "--workspace", "--all-targets", "--", "--deny=warnings"]).run()?;
    docs::run(&docs::Options { check: true })?;
    let ruff = python::tools()?.join("ruff");
    for check in [&["check"][..], &["format", "--check"]] {
        Command::new(&ruff).args(check).arg("--no-cache").current_dir(python::client_dir()).run()?;
    }
    check_dependencies()
}

/// Advisories are left out: they need the network, and would fail a commit that passed the day before.
fn check_dependencies() -> Result<()> {
    let Some(program) = cargo_deny()? else {
        eprintln!("xtask: deny.toml is not checked, since neither cargo-deny nor micromamba is installed");
        return Ok(());
    };
    Command::new(program).args(["check", "licenses", "bans", "sources"]).current_dir(workspace::root()).run()
}

/// The one in `PATH`, else a prebuilt one. Compiling it would take longer than all the tests.
fn cargo_deny() -> Result<Option<PathBuf>> {
    if let Some(program) = shell::find("cargo-deny") {
        return Ok(Some(program));
    }
    Ok(conda::environment("cargo-deny", &[CARGO_DENY])?.map(|programs| programs.join("cargo-deny")))
}
