//! Finds what no image or cached step has and nobody is using: the layers of removed images, and what failed additions left.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use super::index::Index;
use super::locks::{Lock, Locks};
use super::record::Record;
use super::{IMAGES, LAYERS, RECORDS, STAGING, build_cache, files};

const STEP: &str = "look for unused layers";

/// Directories to delete. Nobody else does while this exists, and any that remain are found again.
#[derive(Debug, Default)]
pub struct Garbage {
    pub paths: Vec<PathBuf>,
    _owned: Option<Locks>,
}

pub fn garbage(state: &Path) -> Result<Garbage> {
    let store = state.join(IMAGES);
    let Some(locks) = files::if_present(Locks::of_store(&store)).step(STEP)? else { return Ok(Garbage::default()) };
    let index = Index::load(&store)?;
    let collect = || {
        let (mut used, owned) = (drop_unused_records(&store, &index, &locks)?, Locks::open(&store)?);
        build_cache::trim(&store, &mut used)?;
        for key in files::names(&store.join(LAYERS))? {
            if !used.contains(&key) && !locks.is_taken(Lock::Layer(&key))? {
                fs::rename(store.join(LAYERS).join(key), store.join(STAGING).join(files::new_name()))?;
            }
        }
        let mut paths = Vec::new();
        for name in files::names(&store.join(STAGING))? {
            if owned.try_own(Lock::Staging(&name))? {
                paths.push(store.join(STAGING).join(name));
            }
        }
        if !paths.is_empty() {
            // After a crash, no layer that is partly deleted may be back in its place.
            [RECORDS, LAYERS].iter().try_for_each(|part| files::sync_directory(&store.join(part)))?;
        }
        io::Result::Ok(Garbage { paths, _owned: Some(owned) })
    };
    collect().step(STEP)
}

/// Returns the layers of the others. A sandbox can have a record that the index no longer lists.
fn drop_unused_records(store: &Path, index: &Index, locks: &Locks) -> io::Result<HashSet<String>> {
    let mut used = HashSet::new();
    for name in files::names(&store.join(RECORDS))? {
        if index.images.iter().all(|entry| entry.record != name) && locks.try_own(Lock::Record(&name))? {
            fs::remove_file(Record::path(store, &name))?;
        } else if let Some(record) = Record::load(store, &name)? {
            used.extend(record.layers.into_iter().map(|layer| layer.key));
        }
    }
    Ok(used)
}
