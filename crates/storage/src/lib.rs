//! What lasts from one sandbox to the next in a user's state directory: each workspace's caches, named homes, and
//! the changes to sandboxes' own systems.
//!
//! Everything here blocks, and runs with the caller's rights. Commands wrote the content, so no link in it is followed.

mod beneath;
pub mod caches;
mod copies;
pub mod homes;
mod item;
pub mod limits;
mod measure;
mod merge;
mod scan;
mod settings;
mod shadows;
mod slot;
mod stage;
pub mod systems;

use std::path::{Path, PathBuf};

pub use item::{Item, Kind};
use sandboxd_protocol::Result;

/// Everything that is stored: the caches, then the homes, then the copies.
pub fn usage(state: &Path) -> Result<Vec<Item>> {
    Ok([caches::list(state)?, homes::list(state)?, copies::list(state)?].concat())
}

/// The saved layers that each copy and each system stands on, with its sandbox's id if that is stored.
pub fn bases(state: &Path) -> Result<Vec<(Option<String>, Vec<String>)>> {
    Ok([copies::bases(state)?, systems::bases(state)?].concat())
}

/// The directory of a copy-on-write sandbox's changes.
pub fn copy_path(state: &Path, id: &str) -> PathBuf {
    state.join(copies::CHANGES).join(id)
}

/// What a directory takes on disk, without what may not be read. One that is too deep to measure exceeds any limit.
pub fn size_of(path: &Path) -> u64 {
    let parts = path.parent().and_then(|parent| std::fs::File::open(parent).ok()).zip(path.file_name());
    parts.map_or(0, |(parent, name)| measure::at_most(parent, name))
}
