//! What lasts from one sandbox to the next in a user's state directory: each workspace's caches, and named homes.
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

use std::path::Path;

pub use item::{Item, Kind};
use sandboxd_protocol::Result;

/// Everything that is stored: the caches, then the homes, then the copies.
pub fn usage(state: &Path) -> Result<Vec<Item>> {
    Ok([caches::list(state)?, homes::list(state)?, copies::list(state)?].concat())
}
