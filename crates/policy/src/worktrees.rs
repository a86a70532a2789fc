//! Finds the git worktrees of the repositories that a sandbox can change, and which of them it cannot see.
//!
//! A repository's list of worktrees is the sandbox's to write, so an entry counts only if the host has a worktree of
//! that name there. This reads the host's files and can block. It writes nothing, and follows no `.git` file, and no
//! link that a command could have made.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use sandbox_core::plan::{InsidePath, is_reserved};
use sandboxd_layers::parse_gitfile;

use crate::limits;
use crate::paths::{self, is_dir, kind, normalise, read_line, subdirectories};
use crate::view::{Rule, View};

/// The files whose coming or going can change the result of a search. Any new directory can too.
pub const FILES: [&str; 4] = ["HEAD", "gitdir", "commondir", "locked"];

#[derive(Debug, Clone, Default)]
pub struct Worktrees {
    /// Worktrees that git in the sandbox would take for deleted, and where a placeholder can be made.
    pub unseen: BTreeSet<InsidePath>,
    /// Worktrees that the sandbox cannot see, and that can have no placeholder.
    pub covered: BTreeSet<PathBuf>,
    /// The entries in `.git/worktrees` that are locked, and whose worktrees were not looked at.
    pub locked: BTreeSet<PathBuf>,
    /// Whether the search stopped at [`limits::WORKTREE_DIRECTORIES`] or [`limits::WORKTREE_SEARCH_TIME`].
    pub is_incomplete: bool,
}

/// `watch` is given each directory before it is read.
///
/// A worktree on a remote filesystem is meant to be locked, so the host is not asked about those that were locked at
/// the first search: pass that search's `locked`, or `None` to make it. Any other lock may be the one that
/// `git worktree add` holds while it makes the worktree, which a placeholder would get in the way of.
pub fn search(
    view: &View,
    locked: Option<&BTreeSet<PathBuf>>,
    watch: &mut dyn FnMut(rustix::io::Result<OwnedFd>),
) -> Worktrees {
    let stop_at = processor_time() + limits::WORKTREE_SEARCH_TIME;
    let mut search = Search { view, locked, watch, stop_at, directories: 0, found: Worktrees::default() };
    for grant in view.grants.iter().filter(|grant| grant.kind.is_writable() && !grant.is_system) {
        search.grant(&grant.path);
    }
    view.writable_mounts().for_each(|top| search.grant(top));
    search.found
}

struct Search<'a> {
    view: &'a View,
    locked: Option<&'a BTreeSet<PathBuf>>,
    watch: &'a mut dyn FnMut(rustix::io::Result<OwnedFd>),
    stop_at: Duration,
    directories: usize,
    found: Worktrees,
}

impl Search<'_> {
    /// Looks for repositories at `top` and one level below it, or two levels if it is not a repository itself.
    /// Each start waits for this, so it does not walk the whole tree.
    fn grant(&mut self, top: &Path) {
        if !self.enter(top) {
            return;
        }
        let is_repository = self.project(top);
        let mut listings = limits::LISTINGS_IN_A_GRANT;
        for dir in subdirectories(top).filter(|dir| !dir.ends_with(".git")) {
            if self.project(&dir) || is_repository || listings == 0 || !self.enter(&dir) {
                continue;
            }
            listings -= 1;
            subdirectories(&dir).take(limits::LISTINGS_IN_A_GRANT).for_each(|below| _ = self.project(&below));
        }
    }

    /// Searches the repository in `dir`, or that `dir` is. Returns whether there is one.
    fn project(&mut self, dir: &Path) -> bool {
        let git_dir = match kind(&dir.join(".git")) {
            Ok(FileType::Directory) => dir.join(".git"),
            // A `.git` file is not followed: the repository that it names is a grant of its own, or is found by this
            // search anyway.
            Ok(_) => return true,
            Err(_) if exists(&dir.join("HEAD")) && is_dir(&dir.join("objects")) => dir.to_owned(),
            Err(_) => return false,
        };
        self.repository(git_dir);
        true
    }

    /// Searches a repository and its submodules. A submodule's name may have slashes in it.
    fn repository(&mut self, git_dir: PathBuf) {
        let mut waiting = vec![git_dir];
        while let Some(dir) = waiting.pop().filter(|dir| self.enter(dir)) {
            if !exists(&dir.join("HEAD")) {
                waiting.extend(subdirectories(&dir).take(limits::WORKTREE_DIRECTORIES.saturating_sub(waiting.len())));
                continue;
            }
            let worktrees = dir.join("worktrees");
            let entries = (is_dir(&worktrees) && self.enter(&worktrees)).then(|| subdirectories(&worktrees));
            waiting.extend(Some(dir.join("modules")).filter(|modules| is_dir(modules)));
            for entry in entries.into_iter().flatten() {
                if self.enter(&entry) {
                    waiting.extend(Some(entry.join("modules")).filter(|modules| is_dir(modules)));
                    self.worktree(entry);
                }
            }
        }
    }

    fn worktree(&mut self, entry: PathBuf) {
        let Some(line) = read_line(&entry.join("gitdir")) else { return };
        let pointer = normalise(&entry.join(OsStr::from_bytes(&line)));
        let Some(written) = pointer.parent().filter(|_| pointer.ends_with(".git")) else { return };
        let is_locked = self.locked.is_none_or(|locked| locked.contains(&entry)) && exists(&entry.join("locked"));
        let mut candidates = BTreeSet::from([written.to_owned()]);
        if is_locked {
            self.found.locked.insert(entry);
        } else {
            let is_trusted = |at: &Path| !self.view.can_make(at) && !is_reserved(at);
            let Ok((resolved, _)) = paths::walk_trusting(written, is_trusted) else { return };
            let pointer = resolved.join(".git");
            // The sandbox must not learn whether there is a worktree behind a link that it could have made, or in the
            // host's /proc.
            if is_reserved(&pointer) || kind(&pointer) == Err(Errno::LOOP) {
                self.found.covered.insert(written.to_owned());
                return;
            }
            // Only the last two names are compared: after `mv` of the repository the rest is stale, and `git worktree
            // repair` mends it.
            let name = Path::new("worktrees").join(entry.file_name().unwrap_or_default());
            let is_this_entry = |git_dir: &[u8]| Path::new(OsStr::from_bytes(git_dir)).ends_with(&name);
            if !read_line(&pointer).is_some_and(|line| parse_gitfile(&line).is_some_and(is_this_entry)) {
                return;
            }
            // The sandbox may or may not have a link that the written path goes through.
            candidates.insert(resolved);
        }
        for path in candidates {
            let pointer = path.join(".git");
            let is_shown = self.view.is_in_place(&pointer);
            let is_hidden = matches!(self.view.rule(&pointer), Rule::Cover(cover) if cover.kind.hides());
            match InsidePath::new(&path) {
                Ok(path) if !is_shown && !is_reserved(&pointer) => _ = self.found.unseen.insert(path),
                _ if is_locked || (is_shown && !is_hidden) => {}
                _ => _ = self.found.covered.insert(path),
            }
        }
    }

    /// Returns whether the search may go on.
    fn enter(&mut self, dir: &Path) -> bool {
        self.directories += 1;
        self.found.is_incomplete |= self.directories > limits::WORKTREE_DIRECTORIES || processor_time() > self.stop_at;
        if !self.found.is_incomplete {
            (self.watch)(paths::open_dir(dir));
        }
        !self.found.is_incomplete
    }
}

/// This thread's CPU time. Unlike the wall clock, it does not cut a search short when the machine stalls.
fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

fn exists(path: &Path) -> bool {
    kind(path).is_ok()
}
