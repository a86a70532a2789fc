//! Has a new store helper answer one request.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use sandbox_core::control::{Child, ChildId, HelperKind, StartFailure};
use sandbox_core::store_helper::{Handshake, Root};
use sandboxd_images::limits::MESSAGE_CHARACTERS;
use sandboxd_images::messages::Request;
use sandboxd_ipc::{AsyncChannel, Channel};
use sandboxd_protocol::error::{Context, ErrorKind};
use sandboxd_protocol::{Error, Result, text};
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::limits;
use crate::supervisor::{ChildProcess, Supervisor};

const STEP: &str = "call a helper that works on stored files";

/// Reading a blob or copying a tree can take minutes, so those helpers queue apart from the others.
static FOR_BLOBS: Semaphore = Semaphore::const_new(limits::STORE_HELPERS);
static FOR_TREES: Semaphore = Semaphore::const_new(limits::STORE_HELPERS);
static FOR_THE_REST: Semaphore = Semaphore::const_new(limits::STORE_HELPERS);

/// Returns once the helper is gone. `dir` is what `root` refers to, and `T` is the answer that `request` names.
pub async fn ask<T: DeserializeOwned>(
    supervisor: &Supervisor,
    (dir, root): (&Path, Root),
    request: Request,
    fds: &[BorrowedFd<'_>],
) -> Result<T> {
    let queue = if fds.is_empty() { &FOR_THE_REST } else { &FOR_BLOBS };
    let turn = wait_in(queue).await?;
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let dir = rustix::fs::open(dir, flags, Mode::empty()).step("open a directory of stored files")?;
    converse(supervisor, (None, Some(turn)), (&[dir.as_fd()], root), request, fds).await
}

/// As [`ask`], for a directory that has no path here.
pub async fn ask_in<T: DeserializeOwned>(
    supervisor: &Supervisor,
    (dir, root): (OwnedFd, Root),
    request: Request,
    fds: &[BorrowedFd<'_>],
) -> Result<T> {
    converse(supervisor, (None, Some(wait_in(&FOR_BLOBS).await?)), (&[dir.as_fd()], root), request, fds).await
}

/// As [`ask`], of a helper that may read and write all of `trees`. `sandbox` is the one that it is charged to.
pub async fn ask_about_trees<T: DeserializeOwned>(
    supervisor: &Supervisor,
    sandbox: Option<ChildId>,
    trees: &[OwnedFd],
    request: Request,
) -> Result<T> {
    // One that is charged to a sandbox counts against that sandbox's limit.
    let turn = if sandbox.is_none() { Some(wait_in(&FOR_TREES).await?) } else { None };
    let trees = Vec::from_iter(trees.iter().map(AsFd::as_fd));
    converse(supervisor, (sandbox, turn), (&trees, Root::Trees), request, &trees).await
}

async fn wait_in(queue: &'static Semaphore) -> Result<SemaphorePermit<'static>> {
    queue.acquire().await.map_err(|_| Error::not_found("the daemon is stopping"))
}

async fn converse<T: DeserializeOwned>(
    supervisor: &Supervisor,
    (sandbox, turn): (Option<ChildId>, Option<SemaphorePermit<'static>>),
    (dirs, root): (&[BorrowedFd<'_>], Root),
    request: Request,
    fds: &[BorrowedFd<'_>],
) -> Result<T> {
    let (process, started) = supervisor.start(Child::Helper(HelperKind::Store, sandbox));
    let mut running = Running(Some((process, turn)));
    let converse = async {
        let socket = started.await.map_err(StartFailure::into_error)?.0;
        let handshake = AsyncChannel::new(Handshake::from(socket)).step(STEP)?;
        unless_ended(handshake.send(&root, dirs).await)?;
        handshake.receive().await.step(STEP)?.ok_or_else(died)?.0?;
        let channel = AsyncChannel::new(Channel::<Request, Result<T>>::from(handshake.into_socket())).step(STEP)?;
        unless_ended(channel.send(&request, fds).await)?;
        channel.receive().await.step(STEP)?.ok_or_else(died)?.0.map_err(distrust)
    };
    let answer = converse.await;
    running.end().await;
    answer
}

/// A helper counts against the supervisor's limit until it is gone, so it keeps its turn until then, also if its call
/// is cancelled.
struct Running(Option<(ChildProcess, Option<SemaphorePermit<'static>>)>);

impl Running {
    async fn end(&mut self) {
        if let Some((process, _)) = &self.0 {
            process.end().await;
        }
        self.0 = None;
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some((process, turn)) = self.0.take() {
            process.kill();
            tokio::spawn(async move {
                process.gone().await;
                drop(turn);
            });
        }
    }
}

/// If the helper has failed already, its answer says why.
fn unless_ended(sent: io::Result<()>) -> Result<()> {
    match sent {
        Err(cause) if !matches!(cause.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => {
            Err(Error::io(STEP, cause))
        }
        _ => Ok(()),
    }
}

fn died() -> Error {
    Error::limit("a helper that works on stored files has died; it was killed, or ran out of memory")
}

/// An image chooses much of the text. No error of a helper's may make a client ask for an approval or a secret.
pub(super) fn distrust(error: Error) -> Error {
    let kind = match error.kind {
        ErrorKind::NotFound | ErrorKind::LimitExceeded | ErrorKind::Unsupported | ErrorKind::Io => error.kind,
        _ => ErrorKind::InvalidParams,
    };
    let errno = error.errno.filter(|name| name.len() < 20 && name.bytes().all(|byte| byte.is_ascii_alphanumeric()));
    Error { errno, ..Error::new(kind, text::escape(&*text::shorten(&error.message, MESSAGE_CHARACTERS))) }
}
