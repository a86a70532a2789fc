//! Methods about the connection itself, and the notifications that it can carry.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::approval::{Answer, PendingApproval};
use crate::images::{BuildStep, ImageProgress};
use crate::keys::keys;
use crate::method::{Callers, methods};
use crate::processes::{Denial, Outcome, RunCommand};
use crate::sandboxes::Enforced;
use crate::terminals::OpenShell;
use crate::{Empty, Pid};

methods! {
    "hello": Hello => Greeting, for All;
    "cancel": Cancel => Cancelled, for All;
    "subscribe": Subscribe => Empty, for All;
    "attach": Attach => Attached, for All, or |call| {
        let starts = call.run.iter().map(|run| run.callers()).chain(call.shell.iter().map(|shell| shell.callers()));
        starts.into_iter().find(|callers| *callers != Callers::All).unwrap_or(Callers::All)
    };
}

keys! {
    /// Says what this daemon is and can do. No other call needs it first.
    pub struct Hello {}
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Greeting {
    /// Always `sandboxd`.
    pub name: String,
    pub version: String,
    pub protocol: u32,
    /// The methods that it serves.
    pub features: Vec<String>,
    /// Its limits, by name.
    pub limits: BTreeMap<String, u64>,
    /// Whether it runs in a user namespace, for one user.
    pub rootless: bool,
}

/// Ends a request of this connection with `cancelled`. A command that the request started and was
/// waiting on is killed.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cancel {
    /// The request's id.
    pub id: serde_json::Value,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct Cancelled {
    /// False if no such request was in flight any more.
    pub cancelled: bool,
}

keys! {
    /// Starts notifications on this connection, in place of any earlier subscription.
    pub struct Subscribe {
        /// Only those of this sandbox.
        pub sandbox_id: Option<String>,
    }
}

/// A JSON-RPC notification: its `method` and `params`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "method", content = "params", rename_all = "snake_case")]
pub enum Event {
    /// A command or terminal has started.
    ProcessStarted { sandbox_id: String, pid: Pid, command: String, args: Vec<String>, agent: Option<String> },
    /// A command or terminal has ended.
    ProcessExited {
        sandbox_id: String,
        pid: Pid,
        #[serde(flatten)]
        outcome: Outcome,
    },
    /// The sandbox refused something.
    Denial {
        sandbox_id: String,
        /// The command, where that is known.
        pid: Option<Pid>,
        #[serde(flatten)]
        denial: Denial,
    },
    /// A call waits for a person's answer.
    ApprovalRequired(PendingApproval),
    /// A person has answered.
    ApprovalResolved { sandbox_id: Option<String>, approval_id: String, decision: Answer },
    /// A case tagged `needs_user` has matched: a person should attach to the terminal.
    NeedsUser {
        sandbox_id: String,
        session_id: String,
        label: Option<String>,
        /// The text that matched. It is the program's, so escape it.
        prompt: String,
    },
    /// A sandbox has ended.
    SandboxEnded { sandbox_id: String, warnings: Vec<String> },
    /// A pull has come further. At most ten come in a second for each, and none to a restricted connection.
    ImageProgress(ImageProgress),
    /// A step of this connection's `build_image` begins.
    BuildStep(BuildStep),
    /// What that step's command has printed, on either stream.
    BuildOutput { name: String, text: String },
    /// That step's command has ended.
    BuildCommandExited {
        name: String,
        #[serde(flatten)]
        outcome: Outcome,
    },
    /// This connection read too slowly, and missed some notifications.
    EventsDropped { count: u64 },
}

impl Event {
    pub fn sandbox_id(&self) -> Option<&str> {
        match self {
            Self::ProcessStarted { sandbox_id, .. }
            | Self::ProcessExited { sandbox_id, .. }
            | Self::Denial { sandbox_id, .. }
            | Self::NeedsUser { sandbox_id, .. }
            | Self::SandboxEnded { sandbox_id, .. } => Some(sandbox_id),
            Self::ApprovalRequired(PendingApproval { sandbox_id, .. }) | Self::ApprovalResolved { sandbox_id, .. } => {
                sandbox_id.as_deref()
            }
            Self::BuildStep(_) | Self::BuildOutput { .. } | Self::BuildCommandExited { .. } => None,
            Self::ImageProgress(_) | Self::EventsDropped { .. } => None,
        }
    }
}

keys! {
    /// Turns the connection into a two-way stream of frames to one process. Give one of `pid`,
    /// `session_id`, `run` and `shell`. No other request may be in flight.
    pub struct Attach {
        /// A process in the registry.
        pub pid: Option<Pid>,
        /// Start this command, and lose none of its output: a slow reader slows it. It has no timeout
        /// unless it names one, and is killed when the connection closes.
        pub run: Option<Box<RunCommand>>,
        /// A terminal.
        pub session_id: Option<String>,
        /// Open this terminal, and lose none of its output. It is closed when the connection closes,
        /// unless a `detach` frame came first.
        pub shell: Option<Box<OpenShell>>,
        /// With `shell`: kill it after this long.
        pub timeout_secs: Option<crate::Seconds>,
        /// The client's output is a real terminal, which answers the program's queries in the daemon's place.
        pub on_terminal: bool,
        /// Where in each output stream to start. Default: 0, and for a terminal a redraw of its screen.
        pub offset: Option<u64>,
        /// Only watch: input and signals are refused.
        pub read_only: bool,
        /// With `run` or `shell`: start it as a shell starts a job, so that `SIGTSTP` can stop it, and send a
        /// `suspend` frame whenever it stops.
        pub job_control: bool,
        /// With `run` or `shell`: more pipes for it, which `descriptor` frames carry.
        pub descriptors: Vec<crate::stream::Descriptor>,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Attached {
    pub pid: Pid,
    pub sandbox_id: String,
    /// Of a terminal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session_id: Option<String>,
    /// What holds in the sandbox, when the call made one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enforced: Option<Enforced>,
    /// Present when the sandbox holds connections for a person's answer, under `network.ask`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub asks: bool,
    /// Present when the client may ask for pipes, which carry bulk input and output faster than frames do.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pipes: bool,
    /// What a person should know before the output starts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}
