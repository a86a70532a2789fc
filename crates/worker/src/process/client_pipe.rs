//! A pipe between the worker and an attached client, which carries a bulk stream in place of frames.
//!
//! Each has a thread of its own, and no other touches the worker's end. The client can hold a pipe's lock for as long as
//! it likes, by splicing into a full socket, and then even `close` waits.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use sandboxd_protocol::stream::{Direction, PIPE_BYTES};
use tokio::sync::{Semaphore, oneshot};

use crate::{limits, sys};

static PERMITS: Semaphore = Semaphore::const_new(limits::CLIENT_PIPES);

/// Dropping it stops the thread, which closes the pipe.
pub struct ClientPipe {
    tasks: mpsc::Sender<Task>,
    /// An eventfd.
    stop: Arc<OwnedFd>,
}

/// The worker's end, as its thread has it.
pub(super) struct PipeEnd {
    fd: OwnedFd,
    stop: Arc<OwnedFd>,
}

#[derive(PartialEq)]
pub(super) enum Waited {
    Ready,
    Late,
    Stopped,
}

type Task = Box<dyn FnOnce(&PipeEnd) + Send>;

impl ClientPipe {
    /// Also returns the client's end. `None` if the worker has no room for another, and frames must do.
    pub fn open(direction: Direction) -> Option<(Self, OwnedFd)> {
        let permit = PERMITS.try_acquire().ok()?;
        let (reader, writer) = io::pipe().ok()?;
        enlarge(&reader, PIPE_BYTES);
        let (fd, for_client) = match direction {
            Direction::Input => (reader.into(), writer.into()),
            Direction::Output => (writer.into(), reader.into()),
        };
        let stop = Arc::new(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?);
        let (end, (tasks, queued)) = (PipeEnd { fd, stop: stop.clone() }, mpsc::channel::<Task>());
        let serve = move || {
            sys::schedule_as_batch();
            queued.into_iter().for_each(|task| task(&end));
            drop((end, permit));
        };
        std::thread::Builder::new().spawn(serve).ok()?;
        Some((Self { tasks, stop }, for_client))
    }

    /// Runs `work` on the pipe's thread. Once `until` is over, its waits give [`Waited::Stopped`].
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&PipeEnd) -> T + Send + 'static,
        until: impl Future<Output = ()>,
    ) -> Option<T> {
        let (done, mut result) = oneshot::channel();
        self.tasks.send(Box::new(move |end| drop(done.send(work(end))))).ok()?;
        tokio::select! {
            result = &mut result => return result.ok(),
            () = until => self.stop(),
        }
        let result = result.await.ok();
        let _ = rustix::io::read(&self.stop, &mut [0; size_of::<u64>()]);
        result
    }

    fn stop(&self) {
        let _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
    }
}

impl Drop for ClientPipe {
    fn drop(&mut self) {
        self.stop();
    }
}

impl PipeEnd {
    /// Waits until `source` has bytes or has ended, and then until `sink` has room or has lost its reader.
    pub fn wait(&self, source: impl AsFd, sink: impl AsFd, deadline: Option<Instant>) -> Waited {
        for (pipe, event) in [(source.as_fd(), PollFlags::IN), (sink.as_fd(), PollFlags::OUT)] {
            let mut watched = [PollFd::new(&self.stop, PollFlags::IN), PollFd::new(&pipe, event)];
            let left = deadline.and_then(|it| Timespec::try_from(it.saturating_duration_since(Instant::now())).ok());
            match rustix::event::poll(&mut watched, left.as_ref()) {
                Ok(_) if !watched[0].revents().is_empty() => return Waited::Stopped,
                Ok(0) | Err(Errno::INTR) => return Waited::Late,
                Ok(_) => {}
                Err(_) => return Waited::Stopped,
            }
        }
        Waited::Ready
    }
}

impl AsFd for PipeEnd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// For fewer, larger reads and writes. The user's allowance of pipe memory may not stretch to it.
pub(super) fn enlarge(pipe: impl AsFd, bytes: usize) {
    let _ = rustix::pipe::fcntl_setpipe_size(pipe, bytes);
}
