//! Attaches a plan's mounts, as the sandbox's user.
//!
//! It follows no symbolic link, and creates nothing except in the sandbox's own directories.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::Mode;
use rustix::io::Errno;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use super::detached::DetachedMount;
use super::mount_api::{self, INERT, READ_ONLY};
use super::mount_points::MountPoints;
use super::overlay::Mounter;
use super::rootfs::Rootfs;
use crate::confine::landlock::Rights;
use crate::plan::{
    Access, Mount, MountKind, Plan, Privilege, READ_DIR, RUN_SOURCE, SHARED_DIR, UPPER, WRITE_DIR, is_within,
};

const OVERLAY_ADVICE: &str = "copy-on-write needs overlayfs, and a state directory on a local filesystem such as ext4, \
    XFS or tmpfs that is not inside the workspace; for any user but root, the workspace must have no mounts in it";

/// Attaches the mounts in the plan's order, makes the rootfs read-only, and returns Landlock rules that grant the same
/// access as the mounts.
pub fn attach(
    rootfs: Rootfs,
    plan: &Plan,
    trees: Vec<DetachedMount>,
    privilege: Privilege,
) -> Result<Vec<(OwnedFd, Rights)>> {
    let points = MountPoints::new(rootfs.root.as_fd(), rootfs.origin).step("inspect the sandbox's root")?;
    let overlays =
        Mounter { rootfs: &rootfs, privilege, identity: plan.identity, has_users: rootfs.origin.is_system() };
    let (trees, saved) = (trees.into_iter(), &plan.saved.copy);
    let mut builder = Builder { rootfs: &rootfs, points, overlays, trees, saved, rules: Vec::new() };
    builder.mount_run_dir().step("make /run")?;
    for (path, rights) in
        [(READ_DIR, Rights::Read), (WRITE_DIR, Rights::Write)].into_iter().filter(|_| !rootfs.origin.is_system())
    {
        let dir = builder.points.dir(Path::new(path)).step_with(|| format!("make {path}"))?;
        builder.allow(Path::new(path), dir, rights);
    }
    for (index, Mount { at, kind }) in plan.mounts.iter().enumerate() {
        builder.place(at.as_path(), kind, &index.to_string()).step_with(|| format!("mount {at}")).map_err(|error| {
            match kind {
                MountKind::Host { access: Access::CopyOnWrite, .. } => error.advise(OVERLAY_ADVICE),
                MountKind::Host { .. } if error.is_errno("ENOENT") => {
                    error.advise("in a directory of the host's, the mount point must exist")
                }
                _ => error,
            }
        })?;
    }
    let mut rules: Vec<_> = builder.rules.into_iter().map(|(_, top, rights)| (top, rights)).collect();
    rules.extend(rootfs.seal().step("make the root read-only")?);
    Ok(rules)
}

/// What Landlock allows beneath one of the sandbox's own directories.
pub fn private_rights(at: &Path) -> Rights {
    if ["/run", "/dev/shm"].iter().any(|path| at == Path::new(path)) { Rights::Data } else { Rights::Private }
}

struct Builder<'a> {
    rootfs: &'a Rootfs,
    points: MountPoints<'a>,
    overlays: Mounter<'a>,
    trees: std::vec::IntoIter<DetachedMount>,
    /// The names of the copy's saved layers.
    saved: &'a [String],
    rules: Vec<(&'a Path, OwnedFd, Rights)>,
}

impl<'a> Builder<'a> {
    /// Mounts a private `/run`, whatever the plan says. It hides the rootfs's staging directory, which is at that path.
    fn mount_run_dir(&mut self) -> io::Result<()> {
        self.place(Path::new("/run"), &MountKind::Private, RUN_SOURCE)?;
        self.mount(self.rootfs.staged("shared", READ_ONLY)?.as_fd(), Path::new(SHARED_DIR))
    }

