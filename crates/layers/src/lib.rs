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
mod git;
mod journal;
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

use std::os::fd::BorrowedFd;

pub use apply::Sensitive;
pub use diff::Reader;
pub use git::gitfile::parse_gitfile;
pub use journal::Recovery;
pub use overlay_xattrs::ReadXattrs;
pub use sandbox_core::overlay_xattrs::{OverlayXattrs, trusted_xattrs, user_xattrs};
pub use store::{Layer, Metadata, Store};

/// The host's side of a layer.
#[derive(Clone, Copy)]
pub struct Workspace<'a> {
    /// The workspace as the caller sees it on the host: not the overlay, and not ID-mapped. `O_PATH` will do.
    pub directory: BorrowedFd<'a>,
    /// Reads the overlay's attributes on the upper directory's content.
    pub xattrs: &'a ReadXattrs<'a>,
    /// Paths from the workspace that are sensitive, beside the built-in ones.
    pub protect: &'a [String],
}
