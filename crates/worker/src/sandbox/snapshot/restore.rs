//! Puts a snapshot's files back in a sandbox.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use sandboxd_policy::STATE;
use sandboxd_protocol::snapshots::Restored;
use sandboxd_protocol::{Error, Result, text};
use sandboxd_snapshots::Content;
use sandboxd_snapshots::store::{Held, Store};

use super::{advise_on_room, check_repeatable};
use crate::sandbox::entry::Sandbox;
use crate::sandbox::lifecycle::{Sandboxes, stop};
use crate::sandbox::lineage::Due;
use crate::sandbox::restoring;
use crate::{blocking, snapshots};

impl Sandboxes {
    /// It must not be cancelled.
    pub async fn restore(self: &Arc<Self>, sandbox: &Arc<Sandbox>, held: Arc<Held>) -> Result<Restored> {
        check_repeatable(sandbox)?;
        let _transition = sandbox.transition.lock().await;
        let outline = self.outline(sandbox).await?;
        let saved = &held.record.content;
        outline.check_same(saved).and_then(|()| check_sensitive(sandbox, saved)).map_err(|error| {
            let label = held.name.as_ref().map_or("SNAPSHOT", |name| name.label());
            held.blame(error).advise(format!("start a sandbox from it with `sbx create --from {label}`"))
        })?;
        let was_running = sandbox.running();
        if was_running.is_some() {
            // A sandbox that could not start again is left as it is.
            self.policy_to_restart(sandbox).await?;
        }
        if sandbox.overlay.is_some() || sandbox.system().is_some_and(|system| system.is_lasting()) {
            let (id, held) = (sandbox.record.id.clone(), held.clone());
            let begin = move || Store::open(Path::new(STATE))?.begin_restore(&id, &held);
            blocking::run(begin).await.map_err(advise_on_room)?;
        }
        let mut restored = Restored::default();
        if let Some(instance) = &was_running {
            restored.ended_processes = instance.init.freeze().await.unwrap_or(0) as u64;
        }
        sandbox.lineage.lock().is_as_last = false;
        restored.warnings = stop(sandbox).await;
        sandbox.is_paused.store(false, Ordering::Relaxed);
        {
            let lineage = &mut *sandbox.lineage.lock();
            (lineage.last, lineage.due) = (Some(held.clone()), Some(Due::All(held)));
        }
        let finished = restoring::finish(sandbox).await.map_err(advise_on_room);
        snapshots::sweep_soon(&self.supervisor);
        finished.map_err(|error| error.advise("the next use of the sandbox finishes the restore"))?;
        restored.warnings.extend(outline.content.left_out.iter().map(|what| format!("not restored: {what}")));
        if let Some(old) = was_running {
            drop(old);
            let started = self.restart(sandbox).await;
            restored.warnings.extend(started.err().map(|error| format!("the sandbox did not start again: {error}")));
        }
        Ok(restored)
    }
}

/// Fails if a change that needed consent in the snapshot's sandbox could be applied from this one without.
fn check_sensitive(sandbox: &Sandbox, saved: &Content) -> Result<()> {
    let Some((overlay, copy)) = sandbox.overlay.as_ref().zip(saved.copy.as_ref()) else { return Ok(()) };
    copy.sensitive.iter().find(|path| !overlay.protect.contains(path)).map_or(Ok(()), |path| {
        Err(Error::conflict(format!("its sandbox protected {}, and this one does not", text::escape(path))))
    })
}
