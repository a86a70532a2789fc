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

use std::path::Path;

pub use item::{Item, Kind};
use sandboxd_protocol::Result;

/// Everything that is stored: the caches, then the homes, then the copies.
pub fn usage(state: &Path) -> Result<Vec<Item>> {
    Ok([caches::list(state)?, homes::list(state)?, copies::list(state)?].concat())
}

/// What the changes of the copy-on-write sandbox `copy` and the named home `home` take on disk.
pub fn size_of(state: &Path, copy: Option<&str>, home: Option<&str>) -> u64 {
    let paths = copy
        .map(|id| state.join(copies::CHANGES).join(id))
        .into_iter()
        .chain(home.map(|name| homes::path(state, name)));
    let size = |path: std::path::PathBuf| {
        let parent = std::fs::File::open(path.parent()?).ok()?;
        Some(measure::tree(parent, path.file_name()?, measure::allocated))
    };
    paths.filter_map(size).sum()
}
