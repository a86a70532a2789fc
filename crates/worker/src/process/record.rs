//! A process in the registry: what it is, its streams or its terminal, and how it ended.

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use sandboxd_protocol::Pid;
use sandboxd_protocol::processes::Outcome;
use tokio::sync::watch;
use tokio::time::Instant;

use super::pipes::Pipes;
use super::terminal::Terminal;
use crate::instance::Job;

pub struct Process {
    pub pid: Pid,
    pub sandbox_id: String,
    pub command: String,
    pub args: Vec<String>,
    pub agent: Option<String>,
    pub started_at: SystemTime,
    pub job: Job,
    pub streams: Streams,
    pub(super) started: Instant,
    /// Those that no result has carried yet.
    pub(super) warnings: Mutex<Vec<String>>,
    /// Set once it has ended and its output is all in.
    pub(super) outcome: watch::Sender<Option<Outcome>>,
}

pub enum Streams {
    Pipes(Pipes),
    Terminal(Arc<Terminal>),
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

    pub(super) fn warn(&self, warning: String) {
        self.warnings.lock().push(warning);
    }

    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.warnings.lock())
    }

    /// What its output takes up in memory.
    pub(super) fn bytes_held(&self) -> usize {
        match &self.streams {
            Streams::Pipes(pipes) => pipes.bytes_held(),
            Streams::Terminal(terminal) => terminal.bytes_held(),
        }
    }

    pub fn terminal(&self) -> Option<&Arc<Terminal>> {
        if let Streams::Terminal(terminal) = &self.streams { Some(terminal) } else { None }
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
        let Some(process) = self.0.take() else { return };
        match process.terminal().cloned() {
            // A shell gets the hang-up that it would get from a closed window.
            Some(terminal) => drop(tokio::spawn(async move { terminal.close().await })),
            None => process.job.kill(),
        }
    }
}
