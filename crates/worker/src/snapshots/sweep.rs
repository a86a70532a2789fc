//! Deletes the layers that nothing needs any more.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use sandboxd_policy::STATE;
use sandboxd_protocol::Result;
use sandboxd_snapshots::store::{self, InUse};

use crate::images::remove_tree;
use crate::supervisor::Supervisor;
use crate::{blocking, limits};

/// Held while layers are deleted, so that whoever sweeps next finds them gone.
pub(super) static SWEEPING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

static IS_DUE: AtomicBool = AtomicBool::new(false);

pub async fn sweep(supervisor: &Supervisor) -> Result<()> {
    let _alone = SWEEPING.lock().await;
    delete(supervisor, &garbage().await?).await
}

/// Sweeps in the background, once for all who ask within a moment. What remains, `sbx prune` reports.
pub fn sweep_soon(supervisor: &Arc<Supervisor>) {
    if !IS_DUE.swap(true, Ordering::Relaxed) {
        let supervisor = supervisor.clone();
        tokio::spawn(async move {
            tokio::time::sleep(limits::SWEEP_DELAY).await;
            IS_DUE.store(false, Ordering::Relaxed);
            let _ = sweep(&supervisor).await;
        });
    }
}

pub(super) async fn garbage() -> Result<Vec<PathBuf>> {
    blocking::run(|| store::garbage(Path::new(STATE), in_use)).await
}

pub(super) async fn delete(supervisor: &Supervisor, paths: &[PathBuf]) -> Result<()> {
    let mut result = Ok(());
    for path in paths {
        result = result.and(remove_tree(supervisor, path).await);
    }
    result
}

pub(super) fn in_use(state: &Path) -> Result<InUse> {
    let mut in_use = InUse::default();
    for (id, layers) in sandboxd_storage::bases(state)? {
        in_use.sandboxes.extend(id);
        in_use.layers.extend(layers);
    }
    Ok(in_use)
}
