//! The room in which one pull or import works, and the parsing of its documents by helpers.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;

use sandbox_core::store_helper::Root;
use sandbox_core::system::InsideIds;
use sandboxd_images::limits::JSON_BYTES;
use sandboxd_images::messages::{self, Config, Manifest, Request};
use sandboxd_images::store;
use sandboxd_policy::STATE;
use sandboxd_protocol::images::Reference;
use sandboxd_protocol::{Error, Result};
use serde::de::DeserializeOwned;

use super::store::ImageStore;
use super::store_helper;
use crate::{blocking, deadline, limits};

/// End it with [`Self::finish`]. If it is dropped, as by a cancelled call, it is cleared away in the background.
pub struct Staging {
    pub(super) dir: Arc<store::Staging>,
    pub(super) ids: InsideIds,
    /// After `dir`, which must be let go first.
    cleanup: Cleanup,
}

struct Cleanup {
    store: ImageStore,
    is_done: bool,
}

impl Staging {
    pub async fn new(store: &ImageStore) -> Result<Self> {
        let ids = store.ids.clone()?;
        // What a killed worker left may be taking the room.
        store.sweep().await;
        let cleanup = Cleanup { store: store.clone(), is_done: false };
        Ok(Self { dir: blocking::run(|| store::Staging::new(Path::new(STATE))).await?.into(), ids, cleanup })
    }

    /// Deletes all that was not published. Call it after a success and after a failure.
    pub async fn finish(self) {
        let Self { dir, mut cleanup, .. } = self;
        drop(dir);
        cleanup.store.wait_for_killed().await;
        cleanup.store.sweep().await;
        cleanup.is_done = true;
    }

    /// A file with no name, for a download.
    pub fn new_file(&self) -> Result<File> {
        self.dir.new_file()
    }

    /// Parses a manifest or an index. `name` chooses among the named images of a layout's index.
    pub async fn read_manifest(&self, json: Vec<u8>, name: Option<&Reference>) -> Result<Manifest> {
        check_json_size(json.len() as u64)?;
        let manifest = self.ask(Request::ReadManifest(json.into(), name.map(Reference::to_string)), &[]).await?;
        if let Manifest::Image { layers, .. } = &manifest {
            messages::check_layer_count(layers.len())?;
        }
        Ok(manifest)
    }

    pub(super) async fn read_config(&self, json: Vec<u8>) -> Result<Config> {
        check_json_size(json.len() as u64)?;
        let config: Config = self.ask(Request::ReadConfig(json.into()), &[]).await?;
        config.check().map(|()| config)
    }

    /// Asks a helper whose root is empty.
    pub(super) async fn ask<T: DeserializeOwned>(&self, request: Request, fds: &[BorrowedFd<'_>]) -> Result<T> {
        store_helper::ask(&self.store().supervisor, (&self.dir.empty_dir(), Root::Directory), request, fds).await
    }

    pub(super) fn store(&self) -> &ImageStore {
        &self.cleanup.store
    }
}

pub fn check_json_size(bytes: u64) -> Result<()> {
    if bytes <= JSON_BYTES {
        return Ok(());
    }
    Err(Error::limit(format!("a manifest or configuration is larger than the limit of {} MiB", JSON_BYTES >> 20)))
}

impl ImageStore {
    /// The helper of a call that was given up may still be writing.
    async fn wait_for_killed(&self) {
        deadline::within(limits::KILLED_HELPER_PATIENCE, self.supervisor.killed_are_gone()).await;
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        if !self.is_done {
            let store = self.store.clone();
            tokio::spawn(async move {
                store.wait_for_killed().await;
                store.sweep().await;
            });
        }
    }
}
