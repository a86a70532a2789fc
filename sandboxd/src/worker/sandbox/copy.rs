//! The stored changes of copy-on-write sandboxes, reached from the runtime without blocking it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use sandbox_core::channel::Channel;
use sandbox_core::launcher::Privilege;
use sandboxd_changes::{Layer, Marks, Metadata, Store, Workspace};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, ErrorKind, Result};

use crate::link::{MarksAnswer, ToSupervisor};
use crate::worker::blocking;
use crate::worker::launchers::Launchers;

/// In the user's state directory.
const STORE: &str = "changes";

const DIRECTORY: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// What all of a worker's copies share.
pub struct Copies {
    privilege: Privilege,
    launchers: Arc<Launchers>,
    marks_reader: Mutex<Option<Channel<(), MarksAnswer>>>,
    /// Held from loading stored copies until they are in the table.
    pub(super) restoring: tokio::sync::Mutex<()>,
}

pub struct Copy {
    copies: Arc<Copies>,
    layer: Layer,
    /// Paths from the workspace whose change is sensitive, beside the built-in ones.
    protect: Vec<String>,
    has_changes: AtomicBool,
}

impl Copies {
    pub fn new(privilege: Privilege, launchers: Arc<Launchers>) -> Self {
        Self { privilege, launchers, marks_reader: Mutex::default(), restoring: tokio::sync::Mutex::default() }
    }

    pub async fn create(self: &Arc<Self>, metadata: Metadata, protect: Vec<String>) -> Result<Arc<Copy>> {
        let layer = blocking(move || {
            let workspace = open_workspace(&metadata)?;
            Store::open(Path::new(STORE))?.create(metadata, workspace)
        });
        Ok(Arc::new(Copy { copies: self.clone(), layer: layer.await?, protect, has_changes: false.into() }))
    }

    /// The stored copies that no worker has. Those that were never written to are removed.
    pub async fn load_all(self: &Arc<Self>) -> Vec<Result<Copy>> {
        let copies = self.clone();
        let load_all = move || {
            if !Path::new(STORE).exists() {
                return Ok(Vec::new());
            }
            let store = Store::open(Path::new(STORE))?;
            store.sweep()?;
            let load = |id: &String| {
                let layer = match store.load(id) {
                    Err(error) if error.kind == ErrorKind::Busy => return Ok(None),
                    layer => layer?,
                };
                // If this fails, the next call on the sandbox tries again and says why.
                let _ = open_workspace(layer.metadata()).and_then(|workspace| layer.recover(workspace.as_fd()));
                if layer.is_untouched() == Ok(true) {
                    return store.remove(&layer).map(|()| None);
                }
                Ok(Some(Copy { copies: copies.clone(), layer, protect: Vec::new(), has_changes: true.into() }))
            };
            Ok(store.list()?.iter().filter_map(|id| load(id).transpose()).collect())
        };
        blocking(load_all).await.unwrap_or_else(|error| vec![Err(error)])
    }

    /// This blocks.
    fn read_marks(&self, files: &[BorrowedFd<'_>]) -> io::Result<Vec<Marks>> {
        if self.privilege == Privilege::Rootless {
            return sandboxd_changes::user_marks(files);
        }
        let mut slot = self.marks_reader.lock();
        let reader = match slot.take() {
            Some(reader) => reader,
            None => {
                let (reader, far) = Channel::pair()?;
                self.launchers.tell_supervisor(ToSupervisor::ReadMarks, Some(far.into()));
                reader
            }
        };
        reader.send(&(), files)?;
        let (answer, _) = reader.receive()?.ok_or(rustix::io::Errno::PIPE)?;
        *slot = Some(reader);
        let marks = answer.map_err(io::Error::from_raw_os_error)?;
        if marks.len() == files.len() { Ok(marks) } else { Err(rustix::io::Errno::MFILE.into()) }
    }
}

impl Copy {
    pub fn metadata(&self) -> &Metadata {
        self.layer.metadata()
    }

    pub(super) fn protecting(self, protect: Vec<String>) -> Self {
        Self { protect, ..self }
    }

    /// Runs `work` on the changes and the host's workspace, on another thread.
    pub async fn with<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Layer, Workspace<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let copy = self.clone();
        blocking(move || {
            let directory = open_workspace(copy.metadata())?;
            let marks = |files: &[BorrowedFd<'_>]| copy.copies.read_marks(files);
            work(&copy.layer, Workspace { directory: directory.as_fd(), marks: &marks, protect: &copy.protect })
        })
        .await
    }

    /// Looks for changes, and notes what the host has at their paths. In doubt, there are changes.
    pub async fn check(self: &Arc<Self>) -> bool {
        let copy = self.clone();
        let has_changes = blocking(move || copy.layer.is_untouched()).await != Ok(true)
            && self.with(|layer, workspace| layer.has_changes(workspace)).await.unwrap_or(true);
        self.has_changes.store(has_changes, Ordering::Relaxed);
        has_changes
    }

    /// As of the last `check`.
    pub fn had_changes(&self) -> bool {
        self.has_changes.load(Ordering::Relaxed)
    }

    /// The directory that holds the overlay's `upper` and `work`, for a launcher.
    pub(super) async fn layers(self: &Arc<Self>) -> Result<OwnedFd> {
        self.with(|layer, workspace| {
            layer.recover(workspace.directory)?;
            rustix::fs::openat(layer.overlay_directories()?.0, "..", DIRECTORY, Mode::empty())
                .step("open the sandbox's changes")
        })
        .await
    }

    pub(super) async fn remove(self: &Arc<Self>) -> Result<()> {
        let copy = self.clone();
        blocking(move || Store::open(Path::new(STORE))?.remove(&copy.layer)).await
    }
}

/// The stored path had no links in it. One that has appeared since could lead an apply elsewhere.
fn open_workspace(Metadata { workspace, .. }: &Metadata) -> Result<OwnedFd> {
    rustix::fs::openat2(CWD, workspace, DIRECTORY, Mode::empty(), ResolveFlags::NO_SYMLINKS).map_err(|cause| {
        Error::io(format!("open the workspace {workspace}"), cause)
            .advise("put it back, or drop the changes with `sbx rm --discard`")
    })
}
