//! Looks at what commands have written to a sandbox's own directories, through the tmpfs behind them.
//!
//! Commands choose all that is there, so no link is followed. A tmpfs never blocks.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Dir, OFlags};
use sandbox_core::plan::{MountKind, Plan, UPPER, is_within};

use crate::explain::flag;
use crate::view::{TEMPORARY, View};
use crate::{limits, paths};

/// Finds files that were written where their author will look for them on the host, in vain: beside the workspace, and
/// in the home directory. Those whose names start with a dot are taken for a program's own.
#[derive(Debug, Clone)]
pub struct StrayFiles {
    /// Each directory that is looked at, with its place on the tmpfs.
    dirs: Arc<[(PathBuf, PathBuf)]>,
    /// What the daemon put there, and what has been reported.
    known: BTreeSet<PathBuf>,
    /// The words with `../` in them of the last command that had any.
    mentions: String,
}

/// Where on the tmpfs the writes to a directory go, if they do.
pub(crate) fn place(plan: &Plan, dir: &Path) -> Option<PathBuf> {
    let around = plan.mounts.iter().enumerate().filter(|(_, mount)| is_within(dir, mount.at.as_path()));
    let (index, mount) = around.max_by_key(|(_, mount)| mount.at.as_path().as_os_str().len())?;
    let top = match mount.kind {
        MountKind::Private => PathBuf::from(index.to_string()),
        MountKind::Cache { .. } => Path::new(&index.to_string()).join(UPPER),
        _ => return None,
    };
    Some(top.join(dir.strip_prefix(mount.at.as_path()).ok()?).components().collect())
}

pub(crate) fn names(dir: OwnedFd) -> impl Iterator<Item = PathBuf> {
    let entries = Dir::new(dir).into_iter().flatten().map_while(Result::ok);
    let names = entries.map(|entry| PathBuf::from(OsStr::from_bytes(entry.file_name().to_bytes())));
    names.filter(|name| name.as_os_str() != "." && name.as_os_str() != "..")
}

impl StrayFiles {
    pub(crate) fn new(view: &View, plan: &Plan) -> Self {
        let has_workspace = view.is_from_host(&view.workspace);
        let dirs =
            BTreeSet::from_iter(view.workspace.ancestors().skip(1).chain([&*view.home]).filter(|_| has_workspace));
        let dirs = dirs.into_iter().filter_map(|dir| Some((dir.to_owned(), place(plan, dir)?))).collect();
        let mut strays = Self { dirs, known: BTreeSet::new(), mentions: String::new() };
        let own = plan.mounts.iter().map(|mount| mount.at.as_path()).chain(view.grants.iter().map(|it| &*it.path));
        own.for_each(|path| strays.expect(path));
        strays
    }

    /// Notes a path that is no stray, nor is any directory on the way to it.
    pub fn expect(&mut self, path: &Path) {
        let is_looked_at = |path: &&Path| self.dirs.iter().any(|(dir, _)| path.parent() == Some(dir));
        if self.known.len() < limits::WORKTREE_DIRECTORIES * 2 {
            self.known.extend(path.ancestors().filter(is_looked_at).map(Path::to_owned));
        }
    }

    /// A directory for temporary files is full of files that nobody wants. There, only a name counts that a command has
    /// after `../`.
    pub fn note_command<'a>(&mut self, words: impl Iterator<Item = &'a String>) {
        let mentions = String::from_iter(words.map(String::as_str).filter(|word| word.contains("../")));
        if !mentions.is_empty() {
            self.mentions = mentions;
        }
    }

    /// A warning about those that are new.
    pub fn check(&mut self, scratch: BorrowedFd<'_>) -> Option<String> {
        let mut found = Vec::new();
        for (dir, place) in &*self.dirs {
            let is_temporary = TEMPORARY.iter().any(|it| dir == Path::new(it));
            if is_temporary && self.mentions.is_empty() {
                continue;
            }
            let is_stray = |name: &PathBuf| {
                let name = name.to_string_lossy();
                !name.starts_with('.') && (!is_temporary || self.mentions.contains(&format!("../{name}")))
            };
            let opened = paths::open_beneath(scratch, place, OFlags::RDONLY | OFlags::DIRECTORY);
            let names = opened.into_iter().flat_map(names).take(limits::PROGRAMS).filter(is_stray);
            found.extend(names.map(|name| dir.join(name)).filter(|path| !self.known.contains(path)));
        }
        found.sort();
        found.iter().for_each(|path| self.expect(path));
        let first = found.first().filter(|first| self.known.contains(*first))?;
        let more = if found.len() > 1 { format!(" and {} more", found.len() - 1) } else { String::new() };
        Some(format!(
            "{}{more} will not be on the host: what is written there ends with the sandbox; write to the workspace, \
            or make it on the host first and add `{}`",
            first.display(),
            flag("--rw", first)
        ))
    }
}
