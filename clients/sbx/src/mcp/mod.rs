//! `sbx mcp`: serves one sandbox's tools over the Model Context Protocol, on standard input and output.

mod approval;
mod call;
mod errors;
mod handshake;
mod image;
mod input;
mod peer;
mod server;
mod session;
pub mod toolbox;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use sandboxd_protocol::approval::Mode;
use tokio::time::Instant;

use self::server::Server;
use self::toolbox::{Toolbox, ToolboxArgs};
use crate::context::Context;
use crate::{output, spec};

/// No call needs to wait longer, and a deadline this far off cannot overflow the clock.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);
/// From the end of the input. The official clients signal a server that is still there after two seconds.
const LEAVE_WITHIN: Duration = Duration::from_millis(1800);

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Serve a sandbox's tools to an MCP client, on standard input and output
    Mcp(Mcp),
}

#[derive(clap::Args)]
pub struct Mcp {
    /// How long one call waits before it returns how things stand. Keep it below the client's timeout
    #[arg(long, value_name = "DURATION", default_value = "50s", value_parser = spec::duration)]
    max_wait: Duration,
    #[command(flatten)]
    toolbox: ToolboxArgs,
}

impl Command {
    pub fn run(self, context: &Context) -> Result<u8> {
        let Self::Mcp(command) = self;
        block_on(command.serve(context))
    }
}

impl Mcp {
    async fn serve(self, context: &Context) -> Result<u8> {
        ensure!(
            !self.max_wait.is_zero() && self.max_wait <= LONGEST_WAIT,
            "`--max-wait` must be above 0 and at most 24h"
        );
        let toolbox = Arc::new(Toolbox::open(context, &self.toolbox, self.toolbox.spec.to_spec()?, Mode::Auto)?);
        let served = session::serve(Server::new(toolbox.clone(), self.max_wait), toolbox.briefing()).await;
        let ended = served.as_ref().map_or_else(|_| Instant::now(), |ended| *ended);
        if tokio::time::timeout_at(ended + LEAVE_WITHIN, toolbox.close()).await.is_err() {
            // The daemon goes on with it, since the sandbox ends with our connection.
            let id = &toolbox.sandbox.sandbox_id;
            output::note(format!(
                "the sandbox {id} is still ending; if it keeps changes, see them with `sbx diff {id}`, take them with \
                 `sbx apply {id}`"
            ));
        }
        served.map(|_| 0)
    }
}

/// Runs `work` on a runtime of its own, so that the other commands pay for none.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().context("start the runtime")?;
    let result = runtime.block_on(work);
    // A thread may still be blocked in a read that nothing can interrupt.
    runtime.shutdown_background();
    result
}
