//! Gives a sandbox a `/dev` of its own, with the host's devices that its plan names beside the usual ones.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, Mode};
use rustix::io::Errno;
use rustix::mount::MountAttrFlags;

use super::mount_api::{self, attach, create_file, make_dirs};
use super::rootfs::{self, Rootfs};
use crate::plan::{Caller, OWN_DEVICES};
use crate::sys;

/// `devices` has each one's path and a detached mount of it.
///
/// The host's node decides who may open a device. Root may open any, so root's commands get nodes that `owner` owns.
pub fn add(rootfs: &Rootfs, devices: &[(&Path, OwnedFd)], owner: Option<&Caller>) -> io::Result<()> {
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    let dev = mount_api::new_mount("tmpfs", &[("size", "1m"), ("mode", "755")], attributes)?;
    let usual = mount_api::open_path(rootfs.root.as_fd(), "dev")?;
    attach(dev.as_fd(), usual.as_fd(), "")?;
    for name in OWN_DEVICES {
        match rustix::fs::readlinkat(&usual, name, Vec::new()) {
            Ok(target) => rustix::fs::symlinkat(target, &dev, name)?,
            Err(_) => bind(mount_api::copy_tree(usual.as_fd(), name)?.as_fd(), dev.as_fd(), name)?,
        }
    }
    for (at, node) in devices {
        let path = at.to_str().and_then(|at| at.strip_prefix("/dev/")).ok_or(Errno::INVAL)?;
        let found = rustix::fs::fstat(node)?;
        if FileType::from_raw_mode(found.st_mode) != FileType::CharacterDevice {
            return Err(Errno::NODEV.into());
        }
        path.rsplit_once('/').into_iter().try_for_each(|(parent, _)| make_dirs(dev.as_fd(), parent))?;
        if let Some(owner) = owner {
            rustix::fs::mknodat(&dev, path, FileType::CharacterDevice, Mode::from(0o600), found.st_rdev)?;
            rootfs::give(dev.as_fd(), path, owner)?;
        } else {
            // Read-only stops a change of the host node's mode or times, and does not stop writes to the device.
            sys::restrict_tree(node.as_fd(), attributes | MountAttrFlags::MOUNT_ATTR_RDONLY, None)?;
            bind(node.as_fd(), dev.as_fd(), path)?;
        }
    }
    sys::make_read_only(dev.as_fd())
}

fn bind(tree: BorrowedFd<'_>, dev: BorrowedFd<'_>, path: &str) -> io::Result<()> {
    if mount_api::is_dir(tree)? { make_dirs(dev, path) } else { create_file(dev, path, 0, b"") }?;
    attach(tree, dev, path)
}
