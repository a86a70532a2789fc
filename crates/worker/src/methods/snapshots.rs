//! The Snapshots methods.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandboxd_policy::STATE;
use sandboxd_protocol::Result;
use sandboxd_protocol::sandboxes::CreatedSandbox;
use sandboxd_protocol::snapshots::{
    ForkSandbox, ListSnapshots, Part, RemoveSnapshot, RestoreSandbox, Restored, SnapshotInfo, SnapshotSandbox,
    Snapshots,
};
use sandboxd_snapshots::Record;
use sandboxd_snapshots::store::{self, Listed, Name, Store};

use super::sandboxes::hand_over;
use crate::sandbox::{Lifetime, Scope};
use crate::{blocking, clock, snapshots};

pub async fn snapshot_sandbox(scope: &Scope, request: SnapshotSandbox) -> Result<SnapshotInfo> {
    let sandbox = scope.sandbox_or_stored(&request.sandbox_id).await?;
    let (name, record) = scope.sandboxes.snapshot(&sandbox, request.name).await?;
    Ok(describe(Listed { name, record: Ok(record) }))
}

pub async fn restore_sandbox(scope: &Scope, request: RestoreSandbox) -> Result<Restored> {
    let (sandbox, sandboxes) = (scope.sandbox_or_stored(&request.sandbox_id).await?, scope.sandboxes.clone());
    let held = blocking::run(move || Store::find(Path::new(STATE), &request.snapshot_id)).await?;
    blocking::uncancelled(async move { sandboxes.restore(&sandbox, Arc::new(held)).await }).await
}

pub async fn fork_sandbox(scope: &Scope, request: ForkSandbox) -> Result<CreatedSandbox> {
    let (parent, sandboxes) = (scope.sandbox_or_stored(&request.sandbox_id).await?, scope.sandboxes.clone());
    let lifetime = if request.ephemeral { Lifetime::Lease } else { Lifetime::Lasting };
    // The lease of a cancelled call is dropped, which ends the fork.
    let lease = blocking::uncancelled(async move { sandboxes.fork(&parent, request.name, lifetime).await }).await?;
    hand_over(scope, lease, lifetime).await
}

pub async fn list_snapshots(request: ListSnapshots) -> Result<Snapshots> {
    let list =
        move || Ok(store::list(Path::new(STATE), request.snapshot_id.as_deref())?.into_iter().map(checked).collect());
    Ok(Snapshots { snapshots: blocking::open_paths(list).await? })
}

pub async fn remove_snapshot(scope: &Scope, request: RemoveSnapshot) -> Result<Snapshots> {
    let removed = blocking::run(move || Store::remove(Path::new(STATE), &request.snapshot_id)).await?;
    removed.record.iter().for_each(|record| scope.sandboxes.forget(&record.content));
    // What cannot be deleted now, `sbx prune` reports.
    let _ = snapshots::sweep(&scope.sandboxes.supervisor).await;
    Ok(Snapshots { snapshots: vec![describe(removed)] })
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
