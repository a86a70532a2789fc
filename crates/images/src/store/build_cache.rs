//! What builds leave for later ones: in `steps` the layer that each step gave, and in `mounts` each cache mount as a tar.
//!
//! Neither is synced as it is written. So each names the boot that wrote it, and is void after another. A step outlasts
//! that once its layer has a description, which is written when the layer is on disk.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;
use serde::{Deserialize, Serialize};

use super::index::Index;
use super::layer::{DESCRIPTION, Layer};
use super::locks::Locks;
use super::record::Record;
use super::{IMAGES, MOUNTS, STEPS, files};
use crate::limits;

#[derive(Serialize, Deserialize)]
pub(super) struct Step {
    pub layer: Layer,
    pub boot: String,
}

#[derive(Debug, Clone, Copy)]
pub struct Usage {
    /// Without the layers that an image has.
    pub bytes: u64,
    pub last_used: SystemTime,
}

/// `None` if it is empty.
pub fn usage(state: &Path) -> Result<Option<Usage>> {
    let store = state.join(IMAGES);
    let index = Index::load(&store)?;
    let measure = || {
        let records = index.images.iter().filter_map(|entry| Record::load(&store, &entry.record).ok()?);
        let mut counted: HashSet<_> = records.flat_map(|record| record.layers).map(|layer| layer.key).collect();
        let (steps, mounts, boot) = (list(&store, STEPS)?, list(&store, MOUNTS)?, boot()?);
        let layers = steps.iter().filter_map(|(_, path)| load(&store, path, &boot));
        let layers = layers.filter(|layer| counted.insert(layer.key.clone())).map(|layer| layer.bytes);
        let tars = mounts.iter().filter_map(|(_, path)| Some(fs::metadata(path).ok()?.len()));
        let bytes = layers.chain(tars).fold(0, u64::saturating_add);
        io::Result::Ok(
            steps.iter().chain(&mounts).map(|(time, _)| *time).max().map(|last_used| Usage { bytes, last_used }),
        )
    };
    measure().step("measure the cache of builds")
}

/// Its layers become garbage, unless an image or a running build has them.
pub fn clear(state: &Path) -> Result<()> {
    let store = state.join(IMAGES);
    let clear = || {
        let _store = files::if_present(Locks::of_store(&store))?;
        [list(&store, STEPS)?, list(&store, MOUNTS)?].concat().iter().try_for_each(|(_, path)| fs::remove_file(path))
    };
    Index::load(&store)?;
    clear().step("remove the cache of builds")
}

/// Removes what is void or past the limits, and adds the layers that remain to `used`, which has those of the images. The
/// caller has the store's lock.
pub(super) fn trim(store: &Path, used: &mut HashSet<String>) -> io::Result<()> {
    let (boot, mut room) = (boot()?, Room { entries: limits::CACHED_STEPS, bytes: limits::CACHE_BYTES });
    for (_, path) in list(store, STEPS)? {
        match load(store, &path, &boot).filter(|it| room.take(if used.contains(&it.key) { 0 } else { it.bytes })) {
            Some(layer) => _ = used.insert(layer.key),
            None => fs::remove_file(path)?,
        }
    }
    let mut room = Room { entries: limits::CACHE_MOUNTS, bytes: limits::CACHE_BYTES };
    for (_, path) in list(store, MOUNTS)? {
        if !path.to_string_lossy().ends_with(&boot) || !room.take(fs::metadata(&path)?.len()) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// What is left of the limits.
struct Room {
    entries: usize,
    bytes: u64,
}

impl Room {
    /// False if an entry of this size does not fit.
    fn take(&mut self, bytes: u64) -> bool {
        let left = self.entries.checked_sub(1).zip(self.bytes.checked_sub(bytes));
        left.inspect(|&(entries, bytes)| *self = Self { entries, bytes }).is_some()
    }
}

/// The layer of the step at `path`, unless that is missing, damaged or void.
pub(super) fn load(store: &Path, path: &Path, this_boot: &str) -> Option<Layer> {
    let Step { layer, boot } = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    let dir = store.join(layer.path());
    if boot == this_boot { dir } else { dir.join(DESCRIPTION) }.exists().then_some(layer)
}

pub(super) fn boot() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// Each with the time of its last use, the latest first.
fn list(store: &Path, part: &str) -> io::Result<Vec<(SystemTime, PathBuf)>> {
    let paths = files::names(&store.join(part))?.into_iter().map(|name| store.join(part).join(name));
    let mut found = Vec::from_iter(paths.filter_map(|path| Some((fs::metadata(&path).ok()?.modified().ok()?, path))));
    found.sort_by(|one, other| other.cmp(one));
    Ok(found)
}
