//! Adds an image: unpacks the layers that are not stored yet, each over those below it, and publishes them together.

use std::collections::HashSet;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use sandbox_core::plan::UPPER;
use sandbox_core::store_helper::Root;
use sandboxd_images::Digest;
use sandboxd_images::limits::{EXPANSION, FREE_BYTES, IMAGE_BYTES, check_room};
use sandboxd_images::messages::{Config, Extent, Owners, Position, Request, Unpack, Unpacked};
use sandboxd_images::store::{Addition, IMAGES, Layer, NewImage, layer_keys};
use sandboxd_policy::STATE;
use sandboxd_protocol::images::{ImageInfo, Reference};
use sandboxd_protocol::{Error, Result};

use super::staging::Staging;
use super::store_helper;
use super::trees::{measure_tree, remove_tree};
use crate::{blocking, limits};

/// An image that is about to be added. Other additions of it wait until this is gone.
pub struct Pending<'a> {
    staging: &'a Staging,
    addition: Addition,
    id: Digest,
    config: Config,
}

/// A layer's tar: plain, gzip or zstd.
pub struct Blob {
    /// Its offset is not used, unless it is a pipe.
    pub file: OwnedFd,
    /// `None` for a pipe.
    pub extent: Option<Extent>,
    /// What it must hash to, unless that is checked already. Its diff id always is.
    pub digest: Option<Digest>,
}

/// What an image's new layers may still take on disk, by the size of their blobs.
pub(super) struct Allowance {
    bytes: u64,
    /// The diff ids that have added to it. An image can list one blob many times.
    counted: HashSet<Option<Digest>>,
}

impl Allowance {
    pub(super) fn new() -> Self {
        Self { bytes: FREE_BYTES, counted: HashSet::new() }
    }

    fn add(&mut self, blob: &Blob, diff_id: Option<Digest>) {
        if self.counted.insert(diff_id) {
            let length = blob.extent.map_or(u64::MAX, |extent| extent.length);
            self.bytes = self.bytes.saturating_add(length.saturating_mul(EXPANSION));
        }
    }
}

impl<'a> Pending<'a> {
    /// `json` is the image's configuration. This waits while another call or worker is adding the same image.
    pub async fn new(staging: &'a Staging, json: Vec<u8>) -> Result<Self> {
        let (id, json) = blocking::if_large(json.len(), || (Digest::of(&json), json)).await?;
        let config = staging.read_config(json).await?;
        let mut addition = claim(staging, &id.to_string()).await?;
        let keys = layer_keys(&config.diff_ids, &staging.ids);
        let addition = blocking::run(move || addition.reuse(&keys).map(|()| addition)).await?;
        Ok(Self { staging, addition, id, config })
    }

    /// The numbers of the layers that are not stored, from 0 at the bottom. It ends with the last of the `listed` that
    /// the manifest has, or fails.
    pub fn missing_layers(&self, listed: usize) -> Result<std::ops::Range<usize>> {
        match self.config.diff_ids.len() {
            count if count == listed => Ok(self.addition.layers().len()..count),
            count => {
                Err(Error::invalid(format!("the image's manifest has {listed} layers, and its configuration {count}")))
            }
        }
    }

    /// Asks `blob` for each missing layer in turn, when the one below it is unpacked.
    pub async fn add<F: Future<Output = Result<Blob>>>(
        self,
        name: Reference,
        mut blob: impl FnMut(usize) -> F,
        mut on_unpacked: impl FnMut(),
    ) -> Result<ImageInfo> {
        let Self { staging, mut addition, id, config } = self;
        let (count, mut allowance) = (config.diff_ids.len(), Allowance::new());
        for number in addition.layers().len()..count {
            let blob = blob(number).await?;
            let unpacked = unpack(staging, &mut addition, &mut allowance, blob, &config.diff_ids[..=number]).await;
            unpacked
                .map_err(|error| Error { message: format!("layer {} of {count}: {error}", number + 1), ..error })?;
            on_unpacked();
        }
        publish(staging, addition, NewImage { id, config, name, source: None }).await
    }
}

/// Waits until nobody else is adding the image with this id or source.
pub(super) async fn claim(staging: &Staging, id_or_source: &str) -> Result<Addition> {
    let addition = Addition::new(&staging.dir, staging.ids)?;
    // A thread that waited for the lock could not be cancelled.
    while !addition.try_claim(id_or_source)? {
        tokio::time::sleep(limits::STORE_RETRY).await;
    }
    Ok(addition)
}

/// Puts a layer on top of the addition's, and returns its diff id. `diff_ids` end with its own, or are empty for the
/// only layer of a root filesystem, which has none yet.
pub(super) async fn unpack(
    staging: &Staging,
    addition: &mut Addition,
    allowance: &mut Allowance,
    blob: Blob,
    diff_ids: &[Digest],
) -> Result<Digest> {
    let (supervisor, store) = (&staging.store().supervisor, Path::new(STATE).join(IMAGES));
    let path = staging.dir.new_layer(&staging.ids)?;
    let (below, upper) = (addition.layers(), store.join(&path).join(UPPER));
    let lowers = Vec::from_iter(below.iter().rev().map(|(_, path)| format!("{path}/{UPPER}")));
    let (position, root) = match below {
        [] => (Position::Bottom, (&*upper, Root::Directory)),
        _ => (Position::AboveOthers, (&*store, Root::Overlay { lowers, changes: path.clone() })),
    };
    let room = below.iter().fold(IMAGE_BYTES, |room, (layer, _)| room.saturating_sub(layer.bytes));
    let owners = if staging.ids.range.is_some() { Owners::Kept } else { Owners::AllRoot };
    let diff_id = diff_ids.last().copied();
    allowance.add(&blob, diff_id);
    let Blob { file, extent, digest } = blob;
    let request =
        Request::Unpack(Unpack { extent, digest, diff_id, position, owners, room, allowance: allowance.bytes });
    let unpacked = store_helper::ask(supervisor, root, request, &[file.as_fd()]).await;
    let Unpacked { diff_id, losses } = unpacked.map_err(advise_on_room)?;
    drop(file);

    remove_tree(supervisor, &store.join(&path).join("work")).await?;
    let bytes = measure_tree(supervisor, &upper).await?;
    check_room(bytes, room, allowance.bytes)?;
    allowance.bytes -= bytes;
    let key = layer_keys(if diff_ids.is_empty() { std::slice::from_ref(&diff_id) } else { diff_ids }, &staging.ids);
    addition.push(Layer { key: key.last().cloned().unwrap_or_default(), bytes, losses }, path);
    Ok(diff_id)
}

/// A call that is cancelled before the slow first step ends adds nothing.
pub(super) async fn publish(staging: &Staging, addition: Addition, image: NewImage) -> Result<ImageInfo> {
    let addition = blocking::run(|| addition.sync()).await.map_err(advise_on_room)?;
    let dir = staging.dir.clone();
    blocking::run(move || addition.publish(&dir, image)).await.map_err(advise_on_room)
}

pub fn advise_on_room(error: Error) -> Error {
    const ADVICE: &str = "make room in the state directory with `sbx prune` or `sbx image rm`";
    if sandboxd_layers::is_disk_full(&error) && !error.message.ends_with(ADVICE) {
        return error.advise(ADVICE);
    }
    error
}
