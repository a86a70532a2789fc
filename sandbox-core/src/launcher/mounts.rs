//! Carries out a plan's mounts: first copies them while privileged, then attaches them as the user.
//!
//! It follows no symbolic link, and creates nothing except on the sandbox's own tmpfs.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use super::frame::{self, Frame, INERT, READ_ONLY};
use super::{Host, IdMap, Privilege, overlay};
use crate::confine::landlock::Rights;
use crate::plan::{Access, Failure, Identity, Mount, Owners, Plan, SHARED_DIR, What};
use crate::sys;

/// Copies each host tree and generates each replacement file: one detached mount for each, in the plan's order.
pub fn detach(host: &Host, frame: &Frame, plan: &Plan, sources: Vec<OwnedFd>) -> Result<Vec<OwnedFd>, Failure> {
    let copies: Vec<_> = frame.on_host(|| sources.iter().map(|fd| frame::copy_tree(fd.as_fd(), "")).collect())?;
    let mut copies = copies.into_iter();
    let mut maps = Vec::new();
    let mut trees = Vec::new();
    for (index, Mount { at, what }) in plan.mounts.iter().enumerate() {
        match what {
            What::Host { access, owners } => {
                let step = || format!("bind {at}");
                let tree = copies.next().unwrap_or(Err(Errno::BADF.into())).step_with(step)?;
                let attributes = if *access == Access::Write { INERT } else { READ_ONLY };
                if plan.identity == Identity::Reserved && *owners == Owners::Mapped {
                    map_for(host, frame, tree.as_fd(), &mut maps)
                        .and_then(|map| sys::restrict_tree(tree.as_fd(), attributes, Some(map)))
                        .map_err(|cause| unmappable(Error::io(format!("ID-map {at}"), cause)))?;
                } else {
                    sys::restrict_tree(tree.as_fd(), attributes, None).step_with(step)?;
                }
                trees.push(tree);
            }
            What::Replace(content) => {
                trees.push(frame.generate(&index.to_string(), content).step_with(|| format!("generate {at}"))?);
            }
            _ => {}
        }
    }
    Ok(trees)
}

/// A passing shortage must not make a sandbox fall back to uid 0.
fn unmappable(error: Error) -> Failure {
    let lasting = ["EINVAL", "EPERM", "EOPNOTSUPP", "ENOSPC"].iter().any(|name| error.is_errno(name));
    if lasting { Failure::Unmappable(error) } else { Failure::Other(error) }
}

fn map_for<'a>(
    host: &'a Host,
    frame: &Frame,
    tree: BorrowedFd<'_>,
    made: &'a mut Vec<IdMap>,
) -> io::Result<BorrowedFd<'a>> {
    let top = rustix::fs::fstat(tree)?;
    let owner = (top.st_uid, top.st_gid);
    if !host.root_map.iter().chain(&*made).any(|map| map.owner == owner) {
        made.push(IdMap::new(host.alone, frame.proc.as_fd(), owner, host.reserved_id)?);
    }
    let map = host.root_map.iter().chain(&*made).find(|map| map.owner == owner);
    map.map(AsFd::as_fd).ok_or(Errno::NOENT.into())
}

/// Builds the tree in the plan's order, seals it, and returns the Landlock rules that repeat it.
pub fn attach(frame: Frame, plan: &Plan, trees: Vec<OwnedFd>, privilege: Privilege) -> Result<Vec<(OwnedFd, Rights)>> {
    let device = |fd: &OwnedFd| rustix::fs::fstat(fd).map(|stat| stat.st_dev).step("inspect the sandbox's root");
    let own_devices = [device(&frame.root)?, device(&frame.scratch)?];
    let mut builder = Builder { frame: &frame, own_devices, privilege, trees: trees.into_iter(), rules: Vec::new() };
    builder.run().step("make /run")?;
    for (index, Mount { at, what }) in plan.mounts.iter().enumerate() {
        builder.place(at.as_path(), what, &index.to_string()).step_with(|| format!("mount {at}"))?;
    }
    let mut rules = builder.rules;
    rules.extend(frame.seal().step("make the root read-only")?);
    Ok(rules)
}

