//! The Storage methods.

use std::path::Path;

use sandboxd_policy::STATE;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::ErrorKind;
use sandboxd_protocol::storage::{DiskUsage, Prune, Pruned, RemoveHome, StoredItem, StoredKind, Usage};
use sandboxd_storage::{Item, Kind, caches, homes, systems};

use crate::images::{ImageStore, measure_tree, remove_tree};
use crate::sandbox::Scope;
use crate::supervisor::Supervisor;
use crate::{blocking, cache_users, clock, snapshots};

pub async fn disk_usage(scope: &Scope, image_store: &ImageStore, _: DiskUsage) -> Result<Usage> {
    let alone = cache_users::exclude_background().await;
    let mut items = blocking::run(|| sandboxd_storage::usage(Path::new(STATE))).await?;
    drop(alone);
    for (system, path) in blocking::run(|| systems::list(Path::new(STATE))).await? {
        // Only a helper can read the directories of the system's other users.
        let bytes = measure_tree(&image_store.supervisor, &path).await.unwrap_or(system.bytes);
        items.push(Item { bytes, ..system });
    }
    // This worker also holds the copies and systems of its stopped sandboxes.
    for item in items.iter_mut().filter(|item| matches!(item.kind, Kind::Copy | Kind::System)) {
        item.is_in_use = scope.sandbox(&item.name).map_or(item.is_in_use, |sandbox| sandbox.running().is_some());
    }
    let images = unless_later_format(image_store.usage().await)?;
    let snapshots = snapshots::usage(&image_store.supervisor).await?;
    Ok(Usage { items: items.into_iter().map(describe).chain(snapshots).chain(images).collect() })
}

pub async fn prune(scope: &Scope, image_store: &ImageStore, _: Prune) -> Result<Pruned> {
    let alone = cache_users::exclude_background().await;
    let caches = blocking::run(|| caches::prune(Path::new(STATE))).await?;
    drop(alone);
    // These go first, since they may be all that keeps an image.
    let snapshots =
        unless_later_format(snapshots::prune(&image_store.supervisor, |id| scope.sandbox(id).is_ok()).await)?;
    let images = unless_later_format(image_store.prune().await)?;
    let (in_use, removed) =
        caches.into_iter().map(describe).chain(snapshots).chain(images).partition(|item| item.in_use);
    Ok(Pruned { removed, in_use })
}

pub async fn remove_home(image_store: &ImageStore, RemoveHome { name }: RemoveHome) -> Result<Pruned> {
    finish_removing_homes(&image_store.supervisor).await?;
    let (items, removal) = blocking::run(move || {
        // Measuring is only for the answer, and a failure to do so must not keep the home.
        let mut items = sandboxd_storage::usage(Path::new(STATE)).unwrap_or_default();
        items.retain(|item| item.kind == Kind::Home && item.name == name);
        Ok((items, homes::remove(Path::new(STATE), &name)))
    })
    .await?;
    if let Err(error) = removal {
        let is_refused = error.is_errno("EACCES") || error.is_errno("EPERM");
        if !is_refused || finish_removing_homes(&image_store.supervisor).await? == 0 {
            return Err(error);
        }
    }
    Ok(Pruned { removed: items.into_iter().map(describe).collect(), in_use: Vec::new() })
}

/// Only a helper can delete the files of a system's other users. Returns how many homes were left.
async fn finish_removing_homes(supervisor: &Supervisor) -> Result<usize> {
    let left = blocking::run(|| homes::half_removed(Path::new(STATE))).await?;
    for path in &left {
        remove_tree(supervisor, path).await?;
    }
    Ok(left.len())
}

/// A later release's store of images or snapshots is left alone, and does not keep the rest from being listed or pruned.
fn unless_later_format(items: Result<Vec<StoredItem>>) -> Result<Vec<StoredItem>> {
    items.or_else(|error| if error.kind == ErrorKind::Unsupported { Ok(Vec::new()) } else { Err(error) })
}

fn describe(Item { kind, name, bytes, last_used, is_in_use }: Item) -> StoredItem {
    let kind = match kind {
        Kind::Cache => StoredKind::Cache,
        Kind::Home => StoredKind::Home,
        Kind::Copy => StoredKind::Copy,
        Kind::System => StoredKind::System,
    };
    StoredItem { kind, name, bytes, last_used_at: clock::rfc3339(last_used), in_use: is_in_use }
}
