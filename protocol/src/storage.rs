//! What is stored for the caller from one sandbox to the next, and removing it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::keys::keys;
use crate::method::methods;

methods! {
    "disk_usage": DiskUsage => Usage, for Unrestricted("list what is stored");
    "prune": Prune => Pruned, for Unrestricted("remove what is stored");
    "remove_home": RemoveHome => Pruned, for Unrestricted("remove what is stored");
}

keys! {
    /// Lists what the caller has in the state directory, with the room that each takes.
    pub struct DiskUsage {}
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    pub items: Vec<StoredItem>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct StoredItem {
    pub kind: StoredKind,
    /// The workspace of a cache, the name of a home, the sandbox id of a copy or a system, or the names or id of an image or a snapshot.
    pub name: String,
    /// A layer that several images or snapshots share counts for the first of them.
    pub bytes: u64,
    /// In RFC 3339 form.
    pub last_used_at: String,
    /// Whether a sandbox has it now.
    pub in_use: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StoredKind {
    /// All the caches of one workspace.
    Cache,
    /// A named home.
    Home,
    /// The changes of a copy-on-write sandbox.
    Copy,
    /// The changes to a lasting sandbox's own system.
    System,
    Image,
    /// The layers of builds' steps that no image has, and what their cache mounts hold.
    BuildCache,
    /// Layers that no image has, and what interrupted pulls and imports left.
    Leftovers,
    Snapshot,
    /// Layers that no snapshot has any more, and that sandboxes stand on.
    Layers,
}

keys! {
    /// Removes the caches, also of builds, and the nameless images that no sandbox is using, the nameless snapshots of
    /// sandboxes that have ended, and leftovers. It never removes unapplied changes or what has a name.
    pub struct Prune {}
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Pruned {
    pub removed: Vec<StoredItem>,
    /// What was left because a sandbox is using it.
    pub in_use: Vec<StoredItem>,
}

/// Deletes a named home with all that is in it. It fails with `busy` while a sandbox has it.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveHome {
    /// As in `filesystem.named_home`.
    pub name: String,
}
