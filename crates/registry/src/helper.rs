//! The registry helper's process: it confines itself, and then acts on each of the worker's messages.

use std::fs::File;
use std::io;
use std::sync::Arc;

use sandbox_core::helper::Unconfined;
use sandboxd_ipc::{Incoming, Link, Peer};
use sandboxd_protocol::error::Context;

use crate::messages::ToRegistry;
use crate::pull::Pull;

/// Serves the worker until it closes the channel.
pub fn run(helper: Unconfined<'_>) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (socket, _) = helper.confine()?;
    runtime.block_on(async {
        let worker = Link::new(socket, Peer::Worker)?;
        let Some(Incoming::Message(ToRegistry::Start(settings), _)) = worker.receive().await else { return Ok(()) };
        let pull = Arc::new(Pull::new(worker.clone(), *settings));
        while let Some(incoming) = worker.receive().await {
            let (Incoming::Message(message, mut fds), pull) = (incoming, pull.clone()) else { continue };
            match message {
                ToRegistry::Start(_) => {}
                ToRegistry::Manifest(word, reply) => worker.serve(reply, async move { pull.manifest(&word).await }),
                ToRegistry::Config(blob, reply) => worker.serve(reply, async move { pull.config(&blob).await }),
                ToRegistry::Download(blob, reply) => worker.serve(reply, async move {
                    let file = fds.pop().ok_or(rustix::io::Errno::MFILE).step("take the file for a layer")?;
                    pull.layer(&blob, &File::from(file)).await
                }),
            }
        }
        Ok(())
    })
}
