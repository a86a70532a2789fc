//! `xtask/run setup` in a fresh clone of the last commit, beside the same in one of an earlier release.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use super::report::{Row, Target};
use super::sampling::{Samples, timed};
use super::setting::Setting;
use crate::shell::Run;
use crate::workspace;

const BASELINE: &str = "ef4195c";

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let (head, baseline) = (commit("HEAD")?, commit(BASELINE)?);
    let row = Row::new("`xtask/run setup` from clean", "s", from_clean(setting, &head)?);
    let row = row.beside(format!("at `{BASELINE}`"), from_clean(setting, &baseline)?);
    Ok(vec![row.target(Target::AtMost(0.75)).goal(0.5)])
}

fn commit(name: &str) -> Result<String> {
    let mut git = Command::new("git");
    git.args(["rev-parse", "--quiet", "--verify", &format!("{name}^{{commit}}")]).current_dir(workspace::root());
    let found = git.output()?;
    ensure!(
        found.status.success(),
        "this checkout lacks the commit {name}; if it is shallow, run `git fetch --unshallow`"
    );
    Ok(String::from_utf8(found.stdout)?.trim().to_owned())
}

/// The crates are downloaded before the clock starts. A quick run builds nothing: the shell only parses the script.
fn from_clean(setting: &Setting, commit: &str) -> Result<Samples> {
    let clone = setting.workspace.join("clone");
    setting.command("git")?.args(["clone", "--quiet", "--no-checkout"]).args([&workspace::root(), &clone]).run()?;
    setting.command("git")?.args(["checkout", "--quiet", "--detach", commit]).current_dir(&clone).run()?;
    workspace::cargo().args(["fetch", "--quiet", "--locked"]).current_dir(&clone).run()?;

    let mut setup = setting.command("sh")?;
    setup.args(setting.size(None, Some("-n"))).args(["xtask/run", "setup"]).current_dir(&clone);
    setup.env("CARGO_NET_OFFLINE", "true").env("CARGO_TERM_QUIET", "true");
    let milliseconds = timed(setup)()?;
    fs::remove_dir_all(clone)?;
    Ok(Samples::one(milliseconds / 1000.0))
}
