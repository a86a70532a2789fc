//! The directory of one copy-on-write sandbox, open and locked.
//!
//! | Name | Content |
//! |---|---|
//! | `sandbox.json` | [`Metadata`] |
//! | `baseline.json` | what the host is known to have had |
//! | `originals` | the host's versions of changed text files, to merge from |
//! | `upper`, `work` | the overlay's directories |
//! | `base` | the saved layers beneath `upper`, if there are any |
//! | `baseline.draft` | only during a check in the background |
//! | `journal.json`, `next`, `previous`, `discarded` | only during an apply or discard |
//! | `leftover-N` | an earlier `upper` with another user's directory in it |

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Instant;

use rustix::fs::{self, Mode, OFlags};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::base::{self, SAVED_LAYERS, UPPER};
use crate::checked::Checks;
use crate::entry::{Entry, Trees};
use crate::pages::{Pages, Question, Unread};
use crate::path::RelPath;
use crate::tree::{self, Access, Node, Shared, Tree};
use crate::{attributes, json_file, originals};

pub const METADATA: &str = "sandbox.json";
pub const BASELINE: &str = "baseline.json";
pub const JOURNAL: &str = "journal.json";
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

/// One sandbox's changes. No other process can open it until this is dropped, and its methods run one at a time
/// unless they say otherwise.
pub struct Layer {
    pub(crate) directory: OwnedFd,
    metadata: Metadata,
    in_use: Mutex<()>,
    pub(crate) checks: Checks,
    pub(crate) has_garbage: AtomicBool,
    pub(crate) pages: Pages,
    known_originals: Mutex<originals::Known>,
}

impl Layer {
    /// The caller holds the `flock` of `directory`.
    pub(crate) fn new(directory: OwnedFd, metadata: Metadata) -> Self {
        let (in_use, checks, has_garbage, pages, known_originals) = Default::default();
        Self { directory, metadata, in_use, checks, has_garbage, pages, known_originals }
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
        self.refuse_interrupted()?;
        self.top_of(&self.base()?)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let open = |name| fs::openat(&self.directory, name, flags, Mode::empty()).step("open the sandbox's changes");
        Ok((open(UPPER)?, open(WORK)?))
    }

    /// The keys of the saved layers beneath the upper directory, top first. It waits for no other call.
    pub fn base(&self) -> Result<Vec<String>> {
        base::read(&self.directory).step("read the sandbox's saved layers")
    }

    /// Whether nothing at all has been written. Unlike [`Layer::check`] it needs no workspace.
    pub fn is_untouched(&self) -> Result<bool> {
        let _guard = self.lock();
        Ok(!self.is_interrupted()? && self.base()?.is_empty() && self.has_empty_upper()?)
    }

    /// Whether nothing has been written above the base.
    pub fn is_upper_empty(&self) -> Result<bool> {
        let _guard = self.lock();
        Ok(!self.is_interrupted()? && self.has_empty_upper()?)
    }

    /// Whether an apply has left files for [`crate::Store::delete_garbage`] since this was last asked.
    pub fn take_garbage(&self) -> bool {
        self.has_garbage.swap(false, Ordering::Relaxed)
    }

    /// When to call [`Self::expire_pages`], if the rest of a list or diff has been kept since this was last asked.
    pub fn take_page_expiry(&self) -> Option<Instant> {
        self.pages.take_expiry()
    }

    pub fn expire_pages(&self) {
        self.pages.expire();
    }

    /// The rest of the last answer, if it was to this question, goes on at `cursor`, and still holds.
    pub(crate) fn resume(
        &self,
        workspace: BorrowedFd<'_>,
        question: &Question,
        cursor: &RelPath,
    ) -> Result<Option<(Unread, Trees)>> {
        let Some(unread) = self.pages.take(question, cursor) else { return Ok(None) };
        let mut trees = self.trees(workspace, Access::Read)?;
        Ok(unread.is_current(&mut trees).then_some((unread, trees)))
    }

    pub(crate) fn has_empty_upper(&self) -> Result<bool> {
        let names = || tree::names(Tree::open(&self.directory, UPPER, Access::Read)?.parent(&Default::default())?, 1);
        names().map(|names| names.is_empty()).step("open the sandbox's changes")
    }

