//! Lists the images, with the room that each takes.

use std::collections::HashSet;
use std::path::Path;
use std::time::SystemTime;
use std::{fs, io};

use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::images::ImageInfo;

use super::index::{Entry, Index};
use super::locks::{Lock, Locks};
use super::record::{self, Record};
use super::{IMAGES, files};

/// Of an id that stands for an image in a listing or a removal.
pub const FEWEST_DIGITS: usize = 4;

#[derive(Debug, Clone)]
pub struct Stored {
    /// One for each of its names, or one with no name.
    pub described: Vec<ImageInfo>,
    /// Of the layers that no earlier image in the list has, so that a sum counts each once.
    pub added_bytes: u64,
    pub last_used: SystemTime,
    pub is_held: bool,
}

/// All images, or only the one with this name or id. The oldest is first, and those with no name are last.
pub fn list(state: &Path, name_or_id: Option<&str>) -> Result<Vec<Stored>> {
    let store = state.join(IMAGES);
    let mut index = Index::load_existing(&store)?;
    index.images.sort_by_key(|entry| entry.names.is_empty());
    let entries = match name_or_id {
        None => index.images,
        Some(word) => Vec::from_iter(index.find(word, FEWEST_DIGITS)?.map(|found| match found.name {
            Some(name) => Entry { names: vec![name.to_owned()], ..found.entry.clone() },
            None => found.entry.clone(),
        })),
    };
    let mut counted = HashSet::new();
    let mut stored = |entry: &Entry| {
        let record = Record::load(&store, &entry.record)?;
        let added = record.iter().flat_map(|record| &record.layers).filter(|layer| counted.insert(layer.key.clone()));
        io::Result::Ok(Stored {
            described: record::describe_all(entry, record.as_ref()),
            added_bytes: added.fold(0, |sum, layer| layer.bytes.saturating_add(sum)),
            last_used: fs::metadata(Record::path(&store, &entry.record))?.modified()?,
            is_held: Locks::open(&store)?.is_taken(Lock::Record(&entry.record))?,
        })
    };
    // One may be removed meanwhile.
    let found = entries.iter().filter_map(|entry| files::if_present(stored(entry)).transpose());
    found.collect::<io::Result<_>>().step("list the images")
}
