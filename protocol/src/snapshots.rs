//! Snapshots: what a sandbox had written at one moment, to go back to or to start others from.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::keys::keys;
use crate::method::methods;
use crate::sandboxes::CreatedSandbox;

methods! {
    "snapshot_sandbox": SnapshotSandbox => SnapshotInfo, for WithSnapshots("take a snapshot");
    "restore_sandbox": RestoreSandbox => Restored, for WithSnapshots("restore a snapshot");
    "fork_sandbox": ForkSandbox => CreatedSandbox, for Unrestricted("create another");
    "list_snapshots": ListSnapshots => Snapshots, for WithSnapshots("list snapshots");
    "remove_snapshot": RemoveSnapshot => Snapshots, for WithSnapshots("remove a snapshot");
}

/// Saves a sandbox's own system, its copy-on-write workspace and its private directories. Its processes pause
/// meanwhile, and go on. The snapshot outlives the sandbox and the daemon.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SnapshotSandbox {
    /// An id or a name. Only a restricted connection may leave it out.
    #[serde(default)]
    pub sandbox_id: String,
    /// A name to use in place of the snapshot's id: letters, digits, `-`, `_` and `.`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotInfo {
    pub snapshot_id: String,
    pub name: Option<String>,
    /// The sandbox that it was taken of, which may have ended.
    pub sandbox_id: String,
    pub sandbox_name: Option<String>,
    /// In RFC 3339 form.
    pub created_at: String,
    /// That sandbox's workspace on the host. Null for a private one.
    pub workspace: Option<String>,
    /// The id of that sandbox's image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    pub covers: Vec<Part>,
    /// What commands could change and it does not hold, for a person to read.
    pub left_out: Vec<String>,
    /// Why it cannot be used. If its record cannot be read, only its id and name are filled in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

/// What a snapshot can hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// The changes to an image, or to a copy of the host's system.
    System,
    /// The changes to a copy-on-write workspace, or all of a private one.
    Workspace,
    Home,
    /// `/tmp`, `/var/tmp`, `/run` and `/dev/shm`.
    Temporary,
}

/// Ends a sandbox's processes, and puts back the files of a snapshot. What it has written since is lost, and its rules
/// stay. The snapshot can be of any sandbox with the same image and workspace.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RestoreSandbox {
    /// An id or a name. Only a restricted connection may leave it out.
    #[serde(default)]
    pub sandbox_id: String,
    /// An id or a name.
    pub snapshot_id: String,
    /// The id from an `approval_required` error, when repeating that call. Only a restricted connection is asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval_id: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Restored {
    /// How many processes it ended, background ones included.
    pub ended_processes: u64,
    /// What a person should know, such as a workspace that was not put back.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// Makes a sandbox with the rules and secrets of another, and with the files that a snapshot of it would hold now. It has
/// no processes and no published ports.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ForkSandbox {
    /// An id or a name.
    pub sandbox_id: String,
    /// A name for the new one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// End the new one with this connection.
    #[serde(default)]
    pub ephemeral: bool,
}

keys! {
    /// Lists the caller's snapshots, oldest first.
    pub struct ListSnapshots {
        /// Only the one with this id or name.
        pub snapshot_id: Option<String>,
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Snapshots {
    pub snapshots: Vec<SnapshotInfo>,
}

/// Removes a snapshot, and returns it. Sandboxes and snapshots that came from it keep their files.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveSnapshot {
    /// An id or a name.
    pub snapshot_id: String,
}
