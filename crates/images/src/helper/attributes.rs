//! Gives a file the owner, mode, time and extended attributes of its tar entry, and counts what cannot be kept.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, AtFlags, Gid, Mode, Stat, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};
use sandbox_core::system::IDS_IN_A_RANGE;

use super::tar_reader::{Entry, Kind};
use crate::messages::{Losses, Owners};

/// The bits of a mode that a file can be created with, since a change of owner keeps them.
pub const PLAIN_BITS: u32 = 0o1777;
const NOBODY: u32 = 65534;

pub struct Attributes {
    pub owners: Owners,
    pub losses: Losses,
}

impl Attributes {
    /// For a regular file that was just made in `parent` with its [`PLAIN_BITS`], and has its content.
    pub fn set_on_file(&mut self, file: impl AsFd, entry: &Entry, parent: &Stat) -> Result<()> {
        let (uid, gid) = self.owner(entry.owner);
        // A new file can get its directory's group.
        if !uid.is_root() || !gid.is_root() || parent.st_gid != 0 {
            fs::fchown(&file, Some(uid), Some(gid))?;
        }
        if entry.mode & !PLAIN_BITS != 0 {
            fs::fchmod(&file, Mode::from(entry.mode))?;
        }
        self.set_xattrs(&file, entry)?;
        fs::futimens(file, &times(entry))
    }

    pub fn set_on_directory(&mut self, dir: &OwnedFd, entry: &Entry) -> Result<()> {
        let (uid, gid) = self.owner(entry.owner);
        fs::fchown(dir, Some(uid), Some(gid))?;
        fs::fchmod(dir, Mode::from(entry.mode))?;
        self.set_xattrs(dir, entry)?;
        fs::futimens(dir, &times(entry))
    }

    /// For a symbolic link or a FIFO, which are not opened and can have no attributes of the user's.
    pub fn set_by_name(&mut self, parent: &OwnedFd, name: &[u8], entry: &Entry) -> Result<()> {
        let (uid, gid) = self.owner(entry.owner);
        fs::chownat(parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        if matches!(entry.kind, Kind::Fifo) {
            fs::chmodat(parent, name, Mode::from(entry.mode), AtFlags::empty())?;
        }
        self.losses.attributes += u32::from(!entry.xattrs.is_empty());
        fs::utimensat(parent, name, &times(entry), AtFlags::SYMLINK_NOFOLLOW)
    }

    pub fn owner(&mut self, named: (u64, u64)) -> (Uid, Gid) {
        let fit = |id: u64| u32::try_from(id).ok().filter(|id| *id <= IDS_IN_A_RANGE);
        let (uid, gid) = (fit(named.0), fit(named.1));
        if self.owners == Owners::AllRoot {
            self.losses.owners += u32::from(named != (0, 0));
            return (Uid::ROOT, Gid::ROOT);
        }
        self.losses.high_owners += u32::from(uid.is_none() || gid.is_none());
        (Uid::from_raw(uid.unwrap_or(NOBODY)), Gid::from_raw(gid.unwrap_or(NOBODY)))
    }

    fn set_xattrs(&mut self, file: impl AsFd, entry: &Entry) -> Result<()> {
        let (mut has_capabilities, mut has_lost_any) = (false, false);
        for (name, value) in &entry.xattrs {
            if name == b"security.capability" {
                has_capabilities = true;
            } else if !is_kept(name) {
                has_lost_any = true;
            } else {
                match fs::fsetxattr(&file, &name[..], value, XattrFlags::empty()) {
                    // ext4 says `NOSPC` once a file's attributes fill one block.
                    Err(Errno::NOTSUP | Errno::TOOBIG | Errno::RANGE | Errno::INVAL | Errno::NOSPC) => {
                        has_lost_any = true
                    }
                    other => other?,
                }
            }
        }
        self.losses.capabilities += u32::from(has_capabilities);
        self.losses.attributes += u32::from(has_lost_any);
        Ok(())
    }
}

/// An entry replaces the attributes of a directory that is there already.
pub fn remove_xattrs(dir: &OwnedFd) -> Result<()> {
    let mut names = match fs::flistxattr(dir, &mut [0_u8; 0]) {
        Ok(0) | Err(Errno::NOTSUP) => return Ok(()),
        length => vec![0; length?],
    };
    let length = fs::flistxattr(dir, &mut names[..])?;
    names[..length]
        .split(|byte| *byte == 0)
        .filter(|name| is_kept(name))
        .try_for_each(|name| fs::fremovexattr(dir, name))
}

/// Adding to a directory or removing from it changes its time, which only its own entry may.
pub fn restore_time(dir: &OwnedFd, before: &Stat) -> Result<()> {
    let last_modification = Timespec { tv_sec: before.st_mtime, tv_nsec: before.st_mtime_nsec as _ };
    fs::futimens(dir, &Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT }, last_modification })
}

/// Layers are mounted with `userxattr`, so `user.overlay.*` would give orders to overlayfs.
fn is_kept(name: &[u8]) -> bool {
    name.starts_with(b"user.") && !name.starts_with(b"user.overlay.")
}

fn times(entry: &Entry) -> Timestamps {
    Timestamps { last_access: entry.modified, last_modification: entry.modified }
}
