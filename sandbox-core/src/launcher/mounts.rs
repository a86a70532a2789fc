//! Attaches a plan's mounts, as the sandbox's user.
//!
//! It follows no symbolic link, and creates nothing except on the sandbox's own tmpfs.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use super::detached::DetachedMount;
use super::mount_api::{self, INERT, READ_ONLY};
use super::overlay::Mounter;
use super::rootfs::Rootfs;
use crate::confine::landlock::Rights;
use crate::plan::{Access, Mount, MountKind, Plan, Privilege, SHARED_DIR};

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
    let device = |fd: &OwnedFd| rustix::fs::fstat(fd).map(|stat| stat.st_dev).step("inspect the sandbox's root");
    let own_devices = [device(&rootfs.root)?, device(&rootfs.scratch)?];
    let overlays = Mounter { rootfs: &rootfs, privilege, identity: plan.identity };
    let mut builder = Builder { rootfs: &rootfs, own_devices, overlays, trees: trees.into_iter(), rules: Vec::new() };
    builder.mount_run_dir().step("make /run")?;
    for (index, Mount { at, kind }) in plan.mounts.iter().enumerate() {
        builder.place(at.as_path(), kind, &index.to_string()).step_with(|| format!("mount {at}")).map_err(|error| {
            match kind {
                MountKind::Host { access: Access::CopyOnWrite, .. } => error.advise(OVERLAY_ADVICE),
                _ => error,
            }
        })?;
    }
    let mut rules: Vec<_> = builder.rules.into_iter().map(|(_, top, rights)| (top, rights)).collect();
    rules.extend(rootfs.seal().step("make the root read-only")?);
    Ok(rules)
}

struct Builder<'a> {
    rootfs: &'a Rootfs,
    own_devices: [u64; 2],
    overlays: Mounter<'a>,
    trees: std::vec::IntoIter<DetachedMount>,
    rules: Vec<(&'a Path, OwnedFd, Rights)>,
}

impl<'a> Builder<'a> {
    /// Mounts a private `/run`, whatever the plan says. It hides the rootfs's staging directory, which is at that path.
    fn mount_run_dir(&mut self) -> io::Result<()> {
        self.place(Path::new("/run"), &MountKind::Private, "run")?;
        self.mount(self.rootfs.staged("shared", READ_ONLY)?.as_fd(), Path::new(SHARED_DIR))
    }

    /// Makes one mount of the plan. `name` is unique to it, and names its directory on the scratch tmpfs.
    fn place(&mut self, at: &'a Path, kind: &MountKind, name: &str) -> io::Result<()> {
        match kind {
            MountKind::Host { .. } | MountKind::Replace(_) => {
                let tree = self.trees.next().ok_or(Errno::BADF)?;
                let (DetachedMount::Plain(lowest) | DetachedMount::Cache(lowest) | DetachedMount::Copy(lowest, _)) =
                    &tree;
                self.mount(lowest.as_fd(), at)?;
                let (top, rights) = match tree {
                    DetachedMount::Plain(tree) if matches!(kind, MountKind::Host { access: Access::Write, .. }) => {
                        (tree, Rights::Write)
                    }
                    DetachedMount::Plain(tree) => (tree, Rights::Read),
                    DetachedMount::Cache(lower) => match self.overlays.cache(lower.as_fd(), name)? {
                        Some(cache) => (cache, Rights::Write),
                        None => (lower, Rights::Read),
                    },
                    DetachedMount::Copy(lower, layers) => {
                        (self.overlays.copy(lower.as_fd(), layers.as_fd(), name)?, Rights::Write)
                    }
                };
                self.allow(at, top, rights);
            }
            MountKind::Private => {
                let shared = ["/tmp", "/var/tmp", "/dev/shm"].iter().any(|path| at == Path::new(path));
                rustix::fs::mkdirat(&self.rootfs.scratch, name, Mode::from(if shared { 0o1777 } else { 0o755 }))?;
                let dir = mount_api::copy_tree(self.rootfs.scratch.as_fd(), name)?;
                self.mount(dir.as_fd(), at)?;
                let no_programs = ["/run", "/dev/shm"].iter().any(|path| at == Path::new(path));
                self.allow(at, dir, if no_programs { Rights::Data } else { Rights::Write });
            }
            MountKind::Link(target) => {
                let (dir, name) = self.own_parent(at)?;
                rustix::fs::symlinkat(OsStr::from_bytes(target), dir, name)?;
            }
            MountKind::Seed(content) => {
                let (dir, name) = self.own_parent(at)?;
                mount_api::create_file(dir.as_fd(), name, 0o644, content)?;
            }
            MountKind::Pin | MountKind::Protect => {
                let target = self.open(at)?;
                let attributes = if *kind == MountKind::Pin { INERT } else { READ_ONLY };
                mount_api::attach(mount_api::copy_mount(target.as_fd(), "", attributes)?.as_fd(), target.as_fd(), "")?;
            }
            MountKind::Hide => self.rootfs.hide(self.open(at)?.as_fd())?,
        }
        Ok(())
    }

    /// Adds a Landlock rule. A path inherits the rights of its parents, so a rule that adds none is left out.
    fn allow(&mut self, at: &'a Path, top: OwnedFd, rights: Rights) {
        let adds_none = |(above, _, held): &(&Path, _, Rights)| {
            [Rights::Write, rights].contains(held) && at.starts_with(above) && at != *above
        };
        if !self.rules.iter().any(adds_none) {
            self.rules.push((at, top, rights));
        }
    }

    fn mount(&self, tree: BorrowedFd<'_>, at: &Path) -> io::Result<()> {
        let point = if mount_api::is_dir(tree)? {
            self.dir(at)?
        } else {
            self.open_or(at, |dir, name| mount_api::create_file(dir, name, 0o644, b""))?
        };
        mount_api::attach(tree, point.as_fd(), "")
    }

    /// Opens a path without following any link. If it ends in one, that link is what is opened.
    fn open(&self, path: &Path) -> io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(rustix::fs::openat2(&self.rootfs.root, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
    }

    fn dir(&self, path: &Path) -> io::Result<OwnedFd> {
        self.open_or(path, |dir, name| Ok(rustix::fs::mkdirat(dir, name, Mode::from(0o755))?))
    }

    fn open_or(&self, path: &Path, create: fn(BorrowedFd<'_>, &OsStr) -> io::Result<()>) -> io::Result<OwnedFd> {
        match self.open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let (dir, name) = self.own_parent(path)?;
                create(dir.as_fd(), name)?;
                mount_api::open_path(dir.as_fd(), name)
            }
            other => other,
        }
    }

    /// The parent directory of `path` and its last name. Fails unless that directory is on the sandbox's own tmpfs.
    fn own_parent<'p>(&self, path: &'p Path) -> io::Result<(OwnedFd, &'p OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let dir = self.dir(parent)?;
        let is_own = self.own_devices.contains(&rustix::fs::fstat(&dir)?.st_dev);
        if is_own { Ok((dir, name)) } else { Err(Errno::NOENT.into()) }
    }
}
