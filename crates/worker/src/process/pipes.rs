//! The pipes of a command: the worker's ends, its input, and what is kept of its output.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::pipe::SpliceFlags;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::processes::Stream;
use sandboxd_protocol::stream::{Down, PIPE_BYTES};
use sandboxd_protocol::{Error, Result};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, MutexGuard, Notify, mpsc};

use super::client_pipe::{self, ClientPipe, PipeEnd, Waited};
use super::command::Command;
use super::transcript::{LARGEST_READ_BYTES, Transcript};
use crate::budget::Budget;
use crate::instance::Job;

const USUAL_PIPE_BYTES: usize = 64 << 10;

pub struct Pipes {
    stdin: Mutex<Option<pipe::Sender>>,
    /// Makes [`Self::write_from`] give up `stdin` for a turn.
    stdin_wanted: Notify,
    input_bytes: Arc<AtomicU64>,
    stdout: Arc<Transcript>,
    stderr: Arc<Transcript>,
    job: Job,
}

/// The worker's ends of a command's pipes.
pub(super) struct Ends {
    pub stdin: Option<pipe::Sender>,
    pub stdout: pipe::Receiver,
    pub stderr: Option<pipe::Receiver>,
}

impl Pipes {
    /// `output_bytes` is the most to keep of each stream.
    pub(super) fn new(stdin: Option<pipe::Sender>, job: Job, output_bytes: usize, budget: &Arc<Budget>) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| Arc::new(Transcript::new(output_bytes, budget.reserve())));
        Self { stdin: stdin.into(), stdin_wanted: Notify::new(), input_bytes: Arc::default(), stdout, stderr, job }
    }

    pub(super) fn input_bytes(&self) -> u64 {
        self.input_bytes.load(Ordering::Relaxed)
    }

    pub fn output(&self, stream: Stream) -> &Arc<Transcript> {
        match stream {
            Stream::Stdout => &self.stdout,
            Stream::Stderr => &self.stderr,
        }
    }

    pub fn bytes_held(&self) -> usize {
        self.stdout.bytes_held() + self.stderr.bytes_held()
    }

    /// Returns how much was written before `patience` ran out.
    pub async fn write(&self, bytes: &[u8], patience: Option<Duration>) -> Result<usize> {
        let mut rest = bytes;
        let write = async {
            let mut stdin = self.lock_stdin().await;
            let closed =
                || Error::conflict("its input is closed; start a background command with `open_stdin` to write to it");
            let pipe = stdin.as_mut().ok_or_else(closed)?;
            if bytes.len() >= USUAL_PIPE_BYTES {
                client_pipe::enlarge(&*pipe, LARGEST_READ_BYTES);
            }
            tokio::select! {
                biased;
                written = pipe.write_all_buf(&mut rest) => written.step("write to the command"),
                _ = self.job.wait() => Err(closed()),
            }
        };
        let result = tokio::time::timeout(patience.unwrap_or(Duration::MAX), write).await;
        let written = bytes.len() - rest.len();
        self.input_bytes.fetch_add(written as u64, Ordering::Relaxed);
        match result {
            Ok(Err(error)) if written == 0 => Err(error),
            _ => Ok(written),
        }
    }

    /// Writes what comes through a client's pipe, until that or the command's input is closed, or nobody takes
    /// the client's `frames` any more.
    pub async fn write_from(&self, client: ClientPipe, frames: &mpsc::Sender<Down>) -> Option<()> {
        let mut is_gone = false;
        while !is_gone {
            let mut stdin = self.stdin.lock().await;
            // While the runtime watches the pipe, each of the command's reads would wake it.
            let (pipe, counter) = (stdin.take()?.into_nonblocking_fd().ok()?, self.input_bytes.clone());
            let until = async {
                tokio::select! {
                    () = self.stdin_wanted.notified() => {}
                    () = frames.closed() => is_gone = true,
                }
            };
            let (has_ended, pipe) = client.run(move |end| (splice_input(end, &pipe, &counter), pipe), until).await?;
            *stdin = pipe::Sender::from_owned_fd_unchecked(pipe).ok();
            is_gone |= has_ended;
        }
        Some(())
    }

    pub async fn close_input(&self) {
        self.lock_stdin().await.take();
    }

    async fn lock_stdin(&self) -> MutexGuard<'_, Option<pipe::Sender>> {
        self.stdin_wanted.notify_one();
        self.stdin.lock().await
    }
}

/// Returns whether one of the two pipes has been closed. If not, it was told to stop.
fn splice_input(client: &PipeEnd, stdin: &OwnedFd, counter: &AtomicU64) -> bool {
    client_pipe::enlarge(stdin, PIPE_BYTES);
    while client.wait(client, stdin, None) != Waited::Stopped {
        match rustix::pipe::splice(client, None, stdin, None, PIPE_BYTES, SpliceFlags::NONBLOCK) {
            Ok(count @ 1..) => _ = counter.fetch_add(count as u64, Ordering::Relaxed),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => return true,
        }
    }
    false
}

impl Ends {
    /// Also returns the command's ends.
    pub fn open(command: &Command) -> io::Result<(Self, Vec<OwnedFd>)> {
        let ((input, stdin), (stdout, output)) = (open()?, open()?);
        let (stderr, errors) = if command.merge_stderr {
            (None, output.try_clone()?)
        } else {
            open().map(|ends| (Some(ends.0), ends.1))?
        };
        let has_input = command.open_stdin || !command.stdin.is_empty();
        let stdin = has_input.then(|| pipe::Sender::from_owned_fd(stdin)).transpose()?;
        Ok((
            Self { stdin, stdout: receiver(stdout)?, stderr: stderr.map(receiver).transpose()? },
            vec![input, output, errors],
        ))
    }
}

/// A pipe between the worker and a command: its reading end, and its writing end.
pub(super) fn open() -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = io::pipe()?;
    // A command of another uid must be able to open /dev/stdout. Nobody else has a path to the pipe.
    rustix::fs::fchmod(&reader, Mode::from(0o666))?;
    Ok((reader.into(), writer.into()))
}

pub(super) fn receiver(fd: OwnedFd) -> io::Result<pipe::Receiver> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    pipe::Receiver::from_owned_fd_unchecked(fd)
}
