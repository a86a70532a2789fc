//! The caches that are kept for each workspace.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use sandboxd_protocol::Result;

/// One workspace's caches. They are not pruned while this exists.
#[derive(Debug)]
pub struct Caches(());

/// Where a sandbox's writes to one cache directory went.
#[derive(Debug, Clone)]
pub struct Written {
    /// The directory's path in the sandbox.
    pub at: PathBuf,
    /// An overlay's upper directory or a plain one, from the top of the sandbox's tmpfs. It may be missing.
    pub upper: PathBuf,
    /// Paths in the sandbox, beneath `at`, that are not kept.
    pub skipped: Vec<PathBuf>,
}

impl Caches {
    /// Notes that they are in use. `None` if the workspace has none, or they cannot be read.
    pub fn open(_state: &Path, _workspace: &Path) -> Option<Self> {
        None
    }

    /// The directory that holds what is kept for the sandbox's path `at`, if anything is.
    pub fn dir(&self, _at: &Path) -> Option<OwnedFd> {
        None
    }
}

/// Adds what a sandbox wrote to its workspace's caches, which may then hold up to `room` bytes.
pub fn keep(_state: &Path, _workspace: &Path, _tmpfs: BorrowedFd<'_>, _written: &[Written], _room: u64) -> Result<()> {
    Ok(())
}

/// Removes the caches that have not been used for a long time, and the oldest while all together are too large.
pub fn expire(_state: &Path) {}
