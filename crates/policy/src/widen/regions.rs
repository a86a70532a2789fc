//! Which subtrees of a running sandbox are mounted anew, which of its mounts stay inside them, and where each goes.
//!
//! Landlock's rules cannot change, and each holds for all that is later mounted beneath its directory. A subtree with no
//! such rule above it goes beneath [`READ_DIR`] or [`WRITE_DIR`], and a symbolic link at its own path leads there.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::FileType;
use sandbox_core::confine::landlock::Rights;
use sandbox_core::launcher::private_rights;
use sandbox_core::plan::{READ_DIR, WRITE_DIR};
use sandboxd_protocol::{Error, Result};

use crate::host_files;
use crate::view::{CoverKind, Grant, GrantKind, TEMPORARY, View};
use crate::{limits, paths};

/// What a sandbox's Landlock rules allow.
#[derive(Debug, Clone)]
pub struct Landlock {
    /// The rules were made from this.
    at_start: Arc<View>,
    /// The paths that are links, with the rights of the directory that each leads into. None is inside another,
    /// except for a file.
    linked: BTreeMap<PathBuf, Rights>,
}

#[derive(Debug, Default)]
pub struct Regions {
    /// By their own paths.
    pub subtrees: BTreeMap<PathBuf, Region>,
    /// The new writable directories with sockets that Landlock will refuse.
    shut_sockets: Vec<PathBuf>,
}

#[derive(Debug)]
pub struct Region {
    /// Where it is mounted.
    pub at: PathBuf,
    /// If its own path gets a link: where that link is, and the rights of the directory that it leads into.
    pub link: Option<(PathBuf, Rights)>,
    /// The sandbox's mounts in it that stay, with all that is in them.
    pub kept: Vec<PathBuf>,
}

impl Landlock {
    pub fn new(at_start: Arc<View>) -> Self {
        Self { at_start, linked: BTreeMap::new() }
    }

    pub fn after(&self, regions: &Regions) -> Self {
        let mut after = self.clone();
        after.linked.retain(|path, _| !regions.is_new(path));
        after.linked.extend(regions.subtrees.iter().filter_map(|(top, it)| Some((top.clone(), it.link.as_ref()?.1))));
        after
    }

    /// Whether `path` is a socket that commands cannot connect to, even if it is in a writable mount.
    pub fn shuts_socket(&self, path: &Path, abi: Option<u32>) -> bool {
        let has_rule = || self.at_start.grants.iter().any(|grant| grant.path == path && grant.kind.is_writable());
        limits_sockets(abi)
            && is_socket(path)
            && self.linked.get(path) != Some(&Rights::Write)
            && !(self.allows(path, Rights::Write) || has_rule())
    }

    /// The rights that a link above `path` leads to.
    fn link_above(&self, path: &Path) -> Option<Rights> {
        path.ancestors().skip(1).find_map(|dir| self.linked.get(dir).copied())
    }

    /// Where the directory entry of `path` really is.
    fn locate(&self, path: &Path) -> PathBuf {
        self.link_above(path).map_or_else(|| path.to_owned(), |rights| beneath(rights, path))
    }

    fn is_linked(&self, path: &Path) -> bool {
        path.ancestors().any(|part| self.linked.contains_key(part))
    }

    /// Whether a mount on the directory entry of `path` would have these rights.
    fn allows(&self, path: &Path, wanted: Rights) -> bool {
        if let Some(rights) = self.link_above(path) {
            return rights.includes(wanted);
        }
        let rights = |grant: &Grant| match grant.kind {
            kind if kind.is_writable() => Rights::Write,
            kind if kind.is_from_host() => Rights::Read,
            _ => private_rights(&grant.path),
        };
        let above = self.at_start.grants.iter().filter(|grant| path.starts_with(&grant.path) && path != grant.path);
        above.map(rights).any(|rights| rights.includes(wanted))
    }
}

