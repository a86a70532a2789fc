//! What a copy-on-write sandbox changed: the difference between an overlay's upper directory, with any saved
//! layers beneath it, and the host's workspace, to list, diff, apply or discard.
//!
//! Everything here blocks, runs with the caller's rights and mounts nothing. The upper directory is hostile: no
//! link is followed in it or in the workspace, and the work that it can cause is bounded by [`limits`].

mod apply;
mod attributes;
pub mod base;
mod baseline;
mod branch;
mod check;
mod checked;
mod diff;
mod discard;
mod disk;
mod entry;
mod flatten;
mod garbage;
mod git;
mod history;
mod journal;
mod json_file;
mod layer;
pub mod limits;
mod list;
mod merge;
mod origin;
mod originals;
mod overlay_xattrs;
mod owner;
mod pages;
mod patch;
mod path;
mod plan;
mod rebuild;
mod saved;
mod scan;
mod sensitive;
mod stack;
mod store;
mod tree;
mod unlink;
mod view;
mod walk;
mod workspace;

pub use apply::Sensitive;
pub use base::SAVED_LAYERS;
pub use diff::Reader;
pub use disk::is_full as is_disk_full;
#[doc(hidden)]
pub use git::fuzzing;
pub use git::gitfile::parse_gitfile;
pub use journal::Recovery;
pub use layer::{Layer, Metadata};
pub use overlay_xattrs::ReadXattrs;
pub use sandbox_core::overlay_xattrs::{OverlayXattrs, trusted_xattrs, user_xattrs};
pub use scan::same_content;
pub use store::Store;
pub use tree::{copy as copy_file, names, remove_all};
pub use workspace::Workspace;