struct Builder<'a> {
    frame: &'a Frame,
    own_devices: [u64; 2],
    privilege: Privilege,
    trees: std::vec::IntoIter<OwnedFd>,
    rules: Vec<(OwnedFd, Rights)>,
}

impl Builder<'_> {
    /// Covers the stage with a private `/run`, which no plan can leave out.
    fn run(&mut self) -> io::Result<()> {
        self.place(Path::new("/run"), &What::Private, "run")?;
        self.mount(self.frame.staged("shared", READ_ONLY)?.as_fd(), Path::new(SHARED_DIR))
    }

    /// `name` is unique to this mount, for what it keeps on the scratch tmpfs.
    fn place(&mut self, at: &Path, what: &What, name: &str) -> io::Result<()> {
        match what {
            What::Host { access, .. } => {
                let tree = self.trees.next().ok_or(Errno::BADF)?;
                self.mount(tree.as_fd(), at)?;
                self.rules.push(match access {
                    Access::Read => (tree, Rights::Read),
                    Access::Write => (tree, Rights::Write),
                    Access::Cache => match overlay::cache(self.frame, tree.as_fd(), name, self.privilege)? {
                        Some(cache) => (cache, Rights::Write),
                        None => (tree, Rights::Read),
                    },
                });
            }
            What::Replace(_) => {
                let file = self.trees.next().ok_or(Errno::BADF)?;
                self.mount(file.as_fd(), at)?;
                self.rules.push((file, Rights::Read));
            }
            What::Private => {
                let shared = ["/tmp", "/var/tmp", "/dev/shm"].iter().any(|path| at == Path::new(path));
                rustix::fs::mkdirat(&self.frame.scratch, name, Mode::from(if shared { 0o1777 } else { 0o755 }))?;
                let dir = frame::copy_tree(self.frame.scratch.as_fd(), name)?;
                self.mount(dir.as_fd(), at)?;
                let no_programs = ["/run", "/dev/shm"].iter().any(|path| at == Path::new(path));
                self.rules.push((dir, if no_programs { Rights::Data } else { Rights::Write }));
            }
            What::Link(target) => {
                let (dir, name) = self.own_parent(at)?;
                rustix::fs::symlinkat(OsStr::from_bytes(target), dir, name)?;
            }
            What::Seed(content) => {
                let (dir, name) = self.own_parent(at)?;
                frame::create_file(dir.as_fd(), name, 0o644, content)?;
            }
            What::Pin | What::Protect => {
                let target = self.open(at)?;
                let attributes = if *what == What::Pin { INERT } else { READ_ONLY };
                frame::attach(frame::copy_mount(target.as_fd(), "", attributes)?.as_fd(), target.as_fd(), "")?;
            }
            What::Hide => self.frame.hide(self.open(at)?.as_fd())?,
        }
        Ok(())
    }

    fn mount(&self, tree: BorrowedFd<'_>, at: &Path) -> io::Result<()> {
        let point = if frame::is_dir(tree)? {
            self.dir(at)?
        } else {
            self.open_or(at, |dir, name| frame::create_file(dir, name, 0o644, b""))?
        };
        frame::attach(tree, point.as_fd(), "")
    }

    /// Opens a path without following any link. If it ends in one, that link is what is opened.
    fn open(&self, path: &Path) -> io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(rustix::fs::openat2(&self.frame.root, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
    }

    fn dir(&self, path: &Path) -> io::Result<OwnedFd> {
        self.open_or(path, |dir, name| Ok(rustix::fs::mkdirat(dir, name, Mode::from(0o755))?))
    }

    fn open_or(&self, path: &Path, create: fn(BorrowedFd<'_>, &OsStr) -> io::Result<()>) -> io::Result<OwnedFd> {
        match self.open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let (dir, name) = self.own_parent(path)?;
                create(dir.as_fd(), name)?;
                frame::open_path(dir.as_fd(), name)
            }
            other => other,
        }
    }

    /// The directory in which `path` can be created, if that is the sandbox's own.
    fn own_parent<'p>(&self, path: &'p Path) -> io::Result<(OwnedFd, &'p OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let dir = self.dir(parent)?;
        let is_own = self.own_devices.contains(&rustix::fs::fstat(&dir)?.st_dev);
        if is_own { Ok((dir, name)) } else { Err(Errno::NOENT.into()) }
    }
}
