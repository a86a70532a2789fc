//! A process in the registry: what it is, its streams, and how it ended.

mod command;
mod denials;
mod registry;
mod start;
mod transcript;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use sandboxd_protocol::processes::{Outcome, Stream};
use sandboxd_protocol::{Error, Pid, Result, Signal};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::time::Instant;

pub use self::command::Command;
pub use self::registry::Registry;
pub use self::start::{Started, start};
pub use self::transcript::Read;
use self::transcript::Transcript;
use super::sandbox::Job;

pub struct Process {
    pub pid: Pid,
    pub sandbox_id: String,
    pub command: String,
    pub args: Vec<String>,
    pub agent: Option<String>,
    pub started_at: SystemTime,
    pub job: Job,
    started: Instant,
    stdin: tokio::sync::Mutex<Option<pipe::Sender>>,
    stdout: Arc<Transcript>,
    stderr: Arc<Transcript>,
    /// Found before it started, and not yet passed on.
    warnings: Mutex<Vec<String>>,
    /// Set once it has ended and its output is all in.
    outcome: watch::Sender<Option<Outcome>>,
}

/// Kills a command when the request or the connection that waits on it goes away.
pub struct KillOnDrop(Option<Arc<Process>>);

impl Process {
    pub fn outcome(&self) -> Outcome {
        let running = || Outcome { duration_ms: self.started.elapsed().as_millis() as u64, ..Outcome::default() };
        self.outcome.borrow().clone().unwrap_or_else(running)
    }

    pub async fn wait(&self) -> Outcome {
        // The sender is in `self`, so this cannot fail.
        let _ = self.outcome.subscribe().wait_for(Option::is_some).await;
        self.outcome()
    }

    pub async fn signal(&self, signal: Signal) {
        self.job.signal(signal).await;
    }

    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.warnings.lock())
    }

    /// Waits for output at `offset`, for its end, or for `patience` to run out.
    pub async fn read_output(&self, stream: Stream, offset: u64, most: usize, patience: Option<Duration>) -> Read {
        self.transcript(stream).read(offset, most, patience).await
    }

    /// All that is kept of a stream, and how many bytes are missing from its middle.
    pub fn whole_output(&self, stream: Stream) -> (Vec<u8>, u64, Vec<u8>) {
        self.transcript(stream).whole()
    }

    pub fn close_output(&self, stream: Stream) {
        self.transcript(stream).refuse_more();
    }

    /// Returns how much was written before `patience` ran out.
    pub async fn write_input(&self, bytes: &[u8], patience: Option<Duration>) -> Result<usize> {
        let mut rest = bytes;
        let write = async {
            let mut stdin = self.stdin.lock().await;
            let closed =
                || Error::conflict("its input is closed; start a background command with `open_stdin` to write to it");
            let pipe = stdin.as_mut().ok_or_else(closed)?;
            tokio::select! {
                biased;
                written = pipe.write_all_buf(&mut rest) => written.map_err(|cause| Error::io("write to the command", cause)),
                _ = self.job.wait() => Err(closed()),
            }
        };
        match tokio::time::timeout(patience.unwrap_or(Duration::MAX), write).await {
            Ok(Err(error)) if rest.len() == bytes.len() => Err(error),
            _ => Ok(bytes.len() - rest.len()),
        }
    }

    pub async fn close_input(&self) {
        self.stdin.lock().await.take();
    }

    fn transcript(&self, stream: Stream) -> &Transcript {
        match stream {
            Stream::Stdout => &self.stdout,
            Stream::Stderr => &self.stderr,
        }
    }

    fn bytes_held(&self) -> usize {
        self.stdout.bytes_held() + self.stderr.bytes_held()
    }
}

impl KillOnDrop {
    pub fn new(process: Arc<Process>) -> Self {
        Self(Some(process))
    }

    pub fn release(mut self) {
        self.0 = None;
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(|process| process.job.kill());
    }
}
