//! Short forms of the mount and file calls that a sandbox's tree is built with.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};

use crate::sys;

pub const INERT: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
pub const READ_ONLY: MountAttrFlags = INERT.union(MountAttrFlags::MOUNT_ATTR_RDONLY);

/// A new filesystem, attached nowhere yet. An option with an empty value is a flag.
pub fn new_mount(kind: &str, options: &[(&str, &str)], attributes: MountAttrFlags) -> io::Result<OwnedFd> {
    let settings = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    if options.iter().all(|(key, _)| *key != "source") {
        rustix::mount::fsconfig_set_string(&settings, "source", kind)?;
    }
    for &(key, value) in options {
        match value {
            "" => rustix::mount::fsconfig_set_flag(&settings, key)?,
            value => rustix::mount::fsconfig_set_string(&settings, key, value)?,
        }
    }
    rustix::mount::fsconfig_create(&settings)?;
    Ok(rustix::mount::fsmount(&settings, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

/// A detached, recursive bind mount of a path. Leaving out the submounts would expose the files that they hide.
pub fn copy_tree(dir: BorrowedFd<'_>, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH;
    Ok(rustix::mount::open_tree(dir, path.as_ref(), flags)?)
}

/// As [`copy_tree`], private and with `attributes` added. It never removes one that the original has.
pub fn copy_mount(dir: BorrowedFd<'_>, path: impl AsRef<Path>, attributes: MountAttrFlags) -> io::Result<OwnedFd> {
    let tree = copy_tree(dir, path)?;
    sys::restrict_tree(tree.as_fd(), attributes, None)?;
    Ok(tree)
}

/// Makes a symbolic link in `dir`, and returns a detached, read-only mount of that link itself.
pub fn new_link_mount(dir: BorrowedFd<'_>, name: &str, target: &Path) -> io::Result<OwnedFd> {
    rustix::fs::symlinkat(target, dir, name)?;
    copy_mount(open_path(dir, name)?.as_fd(), "", READ_ONLY)
}

pub fn attach(mount: BorrowedFd<'_>, dir: BorrowedFd<'_>, path: &str) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(mount, "", dir, path, flags)?)
}

pub fn open_path(dir: BorrowedFd<'_>, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat(dir, path.as_ref(), OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
}

/// Opens a path without following any link. If it ends in one, that link is what is opened.
pub fn open_without_links(dir: BorrowedFd<'_>, path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(dir, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

pub fn create_file(dir: BorrowedFd<'_>, path: impl AsRef<Path>, mode: u32, content: &[u8]) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    File::from(rustix::fs::openat(dir, path.as_ref(), flags, Mode::from(mode))?).write_all(content)
}

pub fn is_dir(fd: BorrowedFd<'_>) -> io::Result<bool> {
    Ok(rustix::fs::fstat(fd)?.st_mode & libc::S_IFMT == libc::S_IFDIR)
}

pub fn make_dirs(dir: BorrowedFd<'_>, path: &str) -> io::Result<()> {
    for end in path.match_indices('/').map(|(index, _)| index).chain([path.len()]) {
        match rustix::fs::mkdirat(dir, &path[..end], Mode::from(0o755)) {
            Err(rustix::io::Errno::EXIST) => {}
            other => other?,
        }
    }
    Ok(())
}

/// Makes the directories of an absolute path beneath `top`, through no link, and returns the last.
pub fn make_path(top: BorrowedFd<'_>, path: &Path) -> io::Result<OwnedFd> {
    path.iter().skip(1).try_fold(top.try_clone_to_owned()?, |dir, name| {
        match rustix::fs::mkdirat(&dir, name, Mode::from(0o755)) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => open_path(dir.as_fd(), name),
            Err(cause) => Err(cause.into()),
        }
    })
}

/// As [`make_path`] for all but the last name, which it returns too.
pub fn make_parents<'p>(top: BorrowedFd<'_>, path: &'p Path) -> io::Result<(OwnedFd, &'p OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(rustix::io::Errno::INVAL)?;
    Ok((make_path(top, parent)?, name))
}

/// Attaches `mount` on a directory that is made for it.
pub fn attach_on_new_dir(mount: BorrowedFd<'_>, top: BorrowedFd<'_>, path: &str) -> io::Result<()> {
    make_dirs(top, path)?;
    attach(mount, top, path)
}

/// Pivots into `root`, a mount that is stacked on `/`, and detaches the old root.
pub fn enter(root: BorrowedFd<'_>) -> io::Result<()> {
    // This stacks the old root on the new one, from where it can be unmounted.
    rustix::process::fchdir(root)?;
    rustix::process::pivot_root(".", ".")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}

pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
