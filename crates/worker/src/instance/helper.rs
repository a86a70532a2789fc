//! Gets a helper from the supervisor, and waits until it has confined itself.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use sandbox_core::control::{Child, ChildId, HelperKind, StartFailure};
use sandbox_core::helper::Handshake;
use sandboxd_ipc::{AsyncChannel, Link};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::supervisor::{ChildProcess, Supervisor};

/// `sandbox` is what it is charged to, and `directory` the one that it may write to.
pub async fn start<S: Serialize + Send + 'static, R: DeserializeOwned + 'static>(
    supervisor: &Supervisor,
    kind: HelperKind,
    sandbox: Option<ChildId>,
    directory: Option<BorrowedFd<'_>>,
) -> Result<(ChildProcess, Arc<Link<S, R>>)> {
    let step = "start a helper process";
    let (process, started) = supervisor.start(Child::Helper(kind, sandbox));
    let channel = AsyncChannel::new(Handshake::from(started.await.map_err(StartFailure::into_error)?)).step(step)?;
    match channel.send(&(), directory.as_slice()).await {
        // If it has failed already, it has said why.
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => return Err(Error::io(step, cause)),
        _ => {}
    }
    let died = || Error::limit("a helper process died as it started; the sandbox's memory limit may be too low");
    channel.receive().await.step(step)?.ok_or_else(died)?.0?;
    Ok((process, Link::new(channel.into_socket()).step(step)?))
}
