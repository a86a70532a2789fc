//! What a copy-on-write sandbox changed: the difference between an overlay's upper directory and the host's
//! workspace, to list, diff, apply or discard.
//!
//! Everything here blocks, runs with the caller's rights and mounts nothing. The upper directory is hostile: no
//! link is followed in it or in the workspace, and the work that it can cause is bounded by [`limits`].

mod apply;
mod baseline;
mod diff;
mod discard;
mod disk;
mod entry;
mod git;
mod journal;
mod json_file;
mod layer;
pub mod limits;
mod list;
mod overlay_xattrs;
mod patch;
mod path;
mod plan;
mod rebuild;
mod scan;
mod sensitive;
mod store;
mod tree;
mod unlink;
mod view;
mod workspace;

pub use apply::Sensitive;
pub use diff::Reader;
pub use git::gitfile::parse_gitfile;
pub use journal::Recovery;
pub use layer::{Layer, Metadata};
pub use overlay_xattrs::ReadXattrs;
pub use sandbox_core::overlay_xattrs::{OverlayXattrs, trusted_xattrs, user_xattrs};
pub use scan::same_content;
pub use store::Store;
pub use tree::{names, remove_all};
pub use workspace::Workspace;
