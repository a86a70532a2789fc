//! The stored changes of copy-on-write sandboxes, reached from the runtime without blocking it.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use sandbox_core::confine::privileges;
use sandbox_core::control::{ToSupervisor, XattrsAnswer};
use sandbox_core::plan::Privilege;
use sandbox_core::system::OVER_OWN_RANGE;
use sandboxd_ipc::Channel;
use sandboxd_layers::{Layer, Metadata, OverlayXattrs, Store, Workspace};
use sandboxd_policy::STATE;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, ErrorKind, Result};
use sandboxd_snapshots::Copy as Saved;
use sandboxd_snapshots::store::open_layer;

use super::findings::Findings;
use super::record;
use crate::blocking;
use crate::supervisor::Supervisor;

/// In the user's state directory.
const STORE: &str = "changes";

const DIRECTORY: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// What all of a worker's overlays share.
pub struct Overlays {
    privilege: Privilege,
    supervisor: Arc<Supervisor>,
    xattr_reader: Mutex<Option<Channel<(), XattrsAnswer>>>,
    unreadable: Mutex<BTreeMap<String, Error>>,
}

pub struct Overlay {
    overlays: Arc<Overlays>,
    metadata: Metadata,
    /// `None` once it is removed, so that whoever still refers to the sandbox keeps no descriptor open.
    layer: Mutex<Option<Arc<Layer>>>,
    /// Paths from the workspace whose change is sensitive, beside the built-in ones.
    pub(super) protect: Vec<String>,
    pub(super) findings: Mutex<Findings>,
}

impl Overlays {
    pub fn new(privilege: Privilege, supervisor: Arc<Supervisor>) -> Self {
        let (xattr_reader, unreadable) = Default::default();
        Self { privilege, supervisor, xattr_reader, unreadable }
    }

    /// It starts with the changes that are `saved`.
    pub async fn create(
        self: &Arc<Self>,
        metadata: Metadata,
        protect: Vec<String>,
        saved: Option<Saved>,
    ) -> Result<Arc<Overlay>> {
        let has_changes = saved.as_ref().is_some_and(|saved| !saved.layers.is_empty());
        let layer = on_changes(move || {
            let workspace = open_workspace(&metadata)?;
            let store = Store::open(Path::new(STORE))?;
            let Some(Saved { layers, history, .. }) = saved else { return store.create(metadata, workspace) };
            store.create_on(metadata, workspace, &layers, open_layer(Path::new(STATE), &history)?.as_fd())
        });
        let overlay = Overlay::new(self, layer.await?, protect);
        overlay.presume_changes(has_changes);
        Ok(Arc::new(overlay))
    }

    /// The stored copies that no worker has. Those that were never written to are removed.
    pub async fn load_all(self: &Arc<Self>) -> Vec<Overlay> {
        let overlays = self.clone();
        let load_all = move || {
            let (mut loaded, mut unreadable) = (Vec::new(), BTreeMap::new());
            if Path::new(STORE).exists() {
                let store = Store::open(Path::new(STORE))?;
                store.sweep()?;
                delete_garbage_later();
                for id in store.list()? {
                    match load(&store, &id) {
                        Ok(layer) => loaded.extend(layer.map(|layer| Overlay::new(&overlays, layer, Vec::new()))),
                        Err(error) if matches!(error.kind, ErrorKind::Busy | ErrorKind::NotFound) => {}
                        Err(error) => _ = unreadable.insert(id, error),
                    }
                }
            }
            *overlays.unreadable.lock() = unreadable;
            Ok(loaded)
        };
        let loaded = on_changes(load_all).await.inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default();
        loaded.into_iter().inspect(|overlay| overlay.presume_changes(true)).collect()
    }

    /// The ids that the last [`Self::load_all`] could not open, each with the reason.
    pub fn unreadable(&self) -> BTreeMap<String, Error> {
        self.unreadable.lock().clone()
    }

    /// Deletes one of [`Self::unreadable`].
    pub async fn remove_unreadable(&self, id: String) -> Result<()> {
        self.unreadable.lock().remove(&id);
        on_changes(move || Store::open(Path::new(STORE))?.remove_unread(&id)).await
    }

