//! The worker's handle on a helper that serves many calls: starting it, calling it, and ending it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use sandbox_core::control::{Child, ChildId, HelperKind, StartFailure};
use sandbox_core::helper::Handshake;
use sandboxd_ipc::{AsyncChannel, Link, Peer, ReplyTo};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::supervisor::{ChildProcess, Supervisor};

/// It is sent `S`, and sends `R`. Dropping this ends the process.
pub struct Helper<S: Serialize + Send + 'static, R: DeserializeOwned + 'static> {
    /// Some task must receive on it until it closes.
    pub link: Arc<Link<S, R>>,
    kind: HelperKind,
    process: ChildProcess,
}

/// The error of a call to a helper that has died.
pub fn helper_died(kind: HelperKind) -> Error {
    match kind {
        HelperKind::Terminal => Error::conflict(
            "the sandbox's terminal helper has died, and its terminals with it; \
            it may have run out of memory, which `--memory` raises; start another with open_shell",
        ),
        HelperKind::Store => {
            Error::limit("a helper that works on stored files has died; it may have run out of memory")
        }
        HelperKind::Registry => Error::busy("the process that downloads the image has died; try again"),
        HelperKind::Proxy => Error::busy("the sandbox's network proxy has died, and is being started again; try again"),
    }
}

impl<S: Serialize + Send + 'static, R: DeserializeOwned + 'static> Helper<S, R> {
    /// Returns once it has confined itself. `sandbox` is what it is charged to, and `directory` what it may write to.
    pub async fn start(
        supervisor: &Supervisor,
        kind: HelperKind,
        sandbox: Option<ChildId>,
        directory: Option<BorrowedFd<'_>>,
    ) -> Result<Self> {
        let step = "start a helper process";
        let (process, started) = supervisor.start(Child::Helper(kind, sandbox));
        let channel = Handshake::from(started.await.map_err(StartFailure::into_error)?.0);
        let channel = AsyncChannel::new(channel).step(step)?;
        match channel.send(&(), directory.as_slice()).await {
            // If it has failed already, it has said why.
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => return Err(Error::io(step, cause)),
            _ => {}
        }
        let died = || Error::limit("a helper process died as it started; the sandbox's memory limit may be too low");
        channel.receive().await.step(step)?.ok_or_else(died)?.0?;
        Ok(Self { link: Link::new(channel.into_socket(), Peer::Helper).step(step)?, kind, process })
    }

    pub async fn call<T: DeserializeOwned>(&self, message: impl FnOnce(ReplyTo<T>) -> S) -> Result<T> {
        self.call_with(Vec::new(), message).await
    }

    pub async fn call_with<T: DeserializeOwned>(
        &self,
        fds: Vec<OwnedFd>,
        message: impl FnOnce(ReplyTo<T>) -> S,
    ) -> Result<T> {
        match self.link.call_with(fds, message).await {
            Ok((answer, _)) => Ok(answer),
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Err(helper_died(self.kind)),
            Err(cause) => Err(Error::io("call the sandbox's helper process", cause)),
        }
    }

    pub fn has_died(&self) -> bool {
        self.link.is_closed()
    }

    pub async fn died(&self) {
        self.link.closed().await;
    }

    /// Closing its channel ends it even while the supervisor, which is shutting down, takes no orders.
    pub fn kill(&self) {
        self.link.close();
        self.process.kill();
    }

    /// Kills it, and returns when it is gone and its sockets are closed.
    pub async fn end(&self) {
        self.kill();
        self.process.end().await;
    }
}

impl<S: Serialize + Send + 'static, R: DeserializeOwned + 'static> Drop for Helper<S, R> {
    fn drop(&mut self) {
        self.kill();
    }
}
