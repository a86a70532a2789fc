//! One stored thing, as it is listed.

use std::time::SystemTime;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Item {
    pub kind: Kind,
    /// The workspace of a cache, the name of a home or the id of a copy. Not escaped for a terminal.
    pub name: String,
    pub bytes: u64,
    pub last_used: SystemTime,
    /// For a copy, whether a worker has loaded it, though nothing need be running in it.
    pub is_in_use: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// All the caches of one workspace.
    Cache,
    Home,
    /// The changes of a copy-on-write sandbox.
    Copy,
    /// The changes to a lasting sandbox's own system.
    System,
}
