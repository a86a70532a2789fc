//! Makes a sandbox with the rules and the files of another.

use std::sync::Arc;

use sandboxd_protocol::Result;
use tokio::sync::oneshot;

use super::{advise_on_room, check_repeatable};
use crate::sandbox::entry::Sandbox;
use crate::sandbox::lifecycle::{Lease, Lifetime, Sandboxes};
use crate::sandbox::prepared::Prepared;

impl Sandboxes {
    pub async fn fork(
        self: &Arc<Self>,
        parent: &Arc<Sandbox>,
        name: Option<String>,
        lifetime: Lifetime,
    ) -> Result<Lease> {
        name.iter().try_for_each(|name| self.table.check_name(name))?;
        parent.check_rules().and_then(|()| check_repeatable(parent))?;
        // The fork has its parent's rules, so they are resolved only once.
        let (resolved, is_resolved) = oneshot::channel();
        let prepare = async {
            let prepared = Prepared::like(&self.launcher, &self.context, parent, name).await;
            _ = resolved.send(prepared.is_ok());
            prepared
        };
        let (prepared, saved) = tokio::join!(prepare, self.save(parent, async { is_resolved.await == Ok(true) }));
        let (mut prepared, saved) = (prepared?, saved?);
        let left_out = saved.held.record.content.left_out.iter().map(|what| format!("the fork shares {what}"));
        prepared.start.policy.warnings.extend(left_out);
        prepared.origin = Some(saved.held.clone());
        self.create(prepared, lifetime).await.map_err(advise_on_room)
    }
}
