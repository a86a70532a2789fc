//! Leaves the files that a large apply has replaced for [`crate::Store::delete_garbage`]. Where the filesystem discards blocks
//! as it frees them, deleting files takes several times as long as copying them did.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering;

use rustix::fs::{self, AtFlags};

use crate::layer::Layer;
use crate::limits::{DELETE_LATER_INODES, DELETE_LATER_ROOM};

/// Of the names in the store. No sandbox's id has a dot, and every release deletes what starts with `.gone-`.
pub const PREFIX: &str = ".gone-.";

/// Moves a directory into the store, unless its room is needed now or it is on another mount. The caller deletes what
/// stays.
pub fn hand_over(layer: &Layer, parent: BorrowedFd<'_>, name: &str) {
    let rename = || -> rustix::io::Result<bool> {
        let disk = fs::fstatvfs(&layer.directory)?;
        let lacks_inodes = disk.f_files > 0 && disk.f_favail < DELETE_LATER_INODES;
        if lacks_inodes || disk.f_bavail.saturating_mul(disk.f_frsize) < DELETE_LATER_ROOM {
            return Ok(false);
        }
        let inode = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?.st_ino;
        fs::renameat(parent, name, &layer.directory, format!("../{PREFIX}{inode}")).map(|()| true)
    };
    layer.has_garbage.fetch_or(rename() == Ok(true), Ordering::Relaxed);
}
