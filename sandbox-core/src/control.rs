//! All that a supervisor and a worker say to each other.

use std::path::PathBuf;
use std::time::Duration;

use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::overlay_xattrs::OverlayXattrs;
use crate::plan::{Caller, NetworkKind, Privilege};

/// The first argument with which the supervisor runs this program again as a worker.
pub const WORKER_ARGUMENT: &str = "--worker";

/// A worker's name for one launcher, and for the sandbox that it becomes.
pub type LaunchId = u64;

/// From a worker. Whom it is for follows from the channel that it came on.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToSupervisor {
    /// Start a launcher. Answered with `Prepared`.
    Prepare(LaunchId, NetworkKind),
    /// Kill a launcher or its sandbox.
    Kill(LaunchId),
    /// Start a reader of overlay attributes on the channel that comes with this, in place of any earlier one.
    ReadXattrs,
    /// The worker has nothing to do after this many connections, and may be let go unless another is on its way.
    Idle(u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToWorker {
    /// The first message. With it come a pidfd of the supervisor and the user's state directory.
    Start(Settings),
    /// A client's socket comes with this.
    Connection,
    /// On success, the launcher's channel comes with this.
    Prepared(LaunchId, Result<(), NoLauncher>),
    /// All processes of that sandbox, and its cgroup, are gone.
    Gone(LaunchId),
}

/// Why there is no launcher.
#[derive(Debug, Serialize, Deserialize)]
pub enum NoLauncher {
    /// The user has as many sandboxes as the configuration allows, counting those that are still ending.
    AtCeiling(Error),
    Failed(Error),
}

impl From<Error> for NoLauncher {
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
    /// No sandbox sees these two.
    pub socket: PathBuf,
    pub state_dir: PathBuf,
    pub idle: Duration,
    pub sandboxes: usize,
}
