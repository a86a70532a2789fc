//! What a copy keeps of a file beside its content: owner, mode, times and extended attributes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, Stat, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

/// A directory with this hides the ones beneath it.
pub const OPAQUE: &str = "user.overlay.opaque";

/// Overlayfs lists the whiteouts in a directory that only one layer has, unless the directory has this.
pub const ORIGIN: &str = "user.overlay.origin";

/// The most that the kernel gives for a list of names, or for one value.
const XATTR_BYTES: usize = 64 << 10;

/// Each name with its value, sorted.
pub type Xattrs = Vec<(Vec<u8>, Vec<u8>)>;

/// Those that commands have set. Overlayfs stores theirs that look like its own under `user.overlay.overlay.`.
pub fn xattrs(file: impl AsFd) -> io::Result<Xattrs> {
    let mut names = match fs::flistxattr(&file, &mut [0u8; 0]) {
        Ok(0) | Err(Errno::NOTSUP) => return Ok(Vec::new()),
        listed => listed.map(|_| vec![0; XATTR_BYTES])?,
    };
    let length = fs::flistxattr(&file, &mut names[..])?;
    let is_kept = |name: &&[u8]| match name.strip_prefix(b"user.") {
        Some(rest) => !rest.starts_with(b"overlay.") || rest.starts_with(b"overlay.overlay."),
        None => name.starts_with(b"system.posix_acl_"),
    };
    let (mut xattrs, mut value) = (Vec::new(), vec![0; XATTR_BYTES]);
    for name in names[..length].split(|byte| *byte == 0).filter(is_kept) {
        let length = fs::fgetxattr(&file, name, &mut value[..])?;
        xattrs.push((name.to_owned(), value[..length].to_owned()));
    }
    xattrs.sort();
    Ok(xattrs)
}

pub fn is_opaque(directory: impl AsFd) -> io::Result<bool> {
    let mut value = [0; 1];
    match fs::fgetxattr(directory, OPAQUE, &mut value) {
        Err(Errno::NODATA | Errno::NOTSUP | Errno::RANGE) => Ok(false),
        read => Ok(read.map(|_| value == *b"y")?),
    }
}

/// Before Linux 6.6 a tmpfs has no attributes of the user's, and so nobody misses one there.
pub fn set_xattr(file: impl AsFd, name: &[u8], value: &[u8]) -> io::Result<()> {
    match fs::fsetxattr(file, name, value, XattrFlags::empty()) {
        Err(Errno::NOTSUP) => Ok(()),
        set => Ok(set?),
    }
}

/// For a regular file that has its content, or a directory that has its entries.
pub fn set(file: BorrowedFd<'_>, stat: &Stat, xattrs: &Xattrs) -> io::Result<()> {
    let mode = stat.st_mode & 0o7777;
    xattrs.iter().try_for_each(|(name, value)| set_xattr(file, name, value))?;
    set_owner(file, stat)?;
    fs::fchmod(file, Mode::from(mode))?;
    // Without a capability, the kernel drops the set-group-id bit of another group's file and reports nothing.
    if mode & Mode::SGID.bits() != 0 && fs::fstat(file)?.st_mode & 0o7777 != mode {
        return Err(Errno::PERM.into());
    }
    Ok(fs::futimens(file, &times(stat))?)
}

pub fn set_owner(file: BorrowedFd<'_>, stat: &Stat) -> io::Result<()> {
    let made = fs::fstat(file)?;
    if (made.st_uid, made.st_gid) != (stat.st_uid, stat.st_gid) {
        fs::fchown(file, Some(Uid::from_raw(stat.st_uid)), Some(Gid::from_raw(stat.st_gid)))?;
    }
    Ok(())
}

/// For a symbolic link or a FIFO that we have just made, where nobody else can replace it.
pub fn set_by_name(parent: BorrowedFd<'_>, name: &[u8], stat: &Stat) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(stat.st_uid), Gid::from_raw(stat.st_gid));
    fs::chownat(parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    if FileType::from_raw_mode(stat.st_mode) == FileType::Fifo {
        fs::chmodat(parent, name, Mode::from(stat.st_mode & 0o777), AtFlags::empty())?;
    }
    Ok(fs::utimensat(parent, name, &times(stat), AtFlags::SYMLINK_NOFOLLOW)?)
}

fn times(stat: &Stat) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: stat.st_atime, tv_nsec: stat.st_atime_nsec as _ },
        last_modification: Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec as _ },
    }
}
