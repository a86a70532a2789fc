//! The Storage methods.

use std::path::Path;
use std::time::{Duration, SystemTime};

use sandboxd_policy::STATE;
use sandboxd_protocol::Result;
use sandboxd_protocol::storage::{DiskUsage, Prune, Pruned, RemoveHome, StoredItem, StoredKind, Usage};
use sandboxd_storage::{Item, Kind, caches, homes};

use crate::sandbox::Scope;
use crate::{blocking, cache_users};

/// The end of the year 9999, which is the last time that RFC 3339 can write.
const LATEST: Duration = Duration::from_secs(253_402_300_799);

pub async fn disk_usage(scope: &Scope, _: DiskUsage) -> Result<Usage> {
    let _alone = cache_users::exclude_background().await;
    let mut items = blocking::run(|| sandboxd_storage::usage(Path::new(STATE))).await?;
    // This worker also holds the copies of its stopped sandboxes.
    for copy in items.iter_mut().filter(|item| item.kind == Kind::Copy) {
        copy.is_in_use = scope.sandbox(&copy.name).map_or(copy.is_in_use, |sandbox| sandbox.running().is_some());
    }
    Ok(Usage { items: items.into_iter().map(describe).collect() })
}

pub async fn prune(_: Prune) -> Result<Pruned> {
    let _alone = cache_users::exclude_background().await;
    let items = blocking::run(|| caches::prune(Path::new(STATE))).await?;
    let (in_use, removed) = items.into_iter().map(describe).partition(|item| item.in_use);
    Ok(Pruned { removed, in_use })
}

pub async fn remove_home(RemoveHome { name }: RemoveHome) -> Result<Pruned> {
    blocking::run(move || {
        // Measuring is only for the answer, and a failure to do so must not keep the home.
        let items = sandboxd_storage::usage(Path::new(STATE)).unwrap_or_default();
        homes::remove(Path::new(STATE), &name)?;
        let removed = items.into_iter().filter(|item| item.kind == Kind::Home && item.name == name);
        Ok(Pruned { removed: removed.map(describe).collect(), in_use: Vec::new() })
    })
    .await
}

fn describe(Item { kind, name, bytes, last_used, is_in_use }: Item) -> StoredItem {
    let kind = match kind {
        Kind::Cache => StoredKind::Cache,
        Kind::Home => StoredKind::Home,
        Kind::Copy => StoredKind::Copy,
        Kind::System => StoredKind::System,
    };
    // A command can give the top of its copy any time.
    let last_used = last_used.clamp(SystemTime::UNIX_EPOCH, SystemTime::UNIX_EPOCH + LATEST);
    let last_used_at = humantime::format_rfc3339_seconds(last_used).to_string();
    StoredItem { kind, name, bytes, last_used_at, in_use: is_in_use }
}
