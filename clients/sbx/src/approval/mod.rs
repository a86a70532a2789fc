//! `sbx check`, `approvals`, `approve`, `deny`, `rules` and `audit`.

use anyhow::Result;

use crate::Context;

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self, _: &Context) -> Result<u8> {
        match self {}
    }
}

/// Makes a call that may need approval. `set_id` puts an `approval_id` in the request, to repeat it with.
pub fn call<M: sandboxd_protocol::Method>(
    _context: &Context,
    client: &mut sandboxd_client::Client,
    request: M,
    _set_id: impl Fn(&mut M, String),
) -> Result<M::Output> {
    Ok(client.call(&request)?)
}
