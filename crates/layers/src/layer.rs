//! The directory of one copy-on-write sandbox, open and locked.
//!
//! | Name | Content |
//! |---|---|
//! | `sandbox.json` | [`Metadata`] |
//! | `baseline.json` | what the host is known to have had |
//! | `upper`, `work` | the overlay's directories |
//! | `journal.json`, `next`, `previous` | only during an apply or discard |
//! | `leftover-N` | an earlier `upper` with another user's directory in it |

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{self, Mode, OFlags};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{json_file, tree};

pub const METADATA: &str = "sandbox.json";
pub const BASELINE: &str = "baseline.json";
pub const JOURNAL: &str = "journal.json";
pub const UPPER: &str = "upper";
pub const WORK: &str = "work";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metadata {
    /// Letters, digits, `-` and `_`.
    pub id: String,
    pub name: Option<String>,
    /// The workspace's absolute path on the host.
    pub workspace: String,
    /// In milliseconds since 1970.
    pub created_ms: u64,
    /// Whatever it takes to start the sandbox again.
    pub spec: serde_json::Value,
}

/// One sandbox's changes. No other process can open it until this is dropped, and its methods run one at a time.
pub struct Layer {
    pub(crate) directory: OwnedFd,
    metadata: Metadata,
    in_use: Mutex<()>,
}

impl Layer {
    /// The caller holds the `flock` of `directory`.
    pub(crate) fn new(directory: OwnedFd, metadata: Metadata) -> Self {
        Self { directory, metadata, in_use: Mutex::default() }
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Stores another [`Metadata::spec`], for the next [`crate::Store::load`].
    pub fn store_spec(&self, spec: serde_json::Value) -> Result<()> {
        let _guard = self.lock();
        json_file::save(&self.directory, METADATA, &Metadata { spec, ..self.metadata.clone() })
    }

    /// The upper and work directories, as `O_PATH` descriptors. Ask anew for each mount: an apply or a discard
    /// replaces the upper one.
    pub fn overlay_directories(&self) -> Result<(OwnedFd, OwnedFd)> {
        let _guard = self.lock();
        if tree::exists(&self.directory, JOURNAL).step("look for an interrupted apply")? {
            return Err(Error::busy("an apply was interrupted; `sbx diff` on this sandbox finishes or undoes it"));
        }
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let open = |name| fs::openat(&self.directory, name, flags, Mode::empty()).step("open the sandbox's changes");
        Ok((open(UPPER)?, open(WORK)?))
    }

    /// Whether nothing at all has been written. Unlike [`Layer::has_changes`] it needs no workspace.
    pub fn is_untouched(&self) -> Result<bool> {
        let _guard = self.lock();
        let check = || -> io::Result<bool> {
            if tree::exists(&self.directory, JOURNAL)? {
                return Ok(false);
            }
            let mut upper = tree::Tree::open(&self.directory, UPPER, tree::Access::Read)?;
            Ok(tree::names(upper.parent(&Default::default())?, 1)?.is_empty())
        };
        check().step("open the sandbox's changes")
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, ()> {
        self.in_use.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Makes an empty upper directory. Its mode is the one that the sandbox sees on its workspace.
pub fn make_upper(directory: impl AsFd, name: &str, workspace: impl AsFd) -> io::Result<()> {
    fs::mkdirat(&directory, name, Mode::RWXU)?;
    Ok(fs::chmodat(
        &directory,
        name,
        Mode::from_raw_mode(fs::fstat(workspace)?.st_mode & 0o1777),
        fs::AtFlags::empty(),
    )?)
}
