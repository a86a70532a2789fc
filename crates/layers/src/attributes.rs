//! Gives a file that we made, in a directory of our own, the attributes of the one that it stands for.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::{self, AtFlags, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use sandboxd_protocol::files::FileType;

use crate::tree::{self, Node};

/// Sets the owner, the mode and the times. An owner that is not ours to give is left out.
pub fn set(parent: BorrowedFd<'_>, name: &[u8], like: &Node) -> io::Result<()> {
    let (user, group) = (Uid::from_raw(like.owner.0), Gid::from_raw(like.owner.1));
    match fs::chownat(parent, name, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::PERM | Errno::INVAL) => tree::set_owner(parent, name, like.owner)?,
        given => given?,
    }
    if like.kind != FileType::Symlink {
        let set_gid = if like.set_gid { Mode::SGID } else { Mode::empty() };
        fs::chmodat(parent, name, Mode::from_raw_mode(like.mode) | set_gid, AtFlags::empty())?;
    }
    let time = Timespec { tv_sec: like.modified.0, tv_nsec: like.modified.1 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(fs::utimensat(parent, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// The names and values of a file's ACLs and user attributes, sorted. The overlay's own are left out.
pub fn xattrs(file: &File) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    const XATTR_SIZE_MAX: usize = 64 << 10;
    if matches!(fs::flistxattr(file, &mut [0u8; 0][..]), Ok(0) | Err(Errno::NOTSUP)) {
        return Ok(Vec::new());
    }
    let (mut names, mut value) = (vec![0; XATTR_SIZE_MAX], vec![0; XATTR_SIZE_MAX]);
    let length = fs::flistxattr(file, &mut names[..])?;
    let is_kept = |name: &&[u8]| {
        name.starts_with(b"system.posix_acl_") || name.starts_with(b"user.") && !name.starts_with(b"user.overlay.")
    };
    let mut found = Vec::new();
    for name in names[..length].split(|byte| *byte == 0).filter(is_kept) {
        let length = fs::fgetxattr(file, name, &mut value[..])?;
        found.push((name.to_vec(), value[..length].to_vec()));
    }
    found.sort();
    Ok(found)
}

/// Copies [`xattrs`], where the filesystem can hold them.
pub fn copy_xattrs(from: &File, to: &File) -> io::Result<()> {
    // An ACL can take away the right to set the others, and sorts before them.
    for (name, value) in xattrs(from)?.into_iter().rev() {
        match fs::fsetxattr(to, name, &value, XattrFlags::empty()) {
            Ok(()) | Err(Errno::NOTSUP) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}
