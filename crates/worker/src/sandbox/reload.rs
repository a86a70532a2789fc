//! Takes up the sandboxes that are stored in the state directory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sandboxd_protocol::{Error, Result};

use super::entry::Sandbox;
use super::lifecycle::Sandboxes;
use super::lineage::Due;
use super::record::Record;
use super::restoring;
use super::state::State;

impl Sandboxes {
    /// Those are the lasting ones with a system of their own, and those with changes, after any interrupted apply or restore has
    /// been finished or undone. Another worker of this user may let go of one at any time.
    pub async fn reload(self: &Arc<Self>) {
        let _reloading = self.reloading.lock().await;
        let mut overlays = self.overlays.load_all().await;
        for (system, lasting) in self.systems.load_all().await {
            let (mut record, protect) = Record::load(&lasting.sandbox);
            record.idle_timeout = lasting.idle_timeout_ms.map(Duration::from_millis);
            let found = overlays.extract_if(.., |overlay| overlay.metadata().id == record.id).next();
            let overlay = match found {
                Some(overlay) => Ok(Some(Arc::new(overlay.protecting(protect)))),
                // A copy with no changes is not stored.
                None if record.spec.filesystem.copy_on_write == Some(true) => {
                    self.overlays.create(lasting.sandbox, protect, None).await.map(Some)
                }
                None => Ok(None),
            };
            match overlay {
                Ok(overlay) => {
                    let stopped = State::Stopped { ports: record.spec.network.publish.clone() };
                    let sandbox =
                        self.take_up(record, |record| Sandbox::new(record, overlay, Some(system), stopped)).await;
                    tokio::spawn(self.clone().expire_while_stopped(sandbox));
                }
                Err(error) => self.systems.set_aside(record.id, system.dir.clone(), error),
            }
        }
        for overlay in overlays {
            let (record, protect) = Record::load_copy(overlay.metadata());
            self.take_up(record, |it| Sandbox::new(it, Some(Arc::new(overlay.protecting(protect))), None, State::Kept))
                .await;
        }
    }

    async fn take_up(&self, mut record: Record, make: impl FnOnce(Record) -> Arc<Sandbox>) -> Arc<Sandbox> {
        let interrupted = restoring::interrupted(&record.id).await.unwrap_or_else(|error| {
            record.problem = Some(format!("a restore was interrupted, and cannot be finished ({error})"));
            None
        });
        record.name.take_if(|name| self.table.check_name(name).is_err());
        let sandbox = make(record);
        sandbox.lineage.lock().due = interrupted.map(Due::All);
        let transition = sandbox.transition.lock().await;
        // Only a name that is taken makes this fail, and that was left out above.
        let _ = self.table.insert(&sandbox);
        // If this fails, the next use of the sandbox tries again and says why.
        let _ = restoring::finish(&sandbox).await;
        drop(transition);
        sandbox
    }

    /// The stored sandboxes that could not be taken up, by id, each with the reason.
    pub fn unreadable(&self) -> BTreeMap<String, Error> {
        self.overlays.unreadable().into_iter().chain(self.systems.unreadable()).collect()
    }

    /// Deletes one of [`Self::unreadable`].
    pub async fn remove_unreadable(&self, id: String) -> Result<()> {
        match self.systems.remove_unreadable(&id).await {
            Some(removed) => removed,
            None => self.overlays.remove_unreadable(id).await,
        }
    }
}
