//! Chooses the owner of a host's file that a copy comes to store itself, since the sandbox renamed its directory.
//!
//! In the layers of root's copies, what is root's belongs to the sandbox's user. So no file may be stored as root's
//! unless it was that user's.

use std::io;

use rustix::fs::{self, AtFlags, StatxFlags};

use crate::Workspace;
use crate::entry::{Entry, Trees};
use crate::tree::Node;

/// For `new`, which is what the sandbox has at `entry`. It fails if storing that would show commands more of it.
pub fn stored(trees: &mut Trees, entry: &Entry, new: &Node, workspace: Workspace<'_>) -> io::Result<(u32, u32)> {
    let Some(source) = entry.source.as_ref().filter(|_| rustix::process::geteuid().is_root()) else {
        return Ok(new.owner);
    };
    let (flags, wanted) =
        (AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH, StatxFlags::MNT_ID | StatxFlags::BASIC_STATS);
    let top = fs::statx(workspace.directory, "", flags, wanted)?;
    let has_roots_group = workspace.user.is_none() && top.stx_gid == 0;
    let opens_to_group = (new.mode >> 3) & !new.mode & 0o7 != 0;
    let cause = match new.owner {
        _ if fs::statx(trees.host.parent(source)?, source.name(), flags, wanted)?.stx_mnt_id != top.stx_mnt_id => {
            "another filesystem is mounted there"
        }
        (uid, _) if uid == workspace.user.unwrap_or(top.stx_uid) => return Ok((0, 0)),
        (0, _) => "it is root's",
        (_, 0) if opens_to_group && !has_roots_group => "it is of root's group",
        owner => return Ok(owner),
    };
    Err(io::Error::other(format!("{cause}, and the sandbox has renamed its directory; rename that back")))
}
