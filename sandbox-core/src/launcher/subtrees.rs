//! Adds grants to a running sandbox, for the remounter.
//!
//! The launcher's own code carries out a plan of the new mounts in a staging root, where no command can reach them.
//! Each subtree of that is then attached in the sandbox in one step, with all that it hides and protects in place.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::sched::CloneFlags;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::mount::MountPropagationFlags;
use rustix::thread::CapabilitySet;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::detached::MountCloner;
use super::host::Host;
use super::mount_points::{MountPoints, Origin};
use super::rootfs::Rootfs;
use super::{mount_api, mounts};
use crate::cgroup::Cgroup;
use crate::confine::privileges;
use crate::limits;
use crate::plan::{
    self, Access, Caller, Failure, InsidePath, MountKind, NetworkKind, Plan, Privilege, READ_DIR, WRITE_DIR,
};

/// The descriptors of `plan` come with it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Subtrees {
    /// The sandbox's plan, with only the new mounts.
    pub plan: Plan,
    /// Parents first.
    pub subtrees: Vec<Subtree>,
    /// Symbolic links to make in the sandbox, with their targets.
    pub links: Vec<(InsidePath, ByteBuf)>,
    /// Symbolic links to mount over files of the sandbox, with their targets.
    pub covering_links: Vec<(InsidePath, InsidePath)>,
    /// The sandbox's own directories, in which links and mount points may be made.
    pub own: Vec<InsidePath>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Subtree {
    /// Its path in the plan.
    pub staged: InsidePath,
    /// Where it is attached in the sandbox.
    pub at: InsidePath,
    /// The sandbox's mounts that it would cover, and that are to stay. A copy of each goes into it.
    pub kept: Vec<InsidePath>,
}

/// A remounter's one answer.
pub type Remounted = std::result::Result<(), Unfinished>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Unfinished {
    /// Nothing was mounted in the sandbox.
    Unchanged(Failure),
    /// Some of the mounts may be there, and for good.
    Partial(Error),
}

impl Unfinished {
    pub fn into_error(self) -> Error {
        let (Self::Unchanged(Failure::Other(error) | Failure::Unmappable(error)) | Self::Partial(error)) = self;
        error
    }
}

impl From<Error> for Unfinished {
    fn from(error: Error) -> Self {
        Self::Unchanged(error.into())
    }
}

/// Mounts that are built, and that no command can reach yet.
pub struct Staged {
    namespace: File,
    /// One for each of [`Subtrees::covering_links`].
    links: Vec<OwnedFd>,
}

impl Subtrees {
    fn check(&self, caller: &Caller, sources: usize) -> Result<()> {
        let Self { plan, subtrees, links, covering_links, own } = self;
        plan.check(caller, sources)?;
        if plan.system.is_some() || !plan.saved.is_empty() {
            return Err(Error::denied("only a new sandbox can get a system of its own, or saved layers"));
        }
        if let Some(mount) = plan.mounts.iter().find(|mount| !can_be_added(&mount.kind)) {
            return Err(Error::denied(format!("{} is a kind of mount that only a new sandbox can get", mount.at)));
        }
        let kept = || subtrees.iter().flat_map(|subtree| &subtree.kept);
        if subtrees.len() + kept().count() + links.len() + covering_links.len() + own.len() > limits::MOUNTS {
            return Err(plan::too_many_mounts());
        }
        let is_for_grants = |at: &&InsidePath| {
            [READ_DIR, WRITE_DIR].iter().any(|dir| at.as_path().parent().is_some_and(|it| it.starts_with(dir)))
        };
        let mut paths = (subtrees.iter().map(|it| &it.at).chain(covering_links.iter().map(|(at, _)| at)))
            .chain(links.iter().map(|(at, _)| at))
            .filter(|at| !is_for_grants(at))
            .chain(subtrees.iter().map(|it| &it.staged).chain(kept()));
        match paths.find(|at| plan::is_reserved(at.as_path())) {
            Some(at) => Err(Error::denied(format!("{at} is the sandbox's own and cannot be replaced"))),
            None => Ok(()),
        }
    }
}

