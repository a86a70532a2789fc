//! Gives a sandbox more paths and hosts: checks them all, logs them, adds them, and stores them for its next start.

use std::sync::Arc;

use sandbox_core::launcher::Unfinished;
use sandbox_core::plan::Failure;
use sandboxd_approval::Gate;
use sandboxd_policy::NamedGrant;
use sandboxd_policy::widen::Widening;
use sandboxd_protocol::approval::{AuditEntry, AuditEvent};
use sandboxd_protocol::widen::{WidenSandbox, Widened};
use sandboxd_protocol::{Error, Method, Result};

use super::entry::Sandbox;
use super::lifecycle::Sandboxes;
use crate::audit;
use crate::instance::Instance;

impl Sandboxes {
    /// It must not be cancelled.
    pub async fn widen(self: &Arc<Self>, sandbox: &Arc<Sandbox>, gate: &Gate, asked: WidenSandbox) -> Result<Widened> {
        let in_use = self.enter(sandbox).await?;
        let (instance, _transition) = (&in_use.instance, sandbox.transition.lock().await);
        if has_hosts(&asked) {
            instance.check_hosts(&asked.allow, &asked.hosts)?;
        }
        let paths = instance.plan_paths(self.context.clone(), asked.read.clone(), asked.write.clone()).await?;
        let mut warnings = Vec::new();
        if paths.is_some() || has_hosts(&asked) {
            let entry = audit_entry(sandbox, paths.as_ref(), &asked);
            let (call_id, sandbox_id) = (entry.call_id.clone(), entry.sandbox_id.clone());
            gate.audit().record(entry)?;
            let added = add(sandbox, instance, paths, asked).await.map_err(|error| in_use.blame_end(error));
            // After a failure, the paths that may have been mounted stay.
            let stored = store(sandbox).await;
            warnings = added.inspect_err(|error| {
                let error = Some(error.message.clone());
                audit::log(
                    gate,
                    AuditEntry { event: AuditEvent::Exit, call_id, sandbox_id, error, ..Default::default() },
                );
            })?;
            warnings.extend(stored.err().map(|error| format!("this is lost when the daemon restarts: {error}")));
        }
        Ok(Widened { enforced: instance.enforced_now(), warnings })
    }
}

fn has_hosts(asked: &WidenSandbox) -> bool {
    !asked.allow.is_empty() || !asked.hosts.is_empty()
}

/// Paths come first, since more can go wrong with them. Returns warnings.
async fn add(
    sandbox: &Sandbox,
    instance: &Instance,
    paths: Option<Widening>,
    asked: WidenSandbox,
) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    if let Some(paths) = paths {
        let grants = paths.added.clone();
        let added = instance.add_paths(paths).await;
        if !matches!(added, Err(Unfinished::Unchanged(_))) {
            sandbox.record.added.lock().grants.extend(grants);
        }
        warnings = added.map_err(explain)?;
    }
    if has_hosts(&asked) {
        instance.network.widen(asked.allow.clone(), asked.hosts.clone()).await?;
        let mut added = sandbox.record.added.lock();
        added.uncovers_hosts |= instance.would_uncover_hosts(&asked.allow);
        added.allow.extend(asked.allow);
        added.hosts.extend(asked.hosts);
        added.proxies.clone_from(&instance.caller_env.variables);
        added.proxies.retain(|name, _| name.to_lowercase().ends_with("_proxy"));
    }
    Ok(warnings)
}

fn explain(unfinished: Unfinished) -> Error {
    match unfinished {
        Unfinished::Unchanged(Failure::Other(error)) => error,
        Unfinished::Unchanged(Failure::Unmappable(cause)) => Error::unsupported(format!(
            "root's files cannot be ID-mapped there ({cause}); create a sandbox with this path, and with `--user UID`"
        )),
        Unfinished::Partial(error) => error.advise(
            "the sandbox may have some of these paths now, and what is written to the others will not reach the host; \
            create a sandbox with them",
        ),
    }
}

async fn store(sandbox: &Sandbox) -> Result<()> {
    if let Some(system) = sandbox.system() {
        system.store_added(&sandbox.record).await?;
    }
    let Some(overlay) = &sandbox.overlay else { return Ok(()) };
    overlay.store_spec(sandbox.record.store_added(overlay.metadata())?).await
}

/// Each argument is a flag of `sbx allow` with its value.
fn audit_entry(sandbox: &Sandbox, paths: Option<&Widening>, asked: &WidenSandbox) -> AuditEntry {
    let paths = paths.iter().flat_map(|paths| &paths.added).map(|NamedGrant { path, alias, is_writable }| {
        format!("--{}={}", if *is_writable { "rw" } else { "ro" }, alias.as_ref().unwrap_or(path).display())
    });
    let allow = asked.allow.iter().map(|host| format!("--allow={host}"));
    let pins = asked.hosts.iter().map(|(name, address)| format!("--add-host={name}:{address}"));
    AuditEntry {
        event: AuditEvent::Widen,
        call_id: Some(uuid::Uuid::new_v4().simple().to_string()),
        sandbox_id: Some(sandbox.record.id.clone()),
        workspace: Some(sandbox.record.workspace.clone()),
        method: Some(WidenSandbox::NAME.to_owned()),
        args: Some(paths.chain(allow).chain(pins).collect()),
        ..AuditEntry::default()
    }
}
