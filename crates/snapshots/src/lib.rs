//! A user's snapshots: their records, the layers that they share with each other and with sandboxes, and the copying of
//! those layers.
//!
//! Everything here blocks. Commands wrote what is in a layer, so no link in it is followed.

mod attributes;
pub mod copy;
pub mod limits;
pub mod measure;
mod record;
pub mod store;

pub use self::record::{Content, Copy, Directory, Private, Record, System};