    fn is_interrupted(&self) -> Result<bool> {
        tree::exists(&self.directory, JOURNAL).step("look for an interrupted apply")
    }

    pub(crate) fn refuse_interrupted(&self) -> Result<()> {
        if self.is_interrupted()? {
            return Err(Error::busy("an apply was interrupted; `sbx diff` on this sandbox finishes or undoes it"));
        }
        Ok(())
    }

    /// Opens the workspace and the copy's layers. `access` is to the upper directory; a saved layer is only read.
    pub(crate) fn trees(&self, workspace: BorrowedFd<'_>, access: Access) -> Result<Trees> {
        // It comes before the base, so that a caller without the lock misses no layer that is sealed meanwhile.
        let upper = Tree::open(&self.directory, UPPER, access).step("open the sandbox's changes")?;
        let (base, mut saved) = (self.base()?, Vec::new());
        if let Some(top) = base.first() {
            let layers = self.open_saved_layers().map_err(|cause| saved_error(top, cause))?;
            let shared = (access != Access::AsIs).then(|| Shared::lock(layers.try_clone()?));
            let shared = shared.transpose().step("lock the saved layers")?;
            for key in &base {
                let tree = shared.as_ref().map_or_else(|| Tree::open(&layers, key, access), |shared| shared.open(key));
                saved.push(tree.map_err(|cause| saved_error(key, cause))?);
            }
        }
        Ok(Trees { host: Tree::open(workspace, ".", Access::AsIs).step("open the workspace")?, upper, saved })
    }

    /// Checks that these saved layers exist, and returns the top directory of the first.
    pub(crate) fn top_of(&self, base: &[String]) -> Result<Option<Node>> {
        let Some(top) = base.first() else { return Ok(None) };
        base.iter().try_for_each(|key| base::check_key(key)).step("open a saved layer")?;
        let layers = self.open_saved_layers().map_err(|cause| saved_error(top, cause))?;
        let look = |key: &String| {
            let node = Node::at(layers.as_fd(), key.as_bytes());
            node.and_then(|node| node.ok_or(io::ErrorKind::NotFound.into())).map_err(|cause| saved_error(key, cause))
        };
        base.iter().rev().try_fold(None, |_, key| look(key).map(Some))
    }

    pub(crate) fn saved_layers(&self) -> Result<OwnedFd> {
        self.open_saved_layers().step("open the saved layers")
    }

    fn open_saved_layers(&self) -> io::Result<OwnedFd> {
        tree::open_directory(&self.directory, format!("../../{SAVED_LAYERS}"))
    }

    pub(crate) fn gather_originals(&self, entries: &[Entry], host: &mut Tree) -> originals::Gathered {
        originals::gather(self.directory.as_fd(), &self.known_originals, entries, host)
    }

    /// Call it with the lock.
    pub(crate) fn keep_originals(&self, gathered: originals::Gathered) {
        originals::keep(self.directory.as_fd(), &self.known_originals, gathered);
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, ()>> {
        match self.in_use.try_lock() {
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            locked => locked.ok(),
        }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, ()> {
        self.in_use.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn saved_error(key: &str, cause: io::Error) -> Error {
    if cause.kind() != io::ErrorKind::NotFound {
        return Error::io(format!("open the saved layer {key}"), cause);
    }
    Error::not_found(format!(
        "the saved layer {key} is missing from {SAVED_LAYERS} in the state directory; \
         put it back, or drop all of the sandbox's changes with `sbx discard`"
    ))
}

/// Makes an empty upper directory. The sandbox sees its mode on its workspace, so it is like `top`, the directory of the
/// highest saved layer, or else has the workspace's mode.
pub fn make_upper(directory: impl AsFd, name: &str, workspace: impl AsFd, top: Option<&Node>) -> io::Result<()> {
    fs::mkdirat(&directory, name, Mode::RWXU)?;
    if let Some(top) = top {
        return attributes::set(directory.as_fd(), name.as_bytes(), top);
    }
    let mode = Mode::from_raw_mode(fs::fstat(workspace)?.st_mode & 0o1777);
    Ok(fs::chmodat(&directory, name, mode, fs::AtFlags::empty())?)
}
