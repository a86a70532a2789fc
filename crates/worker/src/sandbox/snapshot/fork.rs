//! Makes a sandbox with the rules and the files of another.

use std::sync::Arc;

use sandboxd_protocol::Result;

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
        let (prepared, saved) =
            tokio::join!(Prepared::like(&self.launcher, &self.context, parent, name), self.save(parent));
        let (mut prepared, saved) = (prepared?, saved?);
        let left_out = saved.held.record.content.left_out.iter().map(|what| format!("the fork shares {what}"));
        prepared.start.policy.warnings.extend(left_out);
        prepared.origin = Some(saved.held.clone());
        self.create(prepared, lifetime).await.map_err(advise_on_room)
    }
}
