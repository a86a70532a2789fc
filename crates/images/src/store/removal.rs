//! Removes names and images. The layers that this frees become garbage.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use sandboxd_protocol::error::Context;
use sandboxd_protocol::images::ImageInfo;
use sandboxd_protocol::{Error, Result};

use super::index::{Entry, Found, Index};
use super::listing::FEWEST_DIGITS;
use super::locks::{Lock, Locks};
use super::record::{self, Record};
use super::{IMAGES, RECORDS, files};

const STEP: &str = "remove the image";

/// Gives the ids of the images that the stopped sandboxes in a state directory need.
pub type UsedImages = fn(&Path) -> Result<BTreeSet<String>>;

pub enum Removal {
    /// With what was removed.
    Done(Vec<ImageInfo>),
    /// Somebody has it open.
    Held,
    /// A stored sandbox stands on it.
    Needed,
}

/// Removes one of an image's several names, or else the image.
pub fn remove(state: &Path, name_or_id: &str, used: UsedImages) -> Result<Removal> {
    let store = state.join(IMAGES);
    let _store = files::if_present(Locks::of_store(&store)).step(STEP)?;
    let mut index = Index::load_existing(&store)?;
    let missing = || Error::not_found(format!("there is no image {name_or_id}; `sbx image ls` lists those there are"));
    let Found { entry, name } = index.find(name_or_id, FEWEST_DIGITS)?.ok_or_else(missing)?;
    let (entry, name) = (entry.clone(), name.map(str::to_owned));
    let record = Record::load(&store, &entry.record).step(STEP)?;
    if let Some(name) = name.filter(|_| entry.names.len() > 1) {
        index.forget_name(&name);
        index.save(&store).step(STEP)?;
        return Ok(Removal::Done(vec![record::describe(&entry, record.as_ref(), Some(&name))]));
    }
    if !delete_if_unused(state, &entry, used)? {
        return Ok(if used(state)?.contains(&entry.id.to_string()) { Removal::Needed } else { Removal::Held });
    }
    tidy_index(&store);
    Ok(Removal::Done(record::describe_all(&entry, record.as_ref())))
}

/// Removes the images that have no name and that no sandbox has. Returns their ids.
pub fn remove_nameless(state: &Path, used: UsedImages) -> Result<Vec<String>> {
    let (store, mut removed) = (state.join(IMAGES), Vec::new());
    let _store = files::if_present(Locks::of_store(&store)).step(STEP)?;
    for entry in Index::load_existing(&store)?.images {
        if entry.names.is_empty() && delete_if_unused(state, &entry, used)? {
            removed.push(entry.id.to_string());
        }
    }
    if !removed.is_empty() {
        tidy_index(&store);
    }
    Ok(removed)
}

fn delete_if_unused(state: &Path, entry: &Entry, used: UsedImages) -> Result<bool> {
    let (store, id) = (state.join(IMAGES), entry.id.to_string());
    let locks = Locks::open(&store).step(STEP)?;
    // The lock makes starts fail, so the first look spares them. Only the second sees a sandbox that has just stopped.
    if used(state)?.contains(&id)
        || !locks.try_own(Lock::Record(&entry.record)).step(STEP)?
        || used(state)?.contains(&id)
    {
        return Ok(false);
    }
    fs::remove_file(Record::path(&store, &entry.record)).step(STEP)?;
    files::sync_directory(&store.join(RECORDS)).step(STEP).map(|()| true)
}

/// This fails on a full disk, and an entry without a record does no harm.
fn tidy_index(store: &Path) {
    let _ = Index::load_existing(store).map(|index| index.save(store));
}
