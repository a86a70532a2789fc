//! Says which disk is full. An apply writes to two: the workspace's, and that of the daemon's state directory.

use sandboxd_protocol::Error;

pub fn is_full(error: &Error) -> bool {
    error.is_errno("ENOSPC") || error.is_errno("EDQUOT")
}

/// For a failure to write in the workspace.
pub fn blame_workspace(error: Error) -> Error {
    advise(error, "the workspace's disk is full: make room there, or apply fewer paths")
}

/// For a failure to write in a layer's own directory.
pub fn blame_state(error: Error) -> Error {
    advise(error, "the disk of the daemon's state directory is full: make room there, or discard some large files")
}

fn advise(error: Error, advice: &str) -> Error {
    if is_full(&error) { error.advise(advice) } else { error }
}
