//! All that a worker and a terminal helper say to each other. The worker trusts none of what it hears.

use std::time::Duration;

use sandboxd_init::probe;
use sandboxd_ipc::{CallId, Json, ReplyTo};
use sandboxd_protocol::processes::ReadProcessOutput;
use sandboxd_protocol::terminals::{
    ShellBatch, ShellClose, ShellExec, ShellExpect, ShellExpectCases, ShellKeys, ShellRead, ShellScreen, ShellSignal,
    ShellWait, ShellWrite,
};
use sandboxd_protocol::{Method, Result, Signal};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::dialect::Dialect;
use crate::size::Size;

/// The process number of the terminal's program.
pub type TerminalId = u64;

/// The worker's number for one attachment to a terminal.
pub type AttachmentId = u64;

/// That of [`Open::owner`].
pub const OWNER: AttachmentId = 0;

#[derive(Debug, Serialize, Deserialize)]
pub enum ToHelper {
    /// The PTY's master and slave come with this, and then the recording's file.
    Open(TerminalId, Open, ReplyTo<Result<()>>),
    /// Take up a terminal that has ended, to serve calls on it.
    Restore(TerminalId, Saved, ReplyTo<Result<()>>),
    /// Give up a terminal that has finished, and return what is left of it.
    Save(TerminalId, ReplyTo<Saved>),
    /// Hang a terminal up, and forget it.
    Discard(TerminalId),
    /// The answer to this call did not reach the client, so the output in it is unread.
    TakeBack(CallId),
    Method(TerminalId, MethodCall),
    Control(TerminalId, Control),
    Attachment(TerminalId, AttachmentId, AttachmentCall),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Open {
    pub size: Size,
    /// Without them there is no `shell_exec`.
    pub hooks: Option<Hooks>,
    /// The path of the recording's file, for messages.
    pub recording: Option<String>,
    /// Someone who is attached from the first byte on.
    pub owner: Option<AttachOptions>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hooks {
    /// What the shell's marks carry.
    pub key: String,
    /// Those that the shell reads as it starts. Otherwise the helper types them in when they are first needed.
    pub at_start: Option<Dialect>,
}

/// What is left of a terminal that has ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct Saved {
    /// The last of its raw output.
    pub output: ByteBuf,
    /// How much it printed in all.
    pub output_end: u64,
    /// The rest, which only a helper reads.
    pub state: ByteBuf,
}

/// A method of the protocol that a helper serves as it is.
pub trait TerminalMethod: Method {
    fn into_call(self, reply: ReplyTo<Result<Json<Self::Output>>>) -> MethodCall;
}

macro_rules! terminal_methods {
    ($($method:ident),* $(,)?) => {
        #[derive(Debug, Serialize, Deserialize)]
        pub enum MethodCall {
            $($method(Json<$method>, ReplyTo<Result<Json<<$method as Method>::Output>>>),)*
        }

        $(impl TerminalMethod for $method {
            fn into_call(self, reply: ReplyTo<Result<Json<Self::Output>>>) -> MethodCall {
                MethodCall::$method(Json(self), reply)
            }
        })*
    };
}

terminal_methods!(
    ReadProcessOutput,
    ShellBatch,
    ShellClose,
    ShellExec,
    ShellExpect,
    ShellExpectCases,
    ShellKeys,
    ShellRead,
    ShellScreen,
    ShellSignal,
    ShellWait,
    ShellWrite,
);

#[derive(Debug, Serialize, Deserialize)]
pub enum Control {
    /// The program has ended. Answered once its output is in the transcript and the recording.
    Finish {
        exit_code: i32,
        last_bytes: usize,
        reply: ReplyTo<Finished>,
    },
    /// Where the shell was at its last prompt.
    Directory(ReplyTo<Option<String>>),
    /// The command that was last given, if it has ended.
    EndedCommand(ReplyTo<Option<EndedCommand>>),
    /// Escape sequences that draw the screen.
    Redraw(ReplyTo<ByteBuf>),
    Resize(Size, ReplyTo<Result<()>>),
    Attach(AttachmentId, AttachOptions, ReplyTo<Result<()>>),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Finished {
    /// How much it printed in all, and the last of that.
    pub output_bytes: u64,
    pub last_output: ByteBuf,
    /// Why the recording was cut short.
    pub warning: Option<String>,
    pub last_command: Option<EndedCommand>,
}

/// A shell's command, or the program of a terminal that has no shell.
#[derive(Debug, Serialize, Deserialize)]
pub struct EndedCommand {
    /// A shell's command line, if it is known.
    pub line: Option<String>,
    /// The shell's directory. `None` without a shell.
    pub cwd: Option<String>,
    pub exit_code: i32,
    /// The end of its clean text.
    pub output: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum AttachmentCall {
    /// Answered with the next output, or with `None` once the program has ended and all of that has been given.
    Next(ReplyTo<Option<Chunk>>),
    /// Answered once the program has taken all of it.
    Type(ByteBuf, ReplyTo<Result<()>>),
    EndInput(ReplyTo<Result<()>>),
    /// Whether this input asks to stop the terminal's own program, which only the person's shell could continue.
    AsksToSuspend(ByteBuf, ReplyTo<bool>),
    Detach,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct AttachOptions {
    /// Where to start in the raw output. Without it, start with a redraw of the screen.
    pub offset: Option<u64>,
    /// Only watch.
    pub read_only: bool,
    /// Slow the program down rather than lose output. A watcher cannot.
    pub lossless: bool,
    /// The far end is a real terminal, which answers the program's queries, so the helper must not.
    pub answers_queries: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Chunk {
    pub bytes: ByteBuf,
    /// Where to go on from in the raw output.
    pub next_offset: u64,
    /// Output that was skipped because the reader fell behind. `bytes` is then a redraw.
    pub dropped_bytes: u64,
}

/// What a helper needs done by a process that can see the sandbox's.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Signal the terminal's foreground process group.
    Signal(Json<Signal>, ReplyTo<()>),
    /// Tell whether the foreground job is blocked reading the terminal.
    Probe(ReplyTo<Option<probe::InputWait>>),
    /// Tell whether it can go on only with input.
    ProbeNeed(ReplyTo<Option<probe::InputNeed>>),
    /// Describe the terminal's own program.
    ProbeLeader(ReplyTo<Option<probe::Leader>>),
    /// Tell whether the terminal's own program neither catches nor ignores `SIGTSTP`.
    StopsByDefault(ReplyTo<bool>),
    /// Kill every process that was started in the terminal, and reply when they are gone.
    KillTree(ReplyTo<()>),
    /// A line is about to be typed at the shell's prompt.
    LineTyped,
    /// The exec step of a batch with this index is about to run.
    StepBegins(usize, ReplyTo<()>),
    /// A case tagged `needs_user` has matched. `prompt` is the start of the text that it matched.
    NeedsUser { label: Option<String>, prompt: String },
}

pub type FromHelper = (TerminalId, Request);

/// The answer to [`Request::Probe`], or the lack of one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InputWait {
    Reading,
    /// The job is asleep in some other call.
    NotReading,
    /// The job is working or stalled. Its processor time so far tells which.
    Busy(Duration),
    /// Nobody has looked, or not in time. That says nothing of the job.
    Unanswered,
    /// The job cannot be inspected. The helper then goes by the terminal's modes and output.
    Unknown,
}

impl From<Option<probe::InputWait>> for InputWait {
    fn from(answer: Option<probe::InputWait>) -> Self {
        match answer {
            Some(probe::InputWait::Reading) => Self::Reading,
            Some(probe::InputWait::NotReading) => Self::NotReading,
            Some(probe::InputWait::Busy(time)) => Self::Busy(time),
            Some(probe::InputWait::Unknown) => Self::Unknown,
            None => Self::Unanswered,
        }
    }
}
