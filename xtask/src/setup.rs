//! `cargo xtask setup`: from a fresh checkout to a command that has run in a sandbox.

use anyhow::{Context, Result};

use crate::daemon::Daemon;
use crate::shell::Run;
use crate::{compile, workspace};

const GREETING: &str = r#"echo "hello from a sandbox: uid $(id -u), process $$, under $(cat /proc/1/comm)""#;

pub fn run() -> Result<()> {
    let programs = compile::release()?;
    let greet = || {
        let daemon = Daemon::start(&programs)?;
        daemon.sbx().args(["run", "--", "sh", "-c", GREETING]).current_dir(workspace::root()).run()
    };
    let programs = programs.display();
    greet().with_context(|| format!("no sandbox starts here, and `{programs}/sbx doctor` says how to fix that"))?;
    println!("sandboxd and sbx are in {programs}. Put both in PATH, then try `sbx run -- make test` in a project.");
    Ok(())
}