/// An overlay is safe only with the caller's own ID map, which a remounter does not have. No widening needs a device
/// or a named home.
fn can_be_added(kind: &MountKind) -> bool {
    use MountKind::{Hide, Host, Link, Pin, Private, Protect, Redirect, Replace, Seed};
    matches!(
        kind,
        Host { access: Access::Read | Access::Write, .. }
            | Private
            | Link(_)
            | Replace(_)
            | Seed(_)
            | Pin
            | Protect
            | Hide
            | Redirect(_)
    )
}

/// Carries out the request's plan in a new mount namespace. This process is then `user`.
pub fn stage(
    host: &Host,
    caller: &Caller,
    user: &Caller,
    cgroup: &Cgroup,
    request: &Subtrees,
    sources: Vec<OwnedFd>,
) -> Result<Staged, Failure> {
    request.check(caller, sources.len())?;
    // A rootfs has message queues, which a rootless daemon may mount only for an IPC namespace of its own.
    nix::sched::unshare(CloneFlags::CLONE_NEWIPC).step("make an IPC namespace")?;
    let (plan, rootfs) = (&request.plan, Rootfs::build(host.template.as_ref(), cgroup, NetworkKind::Host)?);
    let namespace = rootfs.own_namespace.try_clone().step("keep the staging root")?;
    let trees = MountCloner { host, rootfs: &rootfs, identity: plan.identity, user, own_map: None, made: Vec::new() }
        .copy(plan, sources)?;
    let links = request.covering_links.iter().enumerate().map(|(index, (at, target))| {
        rootfs.generate_link(&format!("link-{index}"), target.as_path()).step_with(|| format!("generate {at}"))
    });
    let links = links.collect::<Result<_>>()?;
    rootfs.hand_to(user)?;
    // From here on every path is walked with the user's own rights.
    if host.privilege == Privilege::Privileged {
        privileges::become_user(user)?;
    }
    privileges::raise_only(CapabilitySet::SYS_ADMIN)?;
    mounts::attach(rootfs, plan, trees, host.privilege)?;
    Ok(Staged { namespace, links })
}

/// Copies the subtrees into the mount namespace of `sandbox`.
///
/// Nothing is attached until all is ready, because nothing can be taken back: a command may be inside by then, and an
/// unmount would take the covers off what it holds.
pub fn attach(request: &Subtrees, staged: &Staged, sandbox: BorrowedFd<'_>) -> Remounted {
    let mut trees = Vec::new();
    // An inner subtree is copied before a kept mount of an outer one covers it.
    for Subtree { staged: top, at, kept } in request.subtrees.iter().rev() {
        for path in kept {
            enter(sandbox)?;
            let copy = copy_as_peer(&open_kept(path)?).step_with(|| format!("keep {path}"))?;
            enter(staged.namespace.as_fd())?;
            open(path.as_path())
                .and_then(|point| mount_api::attach(copy.as_fd(), point.as_fd(), ""))
                .step_with(|| format!("keep {path}"))?;
        }
        let tree = open(top.as_path()).and_then(|top| mount_api::copy_tree(top.as_fd(), ""));
        trees.push((at, tree.step_with(|| format!("bind {top}"))?));
    }
    let subtrees = trees.iter().rev().map(|(at, tree)| (*at, tree));
    let mounts = Vec::from_iter(subtrees.chain(request.covering_links.iter().map(|(at, _)| at).zip(&staged.links)));

    enter(sandbox)?;
    let root = open(Path::new("/")).step("open the sandbox's root")?;
    let mut points = MountPoints::new(root.as_fd(), Origin::Empty).step("inspect the sandbox's root")?;
    for dir in request.own.iter().filter_map(|dir| open(dir.as_path()).ok()).filter(is_mount_point) {
        points.add_own(dir.as_fd()).step("inspect the sandbox's directories")?;
    }
    for (at, mount) in &mounts {
        points.point_for(mount.as_fd(), at.as_path()).step_with(|| format!("make a place for {at}"))?;
    }
    for (at, target) in &request.links {
        points.link(at.as_path(), target).step_with(|| format!("make the link {at}"))?;
    }
    for (index, (at, mount)) in mounts.into_iter().enumerate() {
        // Each is looked up again, since an earlier mount may be on the way to it.
        let attached = open(at.as_path()).and_then(|point| mount_api::attach(mount.as_fd(), point.as_fd(), ""));
        attached.step_with(|| format!("mount {at}")).map_err(|error| match index {
            0 => error.into(),
            _ => Unfinished::Partial(error),
        })?;
    }
    Ok(())
}

