//! Overlay mounts: a host tree that can be written to while the host's copy stays as it is.
//!
//! An overlay reaches its layers with the credentials that mounted it, and those must override file modes.
//! So an ordinary caller's layers come ID-mapped to that caller's own ids alone: no capability reaches a
//! file whose owner is not mapped. That is what a user namespace does for a rootless daemon.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use super::mount_api::{self, INERT};
use super::rootfs::Rootfs;
use super::system_overlay::{list_by_number, open_layer};
use crate::confine::privileges;
use crate::mount_table;
use crate::plan::{Identity, Privilege, UPPER};
use crate::sys::fd_path;

/// The option that keeps an overlay's marks in `user.` attributes. It also turns redirects off.
const USER_XATTRS: (&str, &str) = ("userxattr", "");

/// What overlays are mounted with.
#[derive(Clone, Copy)]
pub struct Mounter<'a> {
    pub rootfs: &'a Rootfs,
    pub privilege: Privilege,
    pub identity: Identity,
    /// Whether the sandbox has a system of its own, and so other users.
    pub has_users: bool,
}

impl Mounter<'_> {
    /// Stacks an overlay of `lowers` on the last of them, with its changes in `upper` beneath `name` on the scratch
    /// tmpfs. Returns `None` if the kernel refuses it. None of them [`Self::would_uncover`] anything.
    pub fn cache(&self, lowers: &[BorrowedFd<'_>], name: &str) -> io::Result<Option<OwnedFd>> {
        let layers = mount_api::open_path(self.rootfs.scratch.as_fd(), name)?;
        // The worker copies the changes out, so each directory must hold its own content, and no redirect. It can read
        // only user attributes, which tmpfs has from Linux 6.6.
        let has_user_xattrs = || {
            rustix::fs::getxattr(fd_path(layers.as_fd()), "user.overlay.opaque", &mut [0u8; 0][..])
                != Err(Errno::OPNOTSUPP)
        };
        let xattrs = if self.privilege == Privilege::Rootless || has_user_xattrs() {
            USER_XATTRS
        } else {
            ("redirect_dir", "nofollow")
        };
        // With `xino`, which some kernels default to, each new directory is marked opaque. It would then replace the one
        // that another sandbox made meanwhile.
        Ok(self.mount_over(lowers, layers.as_fd(), &[xattrs, ("xino", "off")])?.ok())
    }

    /// Stacks an overlay on `lower` whose changes go to `layers`, a detached mount of `upper` and `work`.
    /// Between them lie the `saved` layers, by their names in another detached mount.
    pub fn copy(
        &self,
        lower: BorrowedFd<'_>,
        layers: BorrowedFd<'_>,
        saved: Option<(&[String], BorrowedFd<'_>)>,
    ) -> io::Result<OwnedFd> {
        if self.would_uncover(lower)? {
            return Err(Errno::INVAL.into());
        }
        // Before Linux 6.15 a layer must be mounted somewhere. The overlay covers it.
        mount_api::attach(layers, lower, "")?;
        let mut between = Vec::new();
        if let Some((names, dir)) = saved {
            mount_api::attach(dir, lower, "")?;
            if self.would_uncover(dir)? {
                return Err(Errno::INVAL.into());
            }
            between = names.iter().map(|name| open_layer(dir, name)).collect::<io::Result<_>>()?;
        }
        let xattrs = if self.privilege == Privilege::Privileged { ("redirect_dir", "on") } else { USER_XATTRS };
        self.mount_over(&Vec::from_iter(between.iter().map(AsFd::as_fd).chain([lower])), layers, &[xattrs])?
    }

    /// An overlay ignores submounts of a lower layer, and so exposes the files that they hide. The kernel refuses that
    /// by itself only in a user namespace.
    pub fn would_uncover(&self, lower: BorrowedFd<'_>) -> io::Result<bool> {
        Ok((self.privilege, self.identity) == (Privilege::Privileged, Identity::Caller)
            && !mount_table::submounts(lower)?.is_empty())
    }

    /// The outer error is fatal. The inner one is the kernel's refusal of this overlay.
    fn mount_over(
        &self,
        lowers: &[BorrowedFd<'_>],
        layers: BorrowedFd<'_>,
        extra: &[(&str, &str)],
    ) -> io::Result<io::Result<OwnedFd>> {
        let (upper, work) = (mount_api::open_path(layers, UPPER)?, mount_api::open_path(layers, "work")?);
        let [upper, work] = [upper.as_fd(), work.as_fd()].map(fd_path);
        // An option has at most 255 bytes.
        let lower_paths = list_by_number(lowers.iter().copied())?;
        let mut options = vec![("lowerdir", &*lower_paths), ("upperdir", &upper), ("workdir", &work)];
        options.extend(extra);
        options.extend([("index", "off"), ("metacopy", "off")]);
        // Without CHOWN, FSETID and SETFCAP, a copy-up can make nothing that an ordinary caller could not.
        let mut rights = CapabilitySet::SYS_ADMIN | CapabilitySet::DAC_OVERRIDE;
        // A rootless daemon's capabilities count only for its user's own ids.
        let owns_others =
            self.identity != Identity::Caller || (self.has_users && self.privilege == Privilege::Rootless);
        rights.set(CapabilitySet::CHOWN | CapabilitySet::FOWNER, owns_others);
        privileges::raise_only(rights).map_err(io::Error::other)?;
        let overlay = mount_api::new_mount("overlay", &options, INERT);
        privileges::raise_only(CapabilitySet::SYS_ADMIN).map_err(io::Error::other)?;
        rustix::process::chdir("/")?;
        overlay.iter().try_for_each(|overlay| mount_api::attach(overlay.as_fd(), lowers[lowers.len() - 1], ""))?;
        Ok(overlay)
    }
}
