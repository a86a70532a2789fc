//! Takes a snapshot for a restricted connection, within limits that keep it from filling the disk.

use std::collections::BTreeSet;
use std::sync::Arc;

use sandboxd_protocol::values::Size;
use sandboxd_protocol::{Error, Result};
use sandboxd_snapshots::store::{self, Name};

use crate::sandbox::entry::Sandbox;
use crate::sandbox::lifecycle::Sandboxes;
use crate::sandbox::temporary::Temporary;
use crate::snapshots;

impl Sandboxes {
    /// It must not be cancelled.
    pub async fn snapshot_temporarily(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        name: Option<String>,
    ) -> Result<Temporary> {
        name.as_deref().map(store::check_name).transpose()?;
        let _taking = sandbox.temporary_snapshots.taking.lock().await;
        sandbox.temporary_snapshots.check_room(name.as_deref())?;
        let limit = self.enter(sandbox).await?.instance.profile.get(|file| file.limits.disk);
        let (sandboxes, again) = (self.clone(), sandbox.clone());
        // A sandbox that started again would stand on the layers, which `--disk` does not count, even if they are refused.
        let may_restart = async move { limit.is_none() && sandboxes.policy_to_restart(&again).await.is_ok() };
        let held = self.save(sandbox, may_restart).await?.held;
        let snapshot = Temporary { name: Name::new(name), held };
        let refusal = match self.check_size(sandbox, &snapshot, limit).await {
            Ok(()) if sandbox.temporary_snapshots.add(snapshot.clone()) => return Ok(snapshot),
            Ok(()) => sandbox.has_ended_error(),
            Err(refusal) => refusal,
        };
        self.delete_temporary(snapshot).await;
        Err(refusal)
    }

    /// Frees what only this snapshot has. What cannot be deleted now, `sbx prune` reports.
    pub async fn delete_temporary(&self, snapshot: Temporary) {
        self.forget(&snapshot.held.record.content);
        drop(snapshot);
        let _ = snapshots::sweep(&self.supervisor).await;
    }

    /// After a restore, the sandbox stands on a snapshot's layers and has all of `--disk` again. This check bounds those
    /// layers too, so its changes, what it stands on and its snapshots take at most three times the limit.
    async fn check_size(&self, sandbox: &Sandbox, new: &Temporary, limit: Option<Size>) -> Result<()> {
        let Some(Size::Bytes(limit)) = limit else { return Ok(()) };
        let (all, origin) = (sandbox.temporary_snapshots.list(), sandbox.temporary_snapshots.origin.lock().clone());
        let own = all.iter().chain([new]).flat_map(|it| it.held.record.content.layers());
        let own = BTreeSet::from_iter(own.filter(|key| !origin.contains(key)).cloned());
        // A file that is linked to one of the origin's counts for that.
        let sizes = snapshots::measure_layers(&self.supervisor, origin.iter().cloned().chain(own).collect()).await?;
        if sizes.into_iter().skip(origin.len()).fold(0, u64::saturating_add) > limit {
            return Err(Error::limit(format!(
                "this sandbox's snapshots would take more than its `--disk` of {}; remove files, or a snapshot with \
                `remove_snapshot`",
                Size::Bytes(limit)
            )));
        }
        Ok(())
    }
}