impl Regions {
    /// `old` is what the sandbox has, and `new` what a new one would get. `abi` is that of Landlock's file rules.
    pub fn new(old: &View, new: &View, asked: &[&Path], landlock: &Landlock, abi: Option<u32>) -> Result<Self> {
        let planner = Planner { old, new, landlock, abi };
        let tops = asked.iter().map(|path| planner.top_for(path)).collect::<Result<BTreeSet<_>>>()?;
        let mut regions = Self::default();
        // Parents come first, and each takes in the tops that are not in one of its kept mounts.
        for top in &tops {
            if !regions.is_new(top) {
                let region = planner.region(top)?;
                if region.link.is_none() && limits_sockets(abi) && !landlock.allows(top, Rights::Write) {
                    let written = planner.newly_written(top).map(|grant| &grant.path);
                    regions.shut_sockets.extend(written.filter(|path| is_socket(path) || holds_socket(path)).cloned());
                }
                regions.subtrees.insert(top.to_path_buf(), region);
            }
        }
        let is_lasting = |grant: &&Grant| match grant.kind {
            GrantKind::ReadOnlyWorkspace if grant.path == old.workspace => !regions.is_top(&grant.path),
            _ => grant.path == old.workspace || is_home_or_temporary(old, grant),
        };
        for Grant { path, kind, .. } in old.grants.iter().filter(is_lasting) {
            let Some(top) = regions.top_of(path) else { continue };
            let place = path.display();
            let cause = match kind.is_from_host() {
                true => format!("Landlock lets it in only through a link, which would move the workspace {place}"),
                false => format!("it would cover the sandbox's own {place}"),
            };
            return Err(needs_restart(top, &cause));
        }
        for cover in old.covers.iter().filter(|cover| cover.kind == CoverKind::GitConfig) {
            if let Some(top) = regions.top_of(&cover.path) {
                return Err(needs_restart(top, &format!("commands have a copy of {}", cover.path.display())));
            }
        }
        Ok(regions)
    }

    pub fn is_top(&self, path: &Path) -> bool {
        self.subtrees.contains_key(path)
    }

    pub fn is_new(&self, path: &Path) -> bool {
        self.top_of(path).is_some()
    }

    /// The subtree that `path` is in, unless it is in one of its kept mounts.
    pub fn top_of(&self, path: &Path) -> Option<&Path> {
        let (top, region) = path.ancestors().find_map(|part| self.subtrees.get_key_value(part))?;
        region.kept.iter().all(|kept| !path.starts_with(kept)).then_some(top)
    }

    pub fn warnings(&self) -> Vec<String> {
        let linked = self.subtrees.iter().filter(|(_, region)| region.link.is_some());
        let warning = |(top, region): (&PathBuf, &Region)| {
            format!(
                "in this sandbox {} is a link to {}, since Landlock's rules cannot change; \
                a sandbox that starts with this grant has it at its own path",
                top.display(),
                region.at.display()
            )
        };
        let shut = self.shut_sockets.iter().map(|path| {
            format!(
                "commands cannot connect to a socket at or in {}, since Landlock's rules cannot change; \
                add the socket by its own path, or create a sandbox with this grant",
                path.display()
            )
        });
        linked.map(warning).chain(shut).collect()
    }
}

pub fn needs_restart(path: &Path, cause: &str) -> Error {
    Error::unsupported(format!(
        "{} cannot be added to a running sandbox: {cause}; name a narrower path, or create a sandbox with this one",
        path.display()
    ))
}

struct Planner<'a> {
    old: &'a View,
    new: &'a View,
    landlock: &'a Landlock,
    abi: Option<u32>,
}

