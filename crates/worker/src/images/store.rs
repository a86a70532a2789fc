//! The worker's handle on the store of images, removing images from it, and deleting its garbage.

use std::path::Path;
use std::sync::Arc;

use sandbox_core::system::InsideIds;
use sandboxd_images::store::{self, Garbage, Removal, UsedImages};
use sandboxd_policy::STATE;
use sandboxd_protocol::images::ImageInfo;
use sandboxd_protocol::{Error, Result};

use super::trees::remove_tree;
use crate::supervisor::Supervisor;
use crate::{blocking, limits};

pub(super) const USED_IMAGES: UsedImages = |state| {
    let mut used = sandboxd_storage::systems::images(state)?;
    used.extend(sandboxd_snapshots::store::images(state)?);
    Ok(used)
};

#[derive(Clone)]
pub struct ImageStore {
    pub supervisor: Arc<Supervisor>,
    /// Those of the caller's systems, or why it can have none.
    pub ids: Result<InsideIds>,
}

impl ImageStore {
    /// Removes a name or an image, and returns what it removed.
    pub async fn remove(&self, name_or_id: String) -> Result<Vec<ImageInfo>> {
        let mut tries = 1;
        let removed = loop {
            let word = name_or_id.clone();
            match blocking::run(move || store::remove(Path::new(STATE), &word, USED_IMAGES)).await? {
                Removal::Done(removed) => break removed,
                // A sandbox is torn down after its command's answer, and the next one is made ready after that.
                Removal::Held if tries < limits::IMAGE_REMOVAL_TRIES => tries += 1,
                Removal::Held | Removal::Needed => {
                    return Err(Error::busy(format!(
                        "a sandbox or a snapshot has image {name_or_id}; remove that first with `sbx rm` or `sbx snapshots \
                        rm`: `sbx ls` and `sbx snapshots` list them"
                    )));
                }
            }
            tokio::time::sleep(limits::STORE_RETRY).await;
        };
        self.sweep().await;
        Ok(removed)
    }

    /// Deletes unused layers, and what failed pulls and imports have left. What remains, `sbx prune` reports.
    pub async fn sweep(&self) {
        let Ok(garbage) = self.garbage().await else { return };
        for path in &garbage.paths {
            let _ = remove_tree(&self.supervisor, path).await;
        }
    }

    pub(super) async fn garbage(&self) -> Result<Garbage> {
        blocking::run(|| store::garbage(Path::new(STATE))).await
    }
}
