//! The layers of one build: making them through store helpers, finding them in the cache, and publishing them as an image.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandbox_core::plan::UPPER;
use sandbox_core::store_helper::Root;
use sandboxd_dockerfile::plan::{Placement, Selection};
use sandboxd_images::Digest;
use sandboxd_images::limits::{IMAGE_BYTES, check_room};
use sandboxd_images::messages::{Config, Manner, Owners, Place, Placed, Request, Scaffolding};
use sandboxd_images::store::{self, Addition, IMAGES, Layer, NewImage};
use sandboxd_policy::STATE;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::images::{ImageConfig, ImageInfo, Reference};
use serde::de::DeserializeOwned;

use super::staging::Staging;
use super::store::ImageStore;
use super::trees::remove_tree;
use super::{add, store_helper};
use crate::blocking;
use crate::supervisor::Supervisor;

/// End it with [`Self::finish`]. Every list of layers here has the bottom one first.
pub struct BuildLayers {
    /// Before `staging`, whose cleanup then finds the unused layers free.
    store: Arc<store::Build>,
    staging: Staging,
}

impl BuildLayers {
    pub async fn new(store: &ImageStore) -> Result<Self> {
        let staging = Staging::new(store).await?;
        let (dir, ids) = (staging.dir.clone(), staging.ids);
        Ok(Self { store: blocking::run(move || store::Build::new(&dir, ids)).await?.into(), staging })
    }

    /// Deletes the layers that no image and no cached step has.
    pub async fn finish(self) {
        drop(self.store);
        self.staging.finish().await;
    }

    /// Uses the store on another thread.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&store::Build) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone();
        blocking::run(move || work(&store)).await
    }

    /// A file with no name.
    pub fn new_file(&self) -> Result<File> {
        self.staging.new_file()
    }

    /// An empty one.
    pub async fn new_layer(&self) -> Result<Layer> {
        self.adopt(store_dir().join(self.staging.dir.new_layer(&self.staging.ids)?)).await
    }

    /// Takes a directory of an overlay's changes, which nothing writes to any more.
    pub async fn adopt(&self, dir: PathBuf) -> Result<Layer> {
        self.with(move |store| store.adopt(&dir)).await
    }

    /// Writes at most `room` bytes of files of these layers to `tar`, and returns their digest.
    pub async fn select(&self, layers: &[Layer], selection: Selection, (tar, room): (&File, u64)) -> Result<Digest> {
        let unused = self.staging.dir.new_layer(&self.staging.ids)?;
        self.ask_in_overlay(layers, unused, Request::Select(selection, room), tar.as_fd()).await
    }

    /// As [`Self::select`], from a directory of a system's root user.
    pub async fn select_in(&self, dir: OwnedFd, selection: Selection, tar: &File) -> Result<Digest> {
        store_helper::ask_in(
            self.supervisor(),
            (dir, Root::Directory),
            Request::Select(selection, IMAGE_BYTES),
            &[tar.as_fd()],
        )
        .await
    }

    /// Puts selected files in `top`, which lies on `below`. Returns what it made for them.
    pub async fn place(
        &self,
        (below, top): (&[Layer], &mut Layer),
        tar: &File,
        placement: Placement,
        manner: Manner,
    ) -> Result<Scaffolding> {
        let owners = if self.staging.ids.range.is_some() { Owners::Kept } else { Owners::AllRoot };
        let request = Request::Place(Place { placement, manner, owners, room: room_above(below) });
        let Placed { losses, made } = self.ask_in_overlay(below, top.path(), request, tar.as_fd()).await?;
        top.losses.add(losses);
        Ok(made)
    }

    /// Makes `top` ready for the cache or an image, without its `scaffolding`.
    pub async fn seal(&self, below: &[Layer], top: Layer, scaffolding: Scaffolding) -> Result<Layer> {
        let dir = store_dir().join(top.path());
        remove_tree(self.supervisor(), &dir.join("work")).await?;
        let root = (&*dir.join(UPPER), Root::Directory);
        let bytes = store_helper::ask(self.supervisor(), root, Request::Trim(scaffolding), &[]).await?;
        check_room(bytes, room_above(below), u64::MAX).map(|()| Layer { bytes, ..top })
    }

    /// The same layers and settings give the same id.
    pub async fn publish(&self, name: Reference, layers: Vec<Layer>, settings: ImageConfig) -> Result<ImageInfo> {
        let keys = Vec::from_iter(layers.iter().map(|layer| &layer.key));
        let id = Digest::of(serde_json::to_vec(&("built", keys, &settings)).step("name the image")?);
        let mut addition = Addition::new(&self.staging.dir, self.staging.ids)?;
        layers.iter().for_each(|layer| addition.push(layer.clone(), layer.path()));
        self.with(move |store| store.sync(&layers)).await?;
        let config = Config { settings, ..Config::default() };
        add::publish(&self.staging, addition, NewImage { id, config, name, source: None }).await
    }

    async fn ask_in_overlay<T: DeserializeOwned>(
        &self,
        layers: &[Layer],
        changes: String,
        request: Request,
        tar: BorrowedFd<'_>,
    ) -> Result<T> {
        let mut lowers = Vec::from_iter(layers.iter().rev().map(|layer| format!("{}/{UPPER}", layer.path())));
        lowers.extend(layers.is_empty().then(|| self.staging.dir.empty_layer()));
        store_helper::ask(self.supervisor(), (&store_dir(), Root::Overlay { lowers, changes }), request, &[tar]).await
    }

    fn supervisor(&self) -> &Supervisor {
        &self.staging.store().supervisor
    }
}

fn store_dir() -> PathBuf {
    Path::new(STATE).join(IMAGES)
}

fn room_above(layers: &[Layer]) -> u64 {
    layers.iter().fold(IMAGE_BYTES, |room, layer| room.saturating_sub(layer.bytes))
}
