//! The Widening method.

use std::sync::Arc;

use sandboxd_approval::Gate;
use sandboxd_protocol::widen::{WidenSandbox, Widened};
use sandboxd_protocol::{Error, Result};

use crate::sandbox::Scope;
use crate::{blocking, limits};

pub async fn widen_sandbox(scope: &Scope, gate: &Arc<Gate>, request: WidenSandbox) -> Result<Widened> {
    let WidenSandbox { sandbox_id, read, write, allow, hosts } = &request;
    match read.len() + write.len() + allow.len() + hosts.len() {
        0 => return Err(Error::invalid("there is nothing to add; give `read`, `write`, `allow` or `hosts`")),
        1..=limits::WIDENED => {}
        _ => {
            return Err(Error::limit(format!(
                "one call adds at most {} paths and hosts; make several",
                limits::WIDENED
            )));
        }
    }
    let (sandbox, sandboxes, gate) =
        (scope.sandbox_or_stored(sandbox_id).await?, scope.sandboxes.clone(), gate.clone());
    blocking::uncancelled(async move { sandboxes.widen(&sandbox, &gate, request).await }).await
}
