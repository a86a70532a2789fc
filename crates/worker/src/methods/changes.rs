//! The Changes methods, for a copy-on-write sandbox.

use std::sync::Arc;

use sandboxd_approval::{Action, Call, FileChange, Gate};
use sandboxd_layers::{Layer, Reader, Workspace};
use sandboxd_protocol::changes::{
    Applied, ApplyChanges, Changes, Diff, DiffChanges, DiscardChanges, Discarded, ListChanges,
};
use sandboxd_protocol::{Error, Result};

use crate::audit::{self, AuditedCall};
use crate::blocking;
use crate::sandbox::{Overlay, Sandbox, Scope};

pub async fn list_changes(scope: &Scope, request: ListChanges) -> Result<Changes> {
    let (_, overlay) = find(scope, request.sandbox_id.as_deref()).await?;
    overlay.with(move |layer, workspace| layer.list(workspace, &request)).await
}

pub async fn diff_changes(scope: &Scope, request: DiffChanges) -> Result<Diff> {
    let (sandbox, overlay) = find(scope, request.sandbox_id.as_deref()).await?;
    // Root can read more than its commands, and a restricted connection stands for those.
    let reader = match sandbox.record.spec.user {
        _ if scope.sandboxes.context.caller.uid != 0 || scope.own_sandbox().is_none() => Reader::Caller,
        Some(uid) => Reader::User(uid),
        None => Reader::WorkspaceOwner,
    };
    overlay.with(move |layer, workspace| layer.diff(workspace, &request, reader)).await
}

pub async fn apply_changes(scope: &Scope, gate: &Arc<Gate>, mut request: ApplyChanges) -> Result<Applied> {
    let (sandbox, overlay) = find(scope, request.sandbox_id.take().as_deref()).await?;
    let approval_id = request.approval_id.take();
    let list =
        ListChanges { paths: request.paths.clone(), path_encoding: request.path_encoding, ..ListChanges::default() };
    let listed = overlay.with(move |layer, workspace| layer.list(workspace, &list)).await?;
    // A leftover process can go on writing while a person decides, until the sandbox is stopped.
    let approved = if request.force == Some(true) {
        let request = request.clone();
        Some(overlay.with(move |layer, workspace| layer.sensitive(workspace, &request)).await?)
    } else {
        None
    };
    let sensitive = approved.as_ref().map(|approved| approved.paths.clone()).unwrap_or_default();
    let others = listed.changes.iter().map(|change| &change.path).filter(|path| !sensitive.contains(path));
    let summed = listed.summaries.iter().map(|summary| &summary.path);
    let more = listed.next.as_ref().map(|_| format!("and more, {} in all", listed.total));
    let paths: Vec<String> = sensitive.iter().chain(others).chain(summed).chain(&more).cloned().collect();
    let approved = approved.filter(|_| !sandbox.record.approval.is_off());
    let digest = approved.as_ref().map(|approved| approved.digest);
    let binding = serde_json::to_vec(&(&request, &listed, digest)).unwrap_or_default();
    let rule_scope = sandbox.record.rule_scope();
    let call = Call {
        binding: &binding,
        ..Call::new(Some(&sandbox.record.id), &rule_scope, Action::Apply { paths: &paths, sensitive: &sensitive })
    };
    let call = audit::admit(gate, &sandbox.record.approval, &call, approval_id.as_deref()).await?;
    let apply = move |layer: &Layer, workspace: Workspace<'_>| {
        if approved.is_some() && approved != Some(layer.sensitive(workspace, &request)?) {
            return Err(Error::conflict(
                "a sensitive file changed after the apply was asked for; read the changes again",
            ));
        }
        layer.apply(workspace, &request)
    };
    change(scope, call, sandbox, overlay, apply).await
}

pub async fn discard_changes(scope: &Scope, gate: &Arc<Gate>, mut request: DiscardChanges) -> Result<Discarded> {
    let (sandbox, overlay) = find(scope, request.sandbox_id.as_deref()).await?;
    let (approval_id, path) =
        (request.approval_id.take(), request.paths.as_ref().map_or(".".to_owned(), |paths| paths.join(" ")));
    let (rule_scope, binding) = (sandbox.record.rule_scope(), serde_json::to_vec(&request).unwrap_or_default());
    let dropped =
        FileChange { method: "discard_changes", top: &sandbox.record.workspace, path: &path, ..FileChange::default() };
    let call = Call { binding: &binding, ..Call::new(Some(&sandbox.record.id), &rule_scope, Action::File(dropped)) };
    let call = audit::admit(gate, &sandbox.record.approval, &call, approval_id.as_deref()).await?;
    change(scope, call, sandbox, overlay, move |layer, workspace| layer.discard(workspace, &request)).await
}

async fn find(scope: &Scope, name: Option<&str>) -> Result<(Arc<Sandbox>, Arc<Overlay>)> {
    let sandbox = scope.sandbox_or_default(name).await?;
    let plain = || {
        Error::invalid(
            "this sandbox has no copy-on-write workspace; make one with `--cow` or `filesystem.copy_on_write`",
        )
    };
    let overlay = sandbox.overlay.clone().ok_or_else(plain)?;
    Ok((sandbox, overlay))
}

/// Runs `work` with the overlay unmounted. Once begun it goes on to its end, even if the request is cancelled.
async fn change<T: Send + 'static>(
    scope: &Scope,
    call: AuditedCall,
    sandbox: Arc<Sandbox>,
    overlay: Arc<Overlay>,
    work: impl FnOnce(&Layer, Workspace<'_>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let sandboxes = scope.sandboxes.clone();
    blocking::uncancelled(async move {
        let result = sandboxes.while_stopped(&sandbox, overlay.with(work)).await;
        call.end_with(result.as_ref().err());
        result
    })
    .await
}
