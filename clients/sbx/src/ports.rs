//! `sbx port`.

use anyhow::Result;

use crate::Context;

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self, _: &Context) -> Result<u8> {
        match self {}
    }
}