/// A mount point cannot be renamed, but in a private directory its parent can.
fn open_kept(path: &InsidePath) -> Result<OwnedFd> {
    let is_gone = |cause: &io::Error| matches!(cause.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP));
    match open(path.as_path()) {
        Ok(top) if is_mount_point(&top) => Ok(top),
        Err(cause) if !is_gone(&cause) => Err(Error::io(format!("keep {path}"), cause)),
        _ => Err(Error::conflict(format!(
            "{path} is no longer mounted at its path: a command has moved a directory above it, or the host has \
            replaced it; move it back, or create a sandbox with this grant"
        ))),
    }
}

/// A command can have put another directory at the path of one of the sandbox's own.
fn is_mount_point(dir: &OwnedFd) -> bool {
    rustix::fs::statx(dir, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// Commands that are in a directory stay in its old mounts. As peers, those get every later mount that the copy gets,
/// such as a redirect that is put back.
fn copy_as_peer(top: &OwnedFd) -> io::Result<OwnedFd> {
    if mount_api::is_dir(top.as_fd())? {
        rustix::process::fchdir(top)?;
        rustix::mount::mount_change(".", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?;
    }
    mount_api::copy_tree(top.as_fd(), "")
}

fn enter(namespace: BorrowedFd<'_>) -> Result<()> {
    privileges::raise_only(CapabilitySet::SYS_ADMIN | CapabilitySet::SYS_CHROOT | CapabilitySet::SYS_PTRACE)?;
    nix::sched::setns(namespace, CloneFlags::CLONE_NEWNS).step("enter the sandbox's mounts")?;
    privileges::raise_only(CapabilitySet::SYS_ADMIN)
}

fn open(path: &Path) -> io::Result<OwnedFd> {
    mount_api::open_without_links(CWD, path)
}

#[cfg(test)]
mod tests {
    use sandboxd_protocol::spec::{Need, NetworkMode};

    use super::*;
    use crate::plan::{Identity, Limits, Mount, Owners};

    fn check(at: &str, kind: MountKind) -> Result<()> {
        let at = InsidePath::new(Path::new(at)).unwrap();
        let plan = Plan {
            identity: Identity::Caller,
            mounts: vec![Mount { at: at.clone(), kind }],
            workspace: at,
            network: NetworkMode::None,
            holds_connections: false,
            ssh_agent: false,
            limits: Limits { memory: None, cpus: None, pids: None, tmp: None },
            landlock: Need::Required,
            umask: 0o22,
            nested: false,
            system: None,
            saved: Default::default(),
        };
        let sources = plan.descriptors();
        let request = Subtrees { plan, subtrees: vec![], links: vec![], covering_links: vec![], own: vec![] };
        request.check(&Caller { uid: 1, gid: 1, groups: vec![] }, sources)
    }

    #[test]
    fn no_device_named_home_or_overlay_can_be_added() {
        let host = |access| MountKind::Host { access, owners: Owners::Mapped };
        assert_eq!(check("/a", host(Access::Write)), Ok(()));
        for (at, kind) in [
            ("/dev/kvm", MountKind::Device),
            ("/a", MountKind::NamedHome),
            ("/a", MountKind::Cache { has_kept: false, has_host: true }),
            ("/a", host(Access::CopyOnWrite)),
        ] {
            assert!(check(at, kind).unwrap_err().message.contains("only a new sandbox"), "{at}");
        }
    }
}