    /// Makes one mount of the plan. `name` is unique to it, and names its directory on the scratch tmpfs.
    fn place(&mut self, at: &'a Path, kind: &MountKind, name: &str) -> io::Result<()> {
        match kind {
            MountKind::Host { .. } | MountKind::Cache { .. } | MountKind::NamedHome | MountKind::Replace(_) => {
                match self.trees.next().ok_or(Errno::BADF)? {
                    DetachedMount::Plain(tree) => {
                        self.mount(tree.as_fd(), at)?;
                        match kind {
                            MountKind::NamedHome => {
                                self.points.set_named_home(at, tree.as_fd())?;
                                self.own(at, tree, Rights::Private)?;
                            }
                            MountKind::Host { access: Access::Write, .. } => self.allow(at, tree, Rights::Write),
                            _ => self.allow(at, tree, Rights::Read),
                        }
                    }
                    DetachedMount::Cache { kept, host } => self.place_cache(at, kept, host, name)?,
                    DetachedMount::Copy { host, changes, saved } => {
                        self.mount(host.as_fd(), at)?;
                        let saved = saved.as_ref().map(|dir| (self.saved, dir.as_fd()));
                        let overlay = self.overlays.copy(host.as_fd(), changes.as_fd(), saved)?;
                        self.points.attached(at, overlay.as_fd())?;
                        self.allow(at, overlay, Rights::Write);
                    }
                }
            }
            MountKind::Device => {}
            MountKind::Private => {
                let shared = ["/tmp", "/var/tmp", "/dev/shm"].iter().any(|path| at == Path::new(path));
                rustix::fs::mkdirat(&self.rootfs.scratch, name, Mode::from(if shared { 0o1777 } else { 0o755 }))?;
                self.place_scratch(at, name, private_rights(at))?;
            }
            MountKind::Link(target) => self.points.link(at, target)?,
            MountKind::Seed(content) => self.points.seed(at, content)?,
            MountKind::Redirect(_) => {
                let Some(DetachedMount::Plain(link)) = self.trees.next() else { return Err(Errno::BADF.into()) };
                mount_api::attach(link.as_fd(), self.points.open(at)?.as_fd(), "")?;
            }
            MountKind::Pin | MountKind::Protect => {
                let target = self.points.open(at)?;
                let attributes = if *kind == MountKind::Pin { INERT } else { READ_ONLY };
                let copy = mount_api::copy_mount(target.as_fd(), "", attributes)?;
                mount_api::attach(copy.as_fd(), target.as_fd(), "")?;
                self.points.attached(at, copy.as_fd())?;
            }
            MountKind::Hide => self.rootfs.hide(self.points.open(at)?.as_fd())?,
        }
        Ok(())
    }

    fn place_scratch(&mut self, at: &'a Path, source: &str, rights: Rights) -> io::Result<()> {
        let dir = mount_api::copy_tree(self.rootfs.scratch.as_fd(), source)?;
        self.mount(dir.as_fd(), at)?;
        self.own(at, dir, rights)
    }

    fn place_cache(
        &mut self,
        at: &'a Path,
        kept: Option<OwnedFd>,
        host: Option<OwnedFd>,
        name: &str,
    ) -> io::Result<()> {
        let upper = format!("{name}/{UPPER}");
        for dir in [name, &upper, &format!("{name}/work")] {
            rustix::fs::mkdirat(&self.rootfs.scratch, dir, Mode::from(0o755))?;
        }
        let lowers = Vec::from_iter(kept.iter().chain(&host).map(AsFd::as_fd));
        let mut is_possible = !lowers.is_empty();
        for lower in &lowers {
            // Before Linux 6.15 a layer must be mounted somewhere. Each covers the one before.
            self.mount(*lower, at)?;
            is_possible &= !self.overlays.would_uncover(*lower)?;
        }
        let overlay = if is_possible { self.overlays.cache(&lowers, name)? } else { None };
        match (overlay, host) {
            (Some(overlay), _) => {
                self.points.attached(at, overlay.as_fd())?;
                self.own(at, overlay, Rights::Private)
            }
            (None, Some(host)) => {
                self.allow(at, host, Rights::Read);
                Ok(())
            }
            (None, None) => self.place_scratch(at, &upper, Rights::Private),
        }
    }

    /// As [`Self::allow`], for a mount whose writes reach no file that the host's programs use.
    fn own(&mut self, at: &'a Path, top: OwnedFd, rights: Rights) -> io::Result<()> {
        self.points.add_own(top.as_fd())?;
        self.allow(at, top, rights);
        Ok(())
    }

    /// Adds a Landlock rule. A path inherits the rights of its parents, so a rule that adds none is left out.
    fn allow(&mut self, at: &'a Path, top: OwnedFd, rights: Rights) {
        let adds_none =
            |(above, _, held): &(&Path, _, Rights)| held.includes(rights) && is_within(at, above) && at != *above;
        if !self.rules.iter().any(adds_none) {
            self.rules.push((at, top, rights));
        }
    }

    fn mount(&mut self, tree: BorrowedFd<'_>, at: &Path) -> io::Result<()> {
        mount_api::attach(tree, self.points.point_for(tree, at)?.as_fd(), "")?;
        self.points.attached(at, tree)
    }
}
