//! The worker's side of the store of snapshots: copying and merging layers, measuring them, and deleting unused ones.
//!
//! Nothing here knows of sandboxes.

mod layers;
mod sweep;
mod usage;

pub use self::layers::{Copier, copy, copy_layer, merge_layers};
pub use self::sweep::{sweep, sweep_soon};
pub use self::usage::{measure_layers, prune, usage};
