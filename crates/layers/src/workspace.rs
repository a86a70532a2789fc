//! What a caller hands over to reach the host's side of a layer.

use std::os::fd::BorrowedFd;

use crate::overlay_xattrs::ReadXattrs;

/// The host's side of a layer.
#[derive(Clone, Copy)]
pub struct Workspace<'a> {
    /// The workspace as the caller sees it on the host: not the overlay, and not ID-mapped. `O_PATH` will do.
    pub directory: BorrowedFd<'a>,
    /// Reads the overlay's attributes on the upper directory's content.
    pub xattrs: &'a ReadXattrs<'a>,
    /// Paths from the workspace that are sensitive, beside the built-in ones.
    pub protect: &'a [String],
    /// The uid that root's commands run as, if they do not act as the workspace's owner.
    pub user: Option<u32>,
}
