//! The paths in the store, and opening, locking and listing them.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, Mode, OFlags};
use sandboxd_layers::SAVED_LAYERS;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

pub const STORE: &str = "snapshots";
pub const RECORDS: &str = "snapshots/records";
pub const HELD: &str = ".held-";

pub fn new_key() -> String {
    // The first half has the UUID's version in it.
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    format!("{:016x}", high ^ low)
}

pub fn layer_path(state: &Path, key: &str) -> PathBuf {
    state.join(SAVED_LAYERS).join(key)
}

/// An `O_PATH` descriptor of a layer, or with `.` of the directory that has them all.
pub fn open_layer(state: &Path, key: &str) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::open(layer_path(state, key), flags, Mode::empty()).step("open a snapshot's layer")
}

pub fn lock(path: &Path, operation: FlockOperation) -> io::Result<File> {
    let file = File::open(path)?;
    rustix::io::retry_on_intr(|| rustix::fs::flock(file.as_fd(), operation))?;
    Ok(file)
}

/// The names in a directory of ours. None if it is missing.
pub fn file_names(path: &Path) -> io::Result<Vec<String>> {
    match fs::read_dir(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.filter_map(|entry| entry.map(|it| it.file_name().into_string().ok()).transpose()).collect(),
    }
}