impl<'a> Planner<'a> {
    /// The subtree that has to be mounted anew for a grant of `path`.
    fn top_for(&self, path: &'a Path) -> Result<&'a Path> {
        // A grant inside a hidden directory turns that directory into a private one.
        let is_opened = |grant: &&Grant| {
            grant.kind == GrantKind::Private && path.starts_with(&grant.path) && self.old.is_from_host(&grant.path)
        };
        let top = self.new.grants.iter().find(is_opened).map_or(path, |grant| &grant.path);
        if !self.needs_link(top) || !paths::is_dir(top) {
            return Ok(top);
        }
        // A link cannot take the place of a directory in a tree of the host's, so that whole tree moves.
        match self.old.grants.iter().find(|grant| grant.kind.is_from_host() && top.starts_with(&grant.path)) {
            None => Ok(top),
            Some(Grant { path: tree, is_system, .. }) => {
                let is_movable = self.landlock.is_linked(tree) || is_on_root(self.old, tree);
                if is_movable && !is_system {
                    return Ok(tree);
                }
                Err(Error::unsupported(format!(
                    "{} cannot be made writable in a running sandbox: Landlock keeps {} read-only; create a sandbox \
                    with this grant",
                    path.display(),
                    tree.display()
                )))
            }
        }
    }

    fn region(&self, top: &Path) -> Result<Region> {
        let entry = self.landlock.locate(top);
        if self.needs_link(top) {
            let is_written = self.grants_in(top).any(|grant| grant.kind.is_writable());
            let rights = if is_written { Rights::Write } else { Rights::Read };
            return Ok(Region { at: beneath(rights, top), link: Some((entry, rights)), kept: Vec::new() });
        }
        let mut kept: Vec<PathBuf> = Vec::new();
        for grant in self.grants_in(top).filter(|grant| grant.path != top && self.is_unchanged(grant)) {
            if kept.last().is_none_or(|above| !grant.path.starts_with(above)) {
                kept.push(grant.path.clone());
            }
        }
        Ok(Region { at: entry, link: None, kept })
    }

    fn needs_link(&self, top: &Path) -> bool {
        if self.abi.is_none() {
            return false;
        }
        let written = Vec::from_iter(self.newly_written(top));
        // A link for a directory's sockets is worth it only where nothing has to move, and where it would not last.
        let is_free = !self.old.is_from_host(top)
            && !outlasts_sandbox(self.old, top)
            && self.old.grants.iter().all(|it| !it.path.starts_with(top));
        let has_socket = |path: &Path| (path == top && is_socket(path)) || (is_free && holds_socket(path));
        let wanted = match written.as_slice() {
            [] => Rights::Read,
            _ if limits_sockets(self.abi) && written.iter().any(|grant| has_socket(&grant.path)) => Rights::Write,
            _ => Rights::Private,
        };
        self.landlock.linked.contains_key(top) || !self.landlock.allows(top, wanted)
    }

    fn newly_written(&self, top: &Path) -> impl Iterator<Item = &'a Grant> {
        self.grants_in(top).filter(|grant| grant.kind.is_writable() && !self.is_unchanged(grant))
    }

    fn grants_in(&self, top: &Path) -> impl Iterator<Item = &'a Grant> {
        self.new.grants.iter().filter(move |grant| grant.path.starts_with(top))
    }

    /// Whether the sandbox has this grant already, mounted at its own path.
    fn is_unchanged(&self, grant: &Grant) -> bool {
        self.old.grants.contains(grant)
            && !self.landlock.is_linked(&grant.path)
            && !(grant.kind.is_writable() && self.landlock.shuts_socket(&grant.path, self.abi))
    }
}

/// Whether the directory entry of `path` is on the sandbox's read-only root.
pub fn is_on_root(view: &View, path: &Path) -> bool {
    !path.starts_with("/run") && path.parent().is_some_and(|parent| view.grant(parent).is_none())
}

/// Whether later sandboxes would find a link that is made at `path`, or miss what it has displaced.
pub fn outlasts_sandbox(view: &View, path: &Path) -> bool {
    let around = path.parent().and_then(|parent| view.grant(parent));
    around.is_some_and(|grant| grant.kind == GrantKind::NamedHome || grant.kind.is_cache())
}

fn is_home_or_temporary(view: &View, Grant { path, kind, .. }: &Grant) -> bool {
    !kind.is_from_host() && (*path == view.home || TEMPORARY.iter().any(|dir| path == Path::new(dir)))
}

fn beneath(rights: Rights, path: &Path) -> PathBuf {
    Path::new(if rights == Rights::Write { WRITE_DIR } else { READ_DIR }).join(path.strip_prefix("/").unwrap_or(path))
}

fn limits_sockets(abi: Option<u32>) -> bool {
    abi.is_some_and(|abi| abi >= limits::SOCKET_ABI)
}

fn is_socket(path: &Path) -> bool {
    paths::kind(path) == Ok(FileType::Socket)
}

fn holds_socket(dir: &Path) -> bool {
    let mut entries = host_files::entries(dir).take(limits::PROGRAMS);
    entries.any(|entry| entry.file_type().is_ok_and(|kind| kind.is_socket()))
}
