//! Overlay mounts: a host tree that can be written to while the host's copy stays as it is.
//!
//! An overlay reaches its layers with the credentials that mounted it, and those must override file modes.
//! So an ordinary caller's layers come ID-mapped to that caller's own ids alone: no capability reaches a
//! file whose owner is not mapped. That is what a user namespace does for a rootless daemon.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, Mode, StatxFlags};
use rustix::thread::CapabilitySet;

use super::mount_api::{self, INERT};
use super::rootfs::Rootfs;
use crate::confine::privileges;
use crate::plan::{Identity, Privilege};
use crate::sys::fd_path;

/// What overlays are mounted with.
#[derive(Clone, Copy)]
pub struct Mounter<'a> {
    pub rootfs: &'a Rootfs,
    pub privilege: Privilege,
    pub identity: Identity,
}

impl Mounter<'_> {
    /// Covers `lower` with an overlay whose changes stay on the scratch tmpfs, or returns `None` if it cannot.
    pub fn cache(&self, lower: BorrowedFd<'_>, name: &str) -> io::Result<Option<OwnedFd>> {
        let layers = self.scratch_dir(name)?;
        for role in ["upper", "work"] {
            rustix::fs::mkdirat(&layers, role, Mode::from(0o755))?;
        }
        Ok(self.mount_over(lower, layers.as_fd())?.ok())
    }

    /// Covers `lower` with an overlay whose changes go to `layers`, a detached mount of `upper` and `work`.
    pub fn copy(&self, lower: BorrowedFd<'_>, layers: BorrowedFd<'_>, name: &str) -> io::Result<OwnedFd> {
        // Before Linux 6.15 a layer must be mounted somewhere. No path in the sandbox leads here.
        mount_api::attach(layers, self.scratch_dir(name)?.as_fd(), "")?;
        self.mount_over(lower, layers)?
    }

    fn scratch_dir(&self, name: &str) -> io::Result<OwnedFd> {
        rustix::fs::mkdirat(&self.rootfs.scratch, name, Mode::from(0o700))?;
        mount_api::open_path(self.rootfs.scratch.as_fd(), name)
    }

    /// The outer error is fatal. The inner one is the kernel's refusal of this overlay.
    fn mount_over(&self, lower: BorrowedFd<'_>, layers: BorrowedFd<'_>) -> io::Result<io::Result<OwnedFd>> {
        // An overlay ignores submounts of its lower layer, and so exposes the files that they hide. The kernel refuses
        // that by itself only in a user namespace.
        if (self.privilege, self.identity) == (Privilege::Privileged, Identity::Caller) && has_submounts(lower)? {
            return Ok(Err(rustix::io::Errno::INVAL.into()));
        }
        let (upper, work) = (mount_api::open_path(layers, "upper")?, mount_api::open_path(layers, "work")?);
        let [lower_path, upper, work] = [lower, upper.as_fd(), work.as_fd()].map(fd_path);
        let mut options = vec![("lowerdir", &*lower_path), ("upperdir", &upper), ("workdir", &work)];
        options.extend([("index", "off"), ("metacopy", "off")]);
        options.push(match self.privilege {
            Privilege::Privileged => ("redirect_dir", "on"),
            Privilege::Rootless => ("userxattr", ""),
        });
        // Without CHOWN, FSETID and SETFCAP, a copy-up can make nothing that an ordinary caller could not.
        let mut rights = CapabilitySet::SYS_ADMIN | CapabilitySet::DAC_OVERRIDE;
        rights.set(CapabilitySet::CHOWN | CapabilitySet::FOWNER, self.identity != Identity::Caller);
        privileges::raise_only(rights).map_err(io::Error::other)?;
        let overlay = mount_api::new_mount("overlay", &options, INERT);
        privileges::raise_only(CapabilitySet::SYS_ADMIN).map_err(io::Error::other)?;
        overlay.iter().try_for_each(|overlay| mount_api::attach(overlay.as_fd(), lower, ""))?;
        Ok(overlay)
    }
}

fn has_submounts(mount: BorrowedFd<'_>) -> io::Result<bool> {
    let id = rustix::fs::statx(mount, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id.to_string();
    let mounts = std::fs::read("/proc/self/mountinfo")?;
    // The second field is the parent's id.
    Ok(mounts.split(|byte| *byte == b'\n').any(|line| line.split(|byte| *byte == b' ').nth(1) == Some(id.as_bytes())))
}
