//! Sets a stopped sandbox's stored changes to a snapshot's. Each step can be taken again after an interruption.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use sandboxd_policy::STATE;
use sandboxd_protocol::Result;
use sandboxd_snapshots::store::{self, Held, Store};

use super::entry::Sandbox;
use super::lineage::Due;
use crate::blocking;

/// Does what is due before any use of the sandbox. The caller holds `transition`.
pub(super) async fn finish(sandbox: &Sandbox) -> Result<()> {
    let Some(Due::All(held)) = sandbox.lineage.lock().due.clone() else { return Ok(()) };
    let content = &held.record.content;
    if let Some((overlay, copy)) = sandbox.overlay.as_ref().zip(content.copy.clone()) {
        overlay
            .with(move |layer, workspace| {
                let history = store::open_layer(Path::new(STATE), &copy.history)?;
                layer.recover(workspace.directory)?;
                // A copy that is found with no changes and no layers is removed.
                layer.set_base(&copy.layers)?;
                layer.reset(workspace.directory, &copy.layers, history.as_fd())
            })
            .await?;
        overlay.presume_changes(content.copy.as_ref().is_some_and(|copy| !copy.layers.is_empty()));
    }
    if let Some((system, saved)) = sandbox.system().zip(content.system.as_ref()) {
        system.dir.reset(saved.ids.0, saved.layers.clone()).await?;
    }
    let id = sandbox.record.id.clone();
    blocking::run(move || Store::open(Path::new(STATE))?.end_restore(&id)).await?;
    sandbox.lineage.lock().due = Some(Due::AtStart(held));
    Ok(())
}

/// The snapshot that a stored sandbox was being restored to when its worker died.
pub(super) async fn interrupted(sandbox_id: &str) -> Result<Option<Arc<Held>>> {
    let id = sandbox_id.to_owned();
    let find = move || Store::if_present(Path::new(STATE))?.map_or(Ok(None), |store| store.unfinished_restore(&id));
    Ok(blocking::run(find).await?.map(Arc::new))
}
