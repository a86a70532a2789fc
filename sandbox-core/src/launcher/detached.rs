//! Copies a plan's host trees while privileged, each as a detached mount with its attributes and ID map.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::mount::MountAttrFlags;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, ErrorKind};

use super::devices;
use super::host::Host;
use super::id_map::IdMap;
use super::mount_api::{self, INERT, READ_ONLY};
use super::rootfs::Rootfs;
use crate::plan::{Access, Caller, Failure, Identity, InsidePath, Mount, MountKind, Owners, Plan, Privilege};
use crate::sys;

/// One detached mount, ready to be attached.
pub enum DetachedMount {
    Plain(OwnedFd),
    /// The lower layers of an overlay whose changes stay on the scratch tmpfs.
    Cache {
        kept: Option<OwnedFd>,
        host: Option<OwnedFd>,
    },
    /// The bottom layer of an overlay, the directory that holds its changes, and that of its saved layers.
    Copy {
        host: OwnedFd,
        changes: OwnedFd,
        saved: Option<OwnedFd>,
    },
}

pub struct MountCloner<'a> {
    pub host: &'a Host,
    pub rootfs: &'a Rootfs,
    pub identity: Identity,
    /// Whom the commands run as.
    pub user: &'a Caller,
    /// For an unprivileged caller of a privileged daemon: the ID map that holds only that caller's ids, or why it could
    /// not be made.
    pub own_map: Option<&'a io::Result<IdMap>>,
    pub made: Vec<IdMap>,
}

