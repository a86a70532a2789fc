//! Finds the layers that no snapshot has, nobody holds and no sandbox stands on. No key is ever used again, so they
//! stay garbage, and can be deleted with no lock.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use sandboxd_layers::SAVED_LAYERS;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use super::files::{HELD, RECORDS, STORE, file_names, layer_path, lock};
use super::restoring::RESTORING;
use crate::Record;

const STEP: &str = "look for unused layers of snapshots";

/// What the stored sandboxes need.
#[derive(Default)]
pub struct InUse {
    /// Their ids.
    pub sandboxes: BTreeSet<String>,
    pub layers: BTreeSet<String>,
}

/// It fails if a record cannot be read, since that could refer to any layer.
pub fn garbage(state: &Path, in_use: fn(&Path) -> Result<InUse>) -> Result<Vec<PathBuf>> {
    if !state.join(RECORDS).exists() {
        return Ok(Vec::new());
    }
    let _store = lock(&state.join(STORE), FlockOperation::LockExclusive).step(STEP)?;
    let (mut used, mut restoring) = (BTreeSet::new(), Vec::new());
    let mut keep = |path: &Path| {
        let record = File::open(path).step(STEP).and_then(Record::read);
        let record = record.map_err(|error| error.advise("until then, no layer of a snapshot is deleted"))?;
        used.extend(record.content.layers().cloned());
        Result::Ok(())
    };
    // Records come first: a new sandbox holds one until it refers to the layers itself.
    for name in file_names(&state.join(RECORDS)).step(STEP)? {
        let path = state.join(RECORDS).join(&name);
        let is_free = || lock(&path, FlockOperation::NonBlockingLockExclusive).is_ok();
        match name.strip_prefix(RESTORING) {
            Some(sandbox_id) => restoring.push((sandbox_id.to_owned(), path)),
            None if name.starts_with(HELD) && is_free() => fs::remove_file(path).step(STEP)?,
            None => keep(&path)?,
        }
    }
    let InUse { sandboxes, layers } = in_use(state)?;
    for (sandbox_id, path) in restoring {
        if sandboxes.contains(&sandbox_id) { keep(&path) } else { fs::remove_file(path).step(STEP) }?;
    }
    let all = file_names(&state.join(SAVED_LAYERS)).step(STEP)?.into_iter();
    Ok(all.filter(|key| !used.contains(key) && !layers.contains(key)).map(|key| layer_path(state, &key)).collect())
}

/// The ids of the images that snapshots stand on.
pub fn images(state: &Path) -> Result<BTreeSet<String>> {
    let image = |listed: super::Listed| listed.record.ok()?.content.system?.image;
    Ok(super::list(state, None)?.into_iter().filter_map(image).collect())
}
