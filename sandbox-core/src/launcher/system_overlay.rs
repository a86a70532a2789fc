//! Mounts the writable overlay of a system. The process is root of a user namespace, with mounts of its own.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::MountFlags;

use super::mount_api::make_dirs;
use crate::limits;
use crate::plan::UPPER;
use crate::sys::fd_path;
use crate::system::Durability;

const WORK: &str = "work";

/// Opens a directory beneath another, through no link and no mount.
pub fn open_layer(dir: BorrowedFd<'_>, path: &str) -> io::Result<OwnedFd> {
    let how = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(dir, Path::new(path), flags, Mode::empty(), how)?)
}

/// The shortest `lowerdir` for these layers. It changes the current directory to the one in which their numbers are names.
pub fn list_by_number<'a>(layers: impl Iterator<Item = BorrowedFd<'a>>) -> io::Result<String> {
    rustix::process::chdir("/proc/self/fd")?;
    Ok(Vec::from_iter(layers.map(|layer| layer.as_raw_fd().to_string())).join(":"))
}

/// Mounts it on `changes`, in which it makes [`UPPER`] and its work directory if they are missing. The first of `lowers`
/// is on top. This changes the current directory.
pub fn mount(lowers: &[OwnedFd], changes: BorrowedFd<'_>, durability: Durability) -> io::Result<()> {
    if lowers.len() > limits::LAYERS + limits::SAVED_LAYERS + 1 {
        return Err(Errno::TOOBIG.into());
    }
    let make = |name| make_dirs(changes, name).and_then(|()| open_layer(changes, name));
    let (upper, work) = (make(UPPER)?, make(WORK)?);
    // Before Linux 6.8 only `mount` takes a long list of layers, and that takes one page.
    let lowers = list_by_number(lowers.iter().map(AsFd::as_fd))?;
    let number = |fd: &OwnedFd| fd.as_raw_fd().to_string();
    let mut options = format!(
        "userxattr,index=off,metacopy=off,xino=off,lowerdir={lowers},upperdir={},workdir={}",
        number(&upper),
        number(&work)
    );
    if durability == Durability::Volatile {
        // The kernel leaves a mark here that refuses the next mount, in case the machine has crashed between the two.
        match std::fs::remove_dir_all(Path::new(&fd_path(work.as_fd())).join(WORK)) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
            _ => options.push_str(",volatile"),
        }
    }
    Ok(rustix::mount::mount("overlay", fd_path(changes), "overlay", MountFlags::NODEV, &*CString::new(options)?)?)
}
