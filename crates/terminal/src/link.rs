//! The boundary with the sandbox: what the engine needs done by something that can see the processes.

use std::time::Duration;

use sandboxd_protocol::{Result, Signal};
use tokio::sync::oneshot;

/// The engine waits only a while for each reply, so dropping one is safe.
#[derive(Debug)]
pub enum Request {
    /// Signal the terminal's foreground process group.
    Signal(Signal, oneshot::Sender<Result<()>>),
    /// Tell whether the foreground job is blocked reading the terminal.
    Probe(oneshot::Sender<InputWait>),
    /// Kill every process that was started in the terminal, and reply when they are gone.
    KillTree(oneshot::Sender<()>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InputWait {
    Reading,
    /// The job is asleep in some other call.
    NotReading,
    /// The job is working or stalled. Its processor time so far tells which.
    Busy(Duration),
    /// Nobody has looked, or not in time. That says nothing of the job.
    Unanswered,
    /// The job cannot be inspected. The engine then goes by the terminal's modes and output.
    Unknown,
}

/// A case tagged `needs_user` has matched.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NeedsUser {
    pub label: Option<String>,
    /// The start of the text that matched. It is the program's, so untrusted.
    pub prompt: String,
}
