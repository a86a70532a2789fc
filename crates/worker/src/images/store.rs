//! The worker's handle on the store of images, and deleting that store's garbage.

use std::path::Path;
use std::sync::Arc;

use sandbox_core::system::InsideIds;
use sandboxd_images::store::{self, Garbage};
use sandboxd_policy::STATE;
use sandboxd_protocol::Result;

use super::trees::remove_tree;
use crate::blocking;
use crate::supervisor::Supervisor;

#[derive(Clone)]
pub struct ImageStore {
    pub supervisor: Arc<Supervisor>,
    /// Those of the caller's systems, or why it can have none.
    pub ids: Result<InsideIds>,
}

impl ImageStore {
    /// Deletes unused layers, and what failed pulls and imports have left. What remains, `sbx prune` reports.
    pub async fn sweep(&self) {
        let Ok(garbage) = self.garbage().await else { return };
        for path in &garbage.paths {
            let _ = remove_tree(&self.supervisor, path).await;
        }
    }

    pub async fn garbage(&self) -> Result<Garbage> {
        blocking::run(|| store::garbage(Path::new(STATE))).await
    }
}
