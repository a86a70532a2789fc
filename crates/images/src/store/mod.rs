//! The stored images of one user, in `images` in the state directory. All of that user's workers share it.
//!
//! | Name | Content |
//! |---|---|
//! | `index.json` | the format's version, and each image's id, names and record |
//! | `records/NAME` | what a start needs of one image. It never changes |
//! | `layers/KEY` | a layer's files in `upper`, and `layer.json`. The key follows from it, those below it and the caller's ids |
//! | `steps/KEY`, `mounts/KEY` | the [cache of builds](build_cache) |
//! | `staging/NAME` | the work of one pull, import or build, or something that is being deleted |
//! | `lock` | an empty file, for [`locks`] |
//!
//! An image exists if the index lists it and its record is there. So renaming the index adds it, and deleting its
//! record, which needs no free space, removes it. Whatever no image or cached step has and nobody has locked is [`garbage`].

mod addition;
mod build;
pub mod build_cache;
mod files;
mod garbage;
mod held;
mod index;
mod layer;
mod listing;
mod locks;
mod record;
mod removal;
mod staging;

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

pub use self::addition::{Addition, NewImage};
pub use self::build::{Base, Build};
pub use self::garbage::{Garbage, garbage};
pub use self::held::{Held, Stamp, open};
pub use self::layer::{Layer, layer_keys};
pub use self::listing::{Stored, list};
pub use self::removal::{Removal, UsedImages, remove, remove_nameless};
pub use self::staging::Staging;

/// The store's directory. The root user of a system can search it.
pub const IMAGES: &str = "images";
const RECORDS: &str = "records";
const LAYERS: &str = "layers";
const STEPS: &str = "steps";
const MOUNTS: &str = "mounts";
const STAGING: &str = "staging";

/// The directory that [`Held::layers`] are beneath.
pub fn layers_dir(state: &Path) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::open(state.join(IMAGES).join(LAYERS), flags, Mode::empty()).step("open the images' layers")
}
