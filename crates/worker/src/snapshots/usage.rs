//! What the store of snapshots adds to `disk_usage` and `prune`.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sandboxd_images::messages::Request;
use sandboxd_policy::STATE;
use sandboxd_protocol::Result;
use sandboxd_protocol::storage::{StoredItem, StoredKind};
use sandboxd_snapshots::measure;
use sandboxd_snapshots::store::{self, Listed, Store};

use super::sweep::{self, SWEEPING};
use crate::supervisor::Supervisor;
use crate::{blocking, images};

/// An item, with no size yet, and the keys of its layers.
type Unmeasured = (StoredItem, Vec<String>);

pub async fn usage(supervisor: &Supervisor) -> Result<Vec<StoredItem>> {
    let (listed, stood_on) =
        blocking::run(|| Ok((store::list(Path::new(STATE), None)?, sweep::in_use(Path::new(STATE))?.layers))).await?;
    let mut items = Vec::from_iter(listed.iter().map(snapshot));
    let of_snapshots = BTreeSet::from_iter(items.iter().flat_map(|(_, keys)| keys.clone()));
    let others = Vec::from_iter(stood_on.difference(&of_snapshots).cloned());
    let layers = StoredItem { in_use: true, ..item(StoredKind::Layers, "of sandboxes", SystemTime::now()) };
    items.extend((!others.is_empty()).then_some((layers, others)));
    // A record that cannot be read is listed above, and nothing is a leftover while it is there.
    items.extend(leftovers(&sweep::garbage().await.unwrap_or_default()));
    measured(supervisor, items).await
}

/// Removes the nameless snapshots whose sandbox is gone, and unused layers. `is_live` knows the sandboxes that are not
/// stored. Returns what it removed.
pub async fn prune(supervisor: &Supervisor, is_live: impl Fn(&str) -> bool) -> Result<Vec<StoredItem>> {
    let _alone = SWEEPING.lock().await;
    let (listed, stored) =
        blocking::run(|| Ok((store::list(Path::new(STATE), None)?, sweep::in_use(Path::new(STATE))?.sandboxes)))
            .await?;
    let mut items = Vec::new();
    for listed in listed.iter().filter(|listed| listed.name.name.is_none()) {
        if listed.record.as_ref().is_ok_and(|it| !is_live(&it.sandbox_id) && !stored.contains(&it.sandbox_id)) {
            let id = listed.name.id.clone();
            items.push(snapshot(&blocking::run(move || Store::remove(Path::new(STATE), &id)).await?));
        }
    }
    let garbage = sweep::garbage().await?;
    let (mut rest, freed) = (garbage.clone(), BTreeSet::from_iter(keys(&garbage)));
    for (_, layers) in &mut items {
        layers.retain(|key| freed.contains(key));
        rest.retain(|path| layers.iter().all(|key| !path.ends_with(key)));
    }
    items.extend(leftovers(&rest));
    let items = measured(supervisor, items).await?;
    sweep::delete(supervisor, &garbage).await.map(|()| items)
}

/// A layer or a file that several items have counts for the first.
async fn measured(supervisor: &Supervisor, mut items: Vec<Unmeasured>) -> Result<Vec<StoredItem>> {
    let mut counted = BTreeSet::new();
    items.iter_mut().for_each(|(_, keys)| keys.retain(|key| counted.insert(key.clone())));
    let keys = Vec::from_iter(items.iter().flat_map(|(_, keys)| keys.clone()));
    let mut sizes = measure_layers(supervisor, keys).await?.into_iter();
    let sized = |(item, keys): Unmeasured| StoredItem {
        bytes: sizes.by_ref().take(keys.len()).fold(0, u64::saturating_add),
        ..item
    };
    Ok(items.into_iter().map(sized).collect())
}

/// The bytes of each. A file that several have counts for the first.
pub async fn measure_layers(supervisor: &Supervisor, keys: Vec<String>) -> Result<Vec<u64>> {
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let layers = store::open_layer(Path::new(STATE), ".")?;
    if rustix::process::getuid().is_root() {
        blocking::run(move || Ok(measure::layers(layers.as_fd(), &keys))).await
    } else {
        images::ask_about_trees(supervisor, None, &[layers], Request::MeasureEach(keys)).await
    }
}

fn snapshot(Listed { name, record }: &Listed) -> Unmeasured {
    let created_us = record.as_ref().map_or(0, |record| record.created_us);
    let keys = record.iter().flat_map(|record| record.content.layers().cloned()).collect();
    (item(StoredKind::Snapshot, name.label(), SystemTime::UNIX_EPOCH + Duration::from_micros(created_us)), keys)
}

fn leftovers(garbage: &[PathBuf]) -> Option<Unmeasured> {
    (!garbage.is_empty()).then(|| (item(StoredKind::Leftovers, "of snapshots", SystemTime::now()), keys(garbage)))
}

fn keys(paths: &[PathBuf]) -> Vec<String> {
    paths.iter().filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).collect()
}

fn item(kind: StoredKind, name: &str, time: SystemTime) -> StoredItem {
    StoredItem { kind, name: name.to_owned(), bytes: 0, last_used_at: crate::clock::rfc3339(time), in_use: false }
}
