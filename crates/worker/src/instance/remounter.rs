//! Has a [remounter](sandbox_core::launcher::Remounter) carry out one request in a running sandbox.

use std::os::fd::{AsFd, OwnedFd};

use sandbox_core::control::Child;
use sandbox_core::launcher::{Remount, Remounted, Unfinished};
use sandboxd_ipc::AsyncChannel;
use sandboxd_protocol::Error;
use sandboxd_protocol::error::Context;

use super::handles::Mounts;
use super::init::Init;
use crate::supervisor::Supervisor;
use crate::{deadline, limits};

/// `sources` are the request's own descriptors.
pub async fn ask(
    supervisor: &Supervisor,
    init: &Init,
    mounts: &Mounts,
    request: &Remount,
    sources: &[OwnedFd],
) -> Remounted {
    const STEP: &str = "reach the remounter";
    let (process, started) = supervisor.start(Child::Remounter(init.process.id));
    let mut is_sent = false;
    let ask = async {
        let (socket, _) = started.await.map_err(|failure| failure.into_error())?;
        let channel = AsyncChannel::<Remount, Remounted>::new(socket.into()).step(STEP)?;
        let fds = Vec::from_iter(sources.iter().chain(&mounts.namespace).map(AsFd::as_fd));
        channel.send(request, &fds).await.step(STEP)?;
        is_sent = true;
        let (answer, _) = channel.receive().await.step(STEP)?.ok_or_else(|| Error::limit("the remounter died"))?;
        Ok(answer)
    };
    let late = || Err(Error::busy("the mount was not made in time; its filesystem may be hung"));
    match deadline::within(limits::ANSWER_DEADLINE, ask).await.unwrap_or_else(late) {
        Ok(answer) => {
            // A sandbox may have only a few helpers, counting those that are ending.
            deadline::within(limits::ANSWER_DEADLINE, process.gone()).await;
            answer
        }
        // With no answer, nobody knows how far it got.
        Err(error) if is_sent => Err(Unfinished::Partial(error)),
        Err(error) => Err(error.into()),
    }
}