    /// This blocks.
    fn read_xattrs(&self, files: &[BorrowedFd<'_>]) -> io::Result<Vec<OverlayXattrs>> {
        if self.privilege == Privilege::Rootless {
            return sandboxd_layers::user_xattrs(files);
        }
        let mut slot = self.xattr_reader.lock();
        let reader = match slot.take() {
            Some(reader) => reader,
            None => {
                let (reader, far) = Channel::pair()?;
                self.supervisor.tell(ToSupervisor::ReadXattrs, Some(far.into()));
                reader
            }
        };
        reader.send(&(), files)?;
        let (answer, _) = reader.receive()?.ok_or(rustix::io::Errno::PIPE)?;
        *slot = Some(reader);
        let xattrs = answer.map_err(io::Error::from_raw_os_error)?;
        if xattrs.len() == files.len() { Ok(xattrs) } else { Err(rustix::io::Errno::MFILE.into()) }
    }
}

impl Overlay {
    fn new(overlays: &Arc<Overlays>, layer: Layer, protect: Vec<String>) -> Self {
        let (metadata, layer) = (layer.metadata().clone(), Mutex::new(Some(Arc::new(layer))));
        Self { overlays: overlays.clone(), metadata, layer, protect, findings: Mutex::default() }
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub(super) fn layer(&self) -> Result<Arc<Layer>> {
        let gone = || Error::not_found(format!("the sandbox {} has ended; create another", self.metadata.id));
        self.layer.lock().clone().ok_or_else(gone)
    }

    pub(super) fn protecting(self, protect: Vec<String>) -> Self {
        Self { protect, ..self }
    }

    /// Runs `work` on the changes and the host's workspace, on another thread.
    pub async fn with<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Layer, Workspace<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let overlay = self.clone();
        let worked = on_changes(move || overlay.with_here(work));
        // If the sandbox was destroyed meanwhile, that is the cause.
        worked.await.or_else(|error| self.layer().and(Err(error)))
    }

    /// As [`Self::with`], on a thread of [`on_changes`].
    pub(super) fn with_here<T>(&self, work: impl FnOnce(&Layer, Workspace<'_>) -> Result<T>) -> Result<T> {
        let (layer, directory) = (self.layer()?, open_workspace(self.metadata())?);
        let xattrs = |files: &[BorrowedFd<'_>]| self.overlays.read_xattrs(files);
        let worked = work(
            &layer,
            Workspace {
                directory: directory.as_fd(),
                xattrs: &xattrs,
                protect: &self.protect,
                user: record::stored_user(&self.metadata),
            },
        );
        tidy_later(&layer);
        worked
    }

    /// For a copy whose changes have been replaced, until the next check.
    pub(super) fn presume_changes(&self, has_changes: bool) {
        self.findings.lock().presume(has_changes);
    }

    /// The directory that holds the overlay's `upper` and `work`, for a launcher, and the saved layers beneath those.
    pub(super) async fn layers(self: &Arc<Self>) -> Result<(OwnedFd, Vec<String>)> {
        self.with(|layer, workspace| {
            layer.recover(workspace.directory)?;
            let directory = rustix::fs::openat(layer.overlay_directories()?.0, "..", DIRECTORY, Mode::empty());
            Ok((directory.step("open the sandbox's changes")?, layer.base()?))
        })
        .await
    }

    /// Replaces the stored rules. [`Self::metadata`] stays as it was.
    pub(super) async fn store_spec(&self, spec: serde_json::Value) -> Result<()> {
        let layer = self.layer()?;
        on_changes(move || layer.store_spec(spec)).await
    }

    pub(super) async fn remove(&self) -> Result<()> {
        let Some(layer) = self.layer.lock().take() else { return Ok(()) };
        // It may have gone with the whole state directory.
        on_changes(
            move || if Path::new(STORE).exists() { Store::open(Path::new(STORE))?.remove(&layer) } else { Ok(()) },
        )
        .await
    }
}

pub(super) async fn on_changes<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    blocking::run(|| with_rights(work)).await
}

/// This blocks.
pub(super) fn with_rights<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    privileges::with_raised(OVER_OWN_RANGE, || Ok(work())).step("raise capabilities")?
}

/// Frees what a call has left: the files of a large apply, and the pages that nobody may ask for.
fn tidy_later(layer: &Arc<Layer>) {
    if layer.take_garbage() {
        delete_garbage_later();
    }
    if let Some(expiry) = layer.take_page_expiry() {
        let layer = Arc::downgrade(layer);
        tokio::spawn(async move {
            tokio::time::sleep_until(expiry.into()).await;
            tokio::task::spawn_blocking(move || layer.upgrade().map(|layer| layer.expire_pages()));
        });
    }
}

/// What stays is tried again at the next [`Overlays::load_all`].
fn delete_garbage_later() {
    tokio::spawn(on_changes(|| Store::open(Path::new(STORE))?.delete_garbage()));
}

/// Opens a stored layer, or removes it if it holds nothing.
fn load(store: &Store, id: &str) -> Result<Option<Layer>> {
    let layer = store.load(id)?;
    // If this fails, the next call on the sandbox tries again and says why.
    let _ = open_workspace(layer.metadata()).and_then(|workspace| layer.recover(workspace.as_fd()));
    if layer.is_untouched() == Ok(true) { store.remove(&layer).map(|()| None) } else { Ok(Some(layer)) }
}

/// The stored path had no links in it. One that has appeared since could lead an apply elsewhere.
fn open_workspace(Metadata { workspace, .. }: &Metadata) -> Result<OwnedFd> {
    rustix::fs::openat2(CWD, workspace, DIRECTORY, Mode::empty(), ResolveFlags::NO_SYMLINKS).map_err(|cause| {
        Error::io(format!("open the workspace {workspace}"), cause)
            .advise("put it back, or drop the changes with `sbx rm --discard`")
    })
}
