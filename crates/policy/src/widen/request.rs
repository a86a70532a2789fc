//! Takes the mounts of the new subtrees from a whole plan, and says who makes the place of each.
//!
//! Commands cannot write to the sandbox's root, so the worker makes what goes there. The remounter makes the rest, with
//! no more rights to the sandbox's directories than a command has.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandbox_core::launcher::{Subtree, Subtrees};
use sandbox_core::plan::{Access, GRANTED_DIR, InsidePath, Mount, MountKind, Owners, Plan};
use sandboxd_protocol::{Error, Result};

use super::regions::{Region, Regions, is_on_root, needs_restart, outlasts_sandbox};
use crate::view::View;

pub struct Request {
    /// For the remounter.
    pub subtrees: Subtrees,
    pub sources: Vec<OwnedFd>,
    /// The mount points to make on the sandbox's root beforehand.
    pub points: Vec<(PathBuf, RootEntry)>,
    /// The links to put there afterwards, with their targets.
    pub links: Vec<(PathBuf, PathBuf)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RootEntry {
    Directory,
    File,
}

/// The one directory in which a staging root lacks room for a mount point.
const SHARED_MEMORY: &str = "/dev/shm";

impl Request {
    /// `whole` is the mounts of a new sandbox, with their descriptors. `files` are writable and have no mount among
    /// them. Of its links, those at `links` are made. `old` is what the sandbox has.
    pub(super) fn new(
        template: &Plan,
        whole: (Vec<Mount>, Vec<OwnedFd>),
        files: BTreeMap<PathBuf, OwnedFd>,
        links: &[PathBuf],
        regions: &Regions,
        old: &View,
    ) -> Result<Self> {
        let own = old.grants.iter().filter(|grant| grant.kind.is_own()).map(|grant| &*grant.path);
        let own = own.chain([Path::new("/run")]).map(InsidePath::new).collect::<Result<_>>()?;
        let plan = Plan { mounts: Vec::new(), ..template.clone() };
        let subtrees = Subtrees { plan, subtrees: Vec::new(), links: Vec::new(), covering_links: Vec::new(), own };
        let mut request = Self { subtrees, sources: Vec::new(), points: Vec::new(), links: Vec::new() };

        request.stage(Path::new(SHARED_MEMORY), MountKind::Private, [])?;
        let (mounts, mut fds) = (whole.0, whole.1.into_iter());
        for Mount { at, kind } in mounts {
            let at = at.as_path();
            let sources =
                Vec::from_iter(fds.by_ref().take(if kind == MountKind::NamedHome { 0 } else { kind.descriptors() }));
            match (regions.top_of(at), kind) {
                (
                    Some(top),
                    MountKind::Cache { .. }
                    | MountKind::NamedHome
                    | MountKind::Host { access: Access::CopyOnWrite, .. },
                ) => return Err(needs_restart(top, &format!("it would cover the sandbox's own {}", at.display()))),
                (Some(_), kind) => request.stage(at, kind, sources)?,
                (None, MountKind::Protect) => {
                    for top in regions.subtrees.keys().filter(|top| top.starts_with(at)) {
                        request.stage(top, MountKind::Protect, [])?;
                    }
                }
                (None, MountKind::Link(target)) if links.iter().any(|link| link == at) => {
                    request.link(at, Path::new(OsStr::from_bytes(&target)), old)?;
                }
                (None, _) => {}
            }
        }
        for (path, fd) in files {
            request.stage(&path, MountKind::Host { access: Access::Write, owners: Owners::Mapped }, [fd])?;
        }
        regions.subtrees.iter().try_for_each(|(top, region)| request.place(top, region, old))?;
        Ok(request)
    }

    /// How many mounts it adds, not counting those inside a kept one.
    pub(super) fn mounts(&self) -> usize {
        let Subtrees { plan, subtrees, covering_links, .. } = &self.subtrees;
        plan.mounts.len() + covering_links.len() + subtrees.iter().map(|it| it.kept.len()).sum::<usize>()
    }

    /// The mount points and links that are made.
    pub fn places(&self) -> impl Iterator<Item = &Path> {
        let Subtrees { subtrees, links, .. } = &self.subtrees;
        subtrees.iter().map(|it| it.at.as_path()).chain(links.iter().map(|(at, _)| at.as_path()))
    }

    fn stage(&mut self, at: &Path, kind: MountKind, sources: impl IntoIterator<Item = OwnedFd>) -> Result<()> {
        self.sources.extend(sources);
        self.subtrees.plan.mounts.push(Mount { at: InsidePath::new(at)?, kind });
        Ok(())
    }

    fn place(&mut self, top: &Path, Region { at, link, kept }: &Region, old: &View) -> Result<()> {
        let entry = self.entry_for(top)?;
        if at.starts_with(GRANTED_DIR) || is_on_root(old, at) {
            self.points.push((at.clone(), entry));
        }
        let must_stay = (old.is_from_host(top) && !is_on_root(old, top)) || outlasts_sandbox(old, top);
        match link {
            Some((link, _)) if entry == RootEntry::File && must_stay => {
                self.subtrees.covering_links.push((InsidePath::new(link)?, InsidePath::new(at)?));
            }
            Some((link, _)) => self.link(link, at, old)?,
            None => {}
        }
        let kept = kept.iter().map(|path| InsidePath::new(path)).collect::<Result<_>>()?;
        self.subtrees.subtrees.push(Subtree { staged: InsidePath::new(top)?, at: InsidePath::new(at)?, kept });
        Ok(())
    }

    fn link(&mut self, at: &Path, target: &Path, old: &View) -> Result<()> {
        if is_on_root(old, at) {
            self.links.push((at.to_owned(), target.to_owned()));
        } else {
            self.subtrees.links.push((InsidePath::new(at)?, target.as_os_str().as_bytes().to_vec().into()));
        }
        Ok(())
    }

    /// What the staged mount at `top` needs to be mounted on.
    fn entry_for(&self, top: &Path) -> Result<RootEntry> {
        let mut sources = self.sources.iter();
        for Mount { at, kind } in &self.subtrees.plan.mounts {
            let source = matches!(kind, MountKind::Host { .. }).then(|| sources.next()).flatten();
            let is_dir = |fd| rustix::fs::fstat(fd).is_ok_and(|it| it.st_mode & libc::S_IFMT == libc::S_IFDIR);
            if at.as_path() == top && (source.is_some() || *kind == MountKind::Private) {
                return Ok(if source.is_none_or(is_dir) { RootEntry::Directory } else { RootEntry::File });
            }
        }
        Err(Error::conflict(format!("{} changed on the host; create a sandbox with this grant", top.display())))
    }
}