impl MountCloner<'_> {
    /// One detached mount for each of the plan's mounts that needs one, in the plan's order. `host_fds` are the plan's
    /// descriptors, without its system's, and with that of saved layers if a copy has any. Devices are put in place here, as that takes privilege.
    pub fn copy(mut self, plan: &Plan, host_fds: Vec<OwnedFd>) -> Result<Vec<DetachedMount>, Failure> {
        let copies: Vec<_> =
            self.rootfs.on_host(|| host_fds.iter().map(|fd| mount_api::copy_tree(fd.as_fd(), "")).collect())?;
        let mut copies = copies.into_iter();
        let mut saved = if plan.saved.copy.is_empty() { None } else { copies.next_back() };
        let mut layers = if plan.has_copy() { copies.next_back() } else { None };
        let (mut trees, mut nodes) = (Vec::new(), Vec::new());
        for (index, Mount { at, kind }) in plan.mounts.iter().enumerate() {
            let take = |copy: Option<io::Result<_>>| {
                copy.unwrap_or(Err(Errno::BADF.into())).step_with(|| format!("bind {at}"))
            };
            trees.push(match *kind {
                MountKind::Host { access: Access::CopyOnWrite, owners } => {
                    let (lower, layers) = (take(copies.next())?, take(layers.take())?);
                    self.restrict(lower.as_fd(), READ_ONLY, owners, at)?;
                    self.restrict_stored(layers.as_fd(), INERT)?;
                    let saved = saved.take().map(|saved| take(Some(saved))).transpose()?;
                    saved.iter().try_for_each(|saved| self.restrict_stored(saved.as_fd(), READ_ONLY))?;
                    let map = |layer: &OwnedFd| self.map_to_caller_only(layer.as_fd());
                    [&lower, &layers].into_iter().chain(&saved).try_for_each(map).map_err(|cause| {
                        let error = Error::io(format!("ID-map {at} and the state directory for copy-on-write"), cause);
                        Error { kind: ErrorKind::Unsupported, ..error }
                            .advise("on these filesystems, use a rootless daemon")
                    })?;
                    DetachedMount::Copy { host: lower, changes: layers, saved }
                }
                MountKind::Host { access, owners } => {
                    let tree = take(copies.next())?;
                    self.restrict(tree.as_fd(), if access == Access::Write { INERT } else { READ_ONLY }, owners, at)?;
                    DetachedMount::Plain(tree)
                }
                MountKind::Cache { has_kept, has_host } => {
                    let kept = has_kept.then(|| take(copies.next())).transpose()?;
                    let host = has_host.then(|| take(copies.next())).transpose()?;
                    host.iter().try_for_each(|host| self.restrict(host.as_fd(), READ_ONLY, Owners::Mapped, at))?;
                    // A state directory that cannot be ID-mapped costs the kept caches, and no more.
                    let kept = kept.filter(|kept| {
                        self.restrict_stored(kept.as_fd(), READ_ONLY).is_ok()
                            && self.map_to_caller_only(kept.as_fd()).is_ok()
                    });
                    match host {
                        Some(host) if self.map_to_caller_only(host.as_fd()).is_err() => DetachedMount::Plain(host),
                        host => DetachedMount::Cache { kept, host },
                    }
                }
                MountKind::NamedHome => {
                    let home = take(copies.next())?;
                    self.restrict_stored(home.as_fd(), INERT)?;
                    DetachedMount::Plain(home)
                }
                MountKind::Device => {
                    nodes.push((at.as_path(), take(copies.next())?));
                    continue;
                }
                MountKind::Redirect(ref target) => DetachedMount::Plain(
                    self.rootfs
                        .generate_link(&index.to_string(), target.as_path())
                        .step_with(|| format!("generate {at}"))?,
                ),
                MountKind::Replace(ref content) => DetachedMount::Plain(
                    self.rootfs.generate(&index.to_string(), content).step_with(|| format!("generate {at}"))?,
                ),
                _ => continue,
            });
        }
        if !nodes.is_empty() {
            let is_for_root = self.identity != Identity::Caller && self.host.privilege == Privilege::Privileged;
            devices::add(self.rootfs, &nodes, is_for_root.then_some(self.user)).step("add the devices")?;
        }
        Ok(trees)
    }

    /// For a tree in the state directory, which the caller owns and the sandbox's user is to own.
    fn restrict_stored(&mut self, tree: BorrowedFd<'_>, attributes: MountAttrFlags) -> Result<(), Failure> {
        match self.identity {
            Identity::Reserved | Identity::User { .. } => self.map_to_user(tree, attributes, &"the state directory"),
            Identity::Caller | Identity::Root => {
                Ok(sys::restrict_tree(tree, attributes, None).step("bind the state directory")?)
            }
        }
    }

    fn restrict(
        &mut self,
        tree: BorrowedFd<'_>,
        attributes: MountAttrFlags,
        owners: Owners,
        at: &InsidePath,
    ) -> Result<(), Failure> {
        if self.identity == Identity::Reserved && owners == Owners::Mapped {
            return self.map_to_user(tree, attributes, at);
        }
        Ok(sys::restrict_tree(tree, attributes, None).step_with(|| format!("bind {at}"))?)
    }

    /// Maps the owner of the tree's top directory to the sandbox's user.
    fn map_to_user(
        &mut self,
        tree: BorrowedFd<'_>,
        attributes: MountAttrFlags,
        name: &dyn std::fmt::Display,
    ) -> Result<(), Failure> {
        let mut map = || {
            let top = rustix::fs::fstat(tree)?;
            let mapping = ((top.st_uid, top.st_gid), (self.user.uid, self.user.gid));
            if !self.host.root_map.iter().chain(&self.made).any(|map| map.mapping == mapping) {
                self.made.push(IdMap::between(self.host.alone, self.rootfs.proc.as_fd(), mapping.0, mapping.1)?);
            }
            let map =
                self.host.root_map.iter().chain(&self.made).find(|map| map.mapping == mapping).ok_or(Errno::NOENT)?;
            sys::restrict_tree(tree, attributes, Some(map.as_fd()))
        };
        map().step_with(|| format!("ID-map {name}")).map_err(|error| {
            // Only a permanent error counts as unmappable. Running out of memory or processes must not make a sandbox
            // fall back to uid 0.
            let is_permanent = ["EINVAL", "EPERM", "EOPNOTSUPP", "ENOSPC"].iter().any(|name| error.is_errno(name));
            if is_permanent && self.identity == Identity::Reserved {
                Failure::Unmappable(error)
            } else {
                Failure::Other(error)
            }
        })
    }

    /// ID-maps an overlay's layer so that only the caller's ids are mapped. The capabilities that the overlay is
    /// mounted with then do not apply to other users' files.
    fn map_to_caller_only(&self, layer: BorrowedFd<'_>) -> io::Result<()> {
        match self.own_map {
            None => Ok(()),
            Some(Ok(map)) => sys::restrict_tree(layer, INERT, Some(map.as_fd())),
            Some(Err(cause)) => Err(cause.raw_os_error().map_or(Errno::INVAL, Errno::from_raw_os_error).into()),
        }
    }
}
