//! What the store of images adds to `disk_usage` and `prune`.

use std::path::Path;
use std::time::{Duration, SystemTime};

use sandboxd_images::store::build_cache::{self, Usage};
use sandboxd_images::store::{self, Garbage, Stored};
use sandboxd_policy::STATE;
use sandboxd_protocol::Result;
use sandboxd_protocol::storage::{StoredItem, StoredKind};

use super::store::{ImageStore, USED_IMAGES};
use super::trees::{measure_tree, remove_tree};
use crate::blocking;

impl ImageStore {
    pub async fn usage(&self) -> Result<Vec<StoredItem>> {
        let (images, used) =
            blocking::run(|| Ok((store::list(Path::new(STATE), None)?, USED_IMAGES(Path::new(STATE))?))).await?;
        let items = images.iter().map(|image| describe(image, image.is_held || used.contains(id(image))));
        let cache = blocking::run(|| build_cache::usage(Path::new(STATE))).await?.map(describe_cache);
        Ok(items.chain(cache).chain(self.leftovers(&self.garbage().await?).await).collect())
    }

    /// Returns what it removed, and the nameless images that are in use.
    pub async fn prune(&self) -> Result<Vec<StoredItem>> {
        // This goes first, so that the layers of the nameless images do not count as leftovers too.
        let garbage = self.garbage().await?;
        let leftovers = self.leftovers(&garbage).await;
        let (cache, images, removed) = blocking::run(|| {
            let state = Path::new(STATE);
            let cache = build_cache::usage(state)?;
            build_cache::clear(state)?;
            Ok((cache, store::list(state, None)?, store::remove_nameless(state, USED_IMAGES)?))
        })
        .await?;
        let (freed, mut result) = (self.garbage().await?, Ok(()));
        for path in garbage.paths.iter().chain(&freed.paths) {
            result = result.and(remove_tree(&self.supervisor, path).await);
        }
        result.map_err(|error| error.advise("if your range of ids has changed, only root can delete the old files"))?;
        let nameless = images.iter().filter(|image| names(image).is_empty());
        let nameless = nameless.map(|image| describe(image, !removed.contains(id(image))));
        Ok(nameless.chain(cache.map(describe_cache)).chain(leftovers).collect())
    }

    async fn leftovers(&self, garbage: &Garbage) -> Option<StoredItem> {
        let mut bytes = 0_u64;
        for path in &garbage.paths {
            bytes = bytes.saturating_add(measure_tree(&self.supervisor, path).await.unwrap_or(0));
        }
        let (name, last_used_at) = ("of images".to_owned(), time(SystemTime::now()));
        let item = StoredItem { kind: StoredKind::Leftovers, name, bytes, last_used_at, in_use: false };
        (!garbage.paths.is_empty()).then_some(item)
    }
}

fn describe(image: &Stored, in_use: bool) -> StoredItem {
    let name = Some(names(image)).filter(|names| !names.is_empty()).unwrap_or_else(|| id(image).clone());
    StoredItem { kind: StoredKind::Image, name, bytes: image.added_bytes, last_used_at: time(image.last_used), in_use }
}

fn describe_cache(Usage { bytes, last_used }: Usage) -> StoredItem {
    let name = "of images".to_owned();
    StoredItem { kind: StoredKind::BuildCache, name, bytes, last_used_at: time(last_used), in_use: false }
}

fn id(image: &Stored) -> &String {
    &image.described[0].image_id
}

fn names(image: &Stored) -> String {
    Vec::from_iter(image.described.iter().map(|info| &*info.name)).join(", ")
}

fn time(time: SystemTime) -> String {
    let latest = SystemTime::UNIX_EPOCH + Duration::from_secs(u32::MAX.into());
    humantime::format_rfc3339_seconds(time.clamp(SystemTime::UNIX_EPOCH, latest)).to_string()
}
