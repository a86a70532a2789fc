//! The Snapshots methods. To a restricted connection there are only the temporary snapshots of its own sandbox.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandboxd_approval::{Action, Call, FileChange, Gate};
use sandboxd_policy::STATE;
use sandboxd_protocol::sandboxes::CreatedSandbox;
use sandboxd_protocol::snapshots::{
    ForkSandbox, ListSnapshots, Part, RemoveSnapshot, RestoreSandbox, Restored, SnapshotInfo, SnapshotSandbox,
    Snapshots,
};
use sandboxd_protocol::{Error, Method, Result};
use sandboxd_snapshots::Record;
use sandboxd_snapshots::store::{self, Listed, Name, Store};

use super::sandboxes::hand_over;
use crate::sandbox::{Lifetime, Sandbox, Scope, Temporary};
use crate::{audit, blocking, clock, snapshots};

pub async fn snapshot_sandbox(scope: &Scope, request: SnapshotSandbox) -> Result<SnapshotInfo> {
    let (sandbox, sandboxes) = (find(scope, &request.sandbox_id).await?, scope.sandboxes.clone());
    if scope.own_sandbox().is_some() {
        let take = async move { sandboxes.snapshot_temporarily(&sandbox, request.name).await };
        return blocking::uncancelled(take).await.map(|taken| describe_temporary(&taken));
    }
    let (name, record) = sandboxes.snapshot(&sandbox, request.name).await?;
    Ok(describe(Listed { name, record: Ok(record) }))
}

pub async fn restore_sandbox(scope: &Scope, gate: &Arc<Gate>, request: RestoreSandbox) -> Result<Restored> {
    let (sandbox, sandboxes) = (find(scope, &request.sandbox_id).await?, scope.sandboxes.clone());
    let (held, call) = if scope.own_sandbox().is_some() {
        let name = sandbox.temporary_snapshots.find(&request.snapshot_id)?.name;
        let (record, options) = (&sandbox.record, &[format!("--snapshot={}", name.label())]);
        let change =
            FileChange { method: RestoreSandbox::NAME, top: record.start_dir(), path: ".", from: None, options };
        let rule_scope = record.rule_scope();
        let call =
            Call { binding: name.id.as_bytes(), ..Call::new(Some(&record.id), &rule_scope, Action::File(change)) };
        let call = audit::admit(gate, &record.approval, &call, request.approval_id.as_deref()).await?;
        // It may have been removed while the call waited.
        (sandbox.temporary_snapshots.find(&name.id)?.held, Some(call))
    } else {
        (Arc::new(blocking::run(move || Store::find(Path::new(STATE), &request.snapshot_id)).await?), None)
    };
    blocking::uncancelled(async move {
        let restored = sandboxes.restore(&sandbox, held).await;
        call.inspect(|call| call.end_with(restored.as_ref().err()));
        restored
    })
    .await
}

pub async fn fork_sandbox(scope: &Scope, request: ForkSandbox) -> Result<CreatedSandbox> {
    let (parent, sandboxes) = (scope.sandbox_or_stored(&request.sandbox_id).await?, scope.sandboxes.clone());
    let lifetime = if request.ephemeral { Lifetime::Lease } else { Lifetime::Lasting };
    // The lease of a cancelled call is dropped, which ends the fork.
    let lease = blocking::uncancelled(async move { sandboxes.fork(&parent, request.name, lifetime).await }).await?;
    hand_over(scope, lease, lifetime).await
}

pub async fn list_snapshots(scope: &Scope, request: ListSnapshots) -> Result<Snapshots> {
    if let Some(own) = scope.own_sandbox() {
        let all = &own.temporary_snapshots;
        let listed = request.snapshot_id.map_or_else(|| Ok(all.list()), |word| all.find(&word).map(|one| vec![one]))?;
        return Ok(Snapshots { snapshots: listed.iter().map(describe_temporary).collect() });
    }
    let list =
        move || Ok(store::list(Path::new(STATE), request.snapshot_id.as_deref())?.into_iter().map(checked).collect());
    Ok(Snapshots { snapshots: blocking::open_paths(list).await? })
}

pub async fn remove_snapshot(scope: &Scope, request: RemoveSnapshot) -> Result<Snapshots> {
    if let Some(own) = scope.own_sandbox() {
        let (removed, sandboxes) = (own.temporary_snapshots.remove(&request.snapshot_id)?, scope.sandboxes.clone());
        let snapshots = vec![describe_temporary(&removed)];
        return blocking::uncancelled(async move {
            sandboxes.delete_temporary(removed).await;
            Ok(Snapshots { snapshots })
        })
        .await;
    }
    let removed = blocking::run(move || Store::remove(Path::new(STATE), &request.snapshot_id)).await?;
    removed.record.iter().for_each(|record| scope.sandboxes.forget(&record.content));
    // What cannot be deleted now, `sbx prune` reports.
    let _ = snapshots::sweep(&scope.sandboxes.supervisor).await;
    Ok(Snapshots { snapshots: vec![describe(removed)] })
}

async fn find(scope: &Scope, sandbox_id: &str) -> Result<Arc<Sandbox>> {
    match sandbox_id {
        "" => scope.own_sandbox().ok_or_else(|| Error::invalid("missing field `sandbox_id`")),
        named => scope.sandbox_or_stored(named).await,
    }
}

fn describe_temporary(Temporary { name, held }: &Temporary) -> SnapshotInfo {
    describe(Listed { name: name.clone(), record: Ok(held.record.clone()) })
}

/// As [`describe`], and looks for its workspace. This blocks.
fn checked(listed: Listed) -> SnapshotInfo {
    let missing = listed.record.as_ref().ok().and_then(|record| record.content.check_workspace().err());
    let described = describe(listed);
    SnapshotInfo { problem: described.problem.clone().or(missing.map(|error| error.message)), ..described }
}

fn describe(Listed { name: Name { id: snapshot_id, name }, record }: Listed) -> SnapshotInfo {
    let Record { sandbox_id, sandbox_name, created_us, content } = match record {
        Ok(record) => record,
        Err(error) => {
            return SnapshotInfo { snapshot_id, name, problem: Some(error.message), ..SnapshotInfo::default() };
        }
    };
    let (has_system, was_running) = (content.system.is_some(), content.private.is_some());
    let parts = [
        (Part::System, has_system),
        (Part::Workspace, content.has_workspace()),
        (Part::Home, content.has_home),
        (Part::Temporary, has_system || was_running),
    ];
    SnapshotInfo {
        snapshot_id,
        name,
        sandbox_id,
        sandbox_name,
        created_at: clock::rfc3339(SystemTime::UNIX_EPOCH + Duration::from_micros(created_us)),
        workspace: content.workspace,
        image: content.system.and_then(|system| system.image),
        covers: parts.into_iter().filter_map(|(part, is_there)| is_there.then_some(part)).collect(),
        left_out: ["processes".to_owned()].into_iter().chain(content.left_out).collect(),
        problem: None,
    }
}
