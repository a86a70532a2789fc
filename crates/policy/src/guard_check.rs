//! Notices when a protected, hidden or granted path stops being so while a sandbox runs.
//!
//! A mount vanishes when the host or another sandbox replaces what it is on, and a new file in a git directory can
//! give git another configuration or other hooks. A path that is missing cannot be protected at all, so under a coding
//! agent's profile its appearance is reported.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rustix::fs::ResolveFlags;
use rustix::io::Errno;

use crate::environment::CallerEnv;
use crate::git::Repository;
use crate::paths::{FileId, file_id, resolve_existing_part};
use crate::profile::Profile;
use crate::view::{Cover, CoverKind, GrantKind, View};

/// A host path that must go on leading to the same file, or to none.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Guard {
    path: PathBuf,
    kind: Kind,
    file: Option<FileId>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Kind {
    Hidden,
    Protected,
    /// A file that steers git, and that does not exist.
    Absent,
    /// A path that would be protected if it existed.
    Unprotected,
    /// What the grant of this path is mounted on, in a named home.
    MountPoint(PathBuf),
}

pub(crate) fn list(view: &View, repository: &Repository, profile: &Profile, caller: &CallerEnv) -> Vec<Guard> {
    // The worker mounts a link over git's configuration again by itself.
    let shown = view.covers.iter().filter(|cover| cover.kind != CoverKind::GitConfig).filter(|cover| {
        view.grant(&cover.path).is_some_and(|grant| grant.kind.is_from_host() && grant.kind != GrantKind::Copy)
    });
    let covered = shown.map(|Cover { path, kind }| {
        let is_hidden = kind.hides() || *kind == CoverKind::Filtered;
        Guard::new(path.clone(), if is_hidden { Kind::Hidden } else { Kind::Protected })
    });
    let links = view.pinned_links.iter().filter(|at| view.grant(at).is_some_and(|grant| grant.kind.writes_through()));
    let pinned = links.map(|at| Guard::new(at.clone(), Kind::Protected));
    // A link on the way is pinned, so a file can appear only where the link leads.
    let git_files = view.git_files.iter().map(|path| resolve_existing_part(path));
    let mut absent = BTreeSet::from_iter(git_files.filter(|path| view.has_writable_parent(path)));
    absent.extend(Some(view.workspace.join(".git/commondir")).filter(|path| view.has_writable_parent(path)));
    let of_worktree = repository.git_dir.iter().map(|dir| dir.join("config.worktree"));
    absent.extend(of_worktree.filter(|_| !view.git_dirs.is_empty()));
    let absent = absent.into_iter().map(|path| Guard::new(path, Kind::Absent));
    let unprotected = reported(view, profile, caller).into_iter().map(|path| Guard::new(path, Kind::Unprotected));
    let mut guards = Vec::new();
    for guard in covered.chain(pinned).chain(absent.chain(unprotected).filter(|it| it.file.is_none())) {
        // A path can be covered for two reasons, and each guard is checked before and after each command.
        guards.extend((!guards.contains(&guard)).then_some(guard));
    }
    guards
}

/// The `protect` entries whose appearance is reported. Other profiles have none, since ordinary commands make such
/// files at the user's wish. Those of `.git` are left to the repository's guards, as any `git init` makes them.
fn reported(view: &View, profile: &Profile, caller: &CallerEnv) -> BTreeSet<PathBuf> {
    let entries = profile.list(|file| &file.filesystem.protect).filter(|_| profile.is_for_an_agent());
    let paths = entries.filter(|it| !it.starts_with(".git/")).filter_map(|it| caller.expand(it, &view.workspace));
    let paths = paths.map(|path| resolve_existing_part(&path));
    paths.filter(|path| view.grant(path).is_some_and(|grant| grant.kind.writes_through())).collect()
}

impl Guard {
    fn new(path: PathBuf, kind: Kind) -> Self {
        Self { file: file_id(&path, ResolveFlags::empty()).ok(), path, kind }
    }

    pub(crate) fn mount_point(path: PathBuf, granted: PathBuf) -> Self {
        Self::new(path, Kind::MountPoint(granted))
    }

    /// The path in the sandbox that it is about.
    pub fn subject(&self) -> &Path {
        if let Kind::MountPoint(granted) = &self.kind { granted } else { &self.path }
    }

    /// Whether the kernel's caches show that it holds. This never waits for a filesystem.
    pub fn surely_holds(&self) -> bool {
        match file_id(&self.path, ResolveFlags::CACHED) {
            Err(Errno::NOENT | Errno::NOTDIR) => self.file.is_none(),
            found => found.is_ok() && found.ok() == self.file,
        }
    }

    /// This can block.
    pub fn has_lapsed(&self) -> bool {
        match file_id(&self.path, ResolveFlags::empty()) {
            Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => false,
            found => found.ok() != self.file,
        }
    }

    /// What to tell a person once it has lapsed.
    pub fn warning(&self) -> String {
        let path = self.path.display();
        let replaced = |state| format!("{path} was replaced on the host and is no longer {state}; start a new sandbox");
        match &self.kind {
            Kind::Hidden => replaced("hidden"),
            Kind::Protected => replaced("protected"),
            Kind::Absent => format!(
                "{path} has appeared, and can give git another configuration or other hooks; \
                read it before you run git on the host"
            ),
            Kind::Unprotected => format!(
                "{path} has appeared, and an agent, editor or shell outside the sandbox may run what it names; \
                read it before you start one there"
            ),
            Kind::MountPoint(granted) => format!(
                "{} is no longer the host's: another sandbox with this named home moved or removed its place; \
                start a new sandbox",
                granted.display()
            ),
        }
    }
}
