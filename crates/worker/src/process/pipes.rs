//! The pipes of a command: the worker's ends, its input, and what is kept of its output.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::fs::Mode;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::processes::Stream;
use sandboxd_protocol::{Error, Result};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;

use super::command::Command;
use super::transcript::{self, Transcript};
use crate::budget::Budget;
use crate::instance::Job;

const USUAL_PIPE_BYTES: usize = 64 << 10;

pub struct Pipes {
    stdin: tokio::sync::Mutex<Option<pipe::Sender>>,
    input_bytes: AtomicU64,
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
        Self { stdin: stdin.into(), input_bytes: 0.into(), stdout, stderr, job }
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
            let mut stdin = self.stdin.lock().await;
            let closed =
                || Error::conflict("its input is closed; start a background command with `open_stdin` to write to it");
            let pipe = stdin.as_mut().ok_or_else(closed)?;
            if bytes.len() >= USUAL_PIPE_BYTES {
                transcript::enlarge(&*pipe);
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

    pub async fn close_input(&self) {
        self.stdin.lock().await.take();
    }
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
