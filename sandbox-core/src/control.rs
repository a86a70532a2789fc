//! All that a supervisor and a worker say to each other.

use std::path::PathBuf;
use std::time::Duration;

use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::overlay_xattrs::OverlayXattrs;
use crate::plan::{Caller, NetworkKind, Privilege};
use crate::system::InsideIds;

/// The first argument with which the supervisor runs this program again as a worker.
pub const WORKER_ARGUMENT: &str = "--worker";

/// A worker's name for a helper, or for a launcher and the sandbox that it becomes.
pub type ChildId = u64;

/// From a worker. Whom it is for follows from the channel that it came on.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToSupervisor {
    /// Answered with `Started`.
    Start(ChildId, Child),
    /// Kill a helper, a launcher or a sandbox.
    Kill(ChildId),
    /// Start a reader of overlay attributes on the channel that comes with this, in place of any earlier one.
    ReadXattrs,
    /// The worker has received this many connections in all. It sends this before it reads from one, because any that
    /// it has not counted here go to a new worker if it dies.
    Taken(u64),
    /// The worker has nothing to do after this many connections, and may be let go unless another is on its way.
    Idle(u64),
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Child {
    Launcher(NetworkKind),
    /// A launcher for a sandbox that nobody has asked for yet. A [`Claim`](crate::claim::Claim) comes after its channel.
    Spare(NetworkKind),
    /// With the sandbox that it is charged to.
    Helper(HelperKind, Option<ChildId>),
    /// With the sandbox that it mounts in.
    Remounter(ChildId),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum HelperKind {
    Terminal,
    Proxy,
    /// Downloads one image.
    Registry,
    /// A [store helper](crate::store_helper), whose handshake is its own.
    Store,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToWorker {
    /// The first message. With it come a pidfd of the supervisor and the user's state directory.
    Settings(Settings),
    /// A client's socket comes with this.
    Connection,
    /// On success, the child's channel comes with this.
    Started(ChildId, Result<(), StartFailure>),
    /// Init and all commands of that sandbox are gone, but not yet its helpers.
    Exited(ChildId),
    /// That helper is gone, or all processes of that sandbox and its cgroup are.
    Gone(ChildId),
}

/// Why a child was not started.
#[derive(Debug, Serialize, Deserialize)]
pub enum StartFailure {
    /// The user has as many sandboxes as the configuration allows, counting those that are still ending.
    AtCeiling(Error),
    Failed(Error),
}

impl StartFailure {
    pub fn into_error(self) -> Error {
        let (Self::AtCeiling(error) | Self::Failed(error)) = self;
        error
    }
}

impl From<Error> for StartFailure {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// What a reader of overlay attributes answers: the xattrs of each descriptor that it was sent, or an errno.
pub type XattrsAnswer = std::result::Result<Vec<OverlayXattrs>, i32>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Settings {
    pub caller: Caller,
    pub privilege: Privilege,
    pub reserved_id: u32,
    /// Those of its own systems, or why it can have none.
    pub ids: Result<InsideIds>,
    /// No sandbox sees these two.
    pub socket: PathBuf,
    pub state_dir: PathBuf,
    pub idle: Duration,
    pub sandboxes: usize,
    /// How many sandboxes to keep ready, and for how long.
    pub ready_sandboxes: usize,
    pub ready_for: Duration,
}
