//! `sbx cp`, `diff`, `apply` and `discard`.

use anyhow::Result;

use crate::Context;

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self, _: &Context) -> Result<u8> {
        match self {}
    }
}

/// After a run that left unapplied changes: sums them up, and names the commands to go on with.
pub fn summarise(_context: &Context, sandbox_id: &str) -> Result<()> {
    crate::output::note(format!("`sbx diff {sandbox_id}` shows the changes"));
    Ok(())
}
