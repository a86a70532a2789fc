//! Fills a transcript while its stream goes to a client's pipe, and copies no more of it than is kept.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use rustix::io::Errno;
use rustix::pipe::SpliceFlags;
use sandboxd_output::HeadTail;
use sandboxd_protocol::stream::{Down, PIPE_BYTES, REPEATED_BYTES};
use tokio::net::unix::pipe;
use tokio::sync::mpsc;

use super::Transcript;
use super::backlog::Backlog;
use crate::instance::Job;
use crate::limits;
use crate::process::client_pipe::{self, ClientPipe, PipeEnd, Waited};

impl Transcript {
    /// From now on, the client that started the command gets this output through `client`.
    pub fn divert(&self, client: ClientPipe) {
        if !self.progress.borrow().is_finished {
            *self.client_pipe.lock() = Some(client);
            self.has_client_pipe.notify_one();
        }
    }

    /// Gives the output to `client` in place of `tap`, until the command ends or the client wants no more of it there.
    pub(super) async fn collect_through(
        self: &Arc<Self>,
        client: ClientPipe,
        pipe: pipe::Receiver,
        tap: &mpsc::Sender<Down>,
        job: &Job,
    ) -> Option<pipe::Receiver> {
        let Ok(backlog) = Backlog::open() else { return Some(pipe) };
        let _ = tap.send(Down::PipeStart).await;
        // While the runtime watches the pipe, each of the command's writes would wake it.
        let (pipe, transcript) = (pipe.into_nonblocking_fd().ok()?, self.clone());
        let work = move |end: &PipeEnd| {
            transcript.tee(&pipe, end, backlog);
            pipe
        };
        let until = async {
            tokio::select! {
                _ = job.wait() => {}
                () = tap.closed() => {}
                // The caller must hear of it too.
                () = self.refused.notified() => self.refuse_more(),
            }
        };
        let pipe = client.run(work, until).await;
        drop(client);
        let _ = tap.send(Down::PipeEnd(self.last(REPEATED_BYTES).await)).await;
        pipe::Receiver::from_owned_fd_unchecked(pipe?).ok()
    }

    /// Passes the pages of `output` on to `client` and to the backlog, until it is stopped or either pipe is closed.
    fn tee(&self, output: &OwnedFd, client: &PipeEnd, mut backlog: Backlog) {
        client_pipe::enlarge(output, PIPE_BYTES);
        let mut is_open = true;
        while is_open && client.wait(output, client, None) != Waited::Stopped {
            // With this held, no reader finds less in the transcript than the client has had.
            let (mut buffer, deadline) = (self.buffer.blocking_write(), Instant::now() + limits::BACKLOG_DELAY);
            loop {
                match rustix::pipe::tee(output, client, Backlog::STEP_BYTES, SpliceFlags::NONBLOCK) {
                    Ok(count @ 1..) => self.defer(output, count, &mut backlog, &mut buffer),
                    Err(Errno::AGAIN | Errno::INTR) => {}
                    Ok(0) | Err(_) => is_open = false,
                }
                // Each reader that waits is subscribed to the progress.
                let is_due = !is_open || self.progress.receiver_count() > 0 || Instant::now() >= deadline;
                if is_due || client.wait(output, client, Some(deadline)) != Waited::Ready {
                    break;
                }
            }
            self.catch_up(&mut backlog, &mut buffer);
        }
    }

    /// Moves `count` bytes from `output` to the backlog.
    fn defer(&self, output: &OwnedFd, mut count: usize, backlog: &mut Backlog, buffer: &mut HeadTail) {
        while count > 0 {
            match backlog.take(output, count) {
                // The command has read its own pipe. The client got those bytes, so they count.
                0 if backlog.is_empty() => return buffer.skip(count as u64),
                0 => self.catch_up(backlog, buffer),
                taken => count -= taken,
            }
        }
        backlog.trim(buffer);
    }

    fn catch_up(&self, backlog: &mut Backlog, buffer: &mut HeadTail) {
        let (skipped, bytes) = backlog.drain();
        buffer.skip(skipped);
        self.append(buffer, &bytes);
    }
}
