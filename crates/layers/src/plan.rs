//! Decides which changes an apply writes. The list, the diff and the apply all take them from here, and no flag
//! alters the choice: `force` and `overwrite` only decide whether the apply goes ahead.

use std::ops::Range;

use sandboxd_protocol::changes::Skipped;

use crate::entry::{self, Entry};
use crate::git::repository::{Kind, Repository};
use crate::limits::MAX_NOTES;
use crate::path::{RelPath, Selection};
use crate::sensitive;

/// The entries are in their order.
pub struct Plan<'a> {
    pub taken: Vec<&'a Entry>,
    /// What stays in the sandbox. What is neither here nor taken is dropped from it.
    pub remaining: Vec<&'a Entry>,
    /// What was asked for and is not taken.
    pub skipped: Vec<Skipped>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Disposition {
    Unselected,
    Taken,
    /// The host's version stays, and the sandbox sees it again.
    Dropped,
    /// The host's version stays, and so does the sandbox's.
    Left,
}

impl<'a> Plan<'a> {
    pub fn new(entries: &'a [Entry], repositories: &[Repository], selection: &Selection) -> Self {
        let disposition =
            |entry: &Entry| if selection.contains(&entry.path) { Disposition::Taken } else { Disposition::Unselected };
        let mut planner =
            Planner { entries, dispositions: entries.iter().map(disposition).collect(), skipped: Vec::new(), more: 0 };
        repositories.iter().for_each(|repository| planner.take_what_refs_need(repository));
        for index in
            planner.above(|disposition| disposition == Disposition::Taken, |entry| entry.is_dir() && !entry.was_dir())
        {
            planner.dispositions[index] = Disposition::Taken;
        }
        repositories.iter().for_each(|repository| planner.protect(repository));
        planner.skip_refreshed_indexes(selection);
        planner.keep_directories();
        planner.skip_special_files();

        let Planner { dispositions, mut skipped, more, .. } = planner;
        if more > 0 {
            skipped.push(Skipped { path: ".".into(), reason: format!("{more} more paths"), withheld: true });
        }
        let those = |wanted: &[Disposition]| {
            entries
                .iter()
                .zip(&dispositions)
                .filter(|(_, disposition)| wanted.contains(disposition))
                .map(|(entry, _)| entry)
                .collect()
        };
        Self {
            taken: those(&[Disposition::Taken]),
            remaining: those(&[Disposition::Unselected, Disposition::Left]),
            skipped,
        }
    }
}

struct Planner<'a> {
    entries: &'a [Entry],
    dispositions: Vec<Disposition>,
    skipped: Vec<Skipped>,
    /// Notes that `skipped` had no room for.
    more: usize,
}

impl Planner<'_> {
    /// A ref, a reflog or an index is broken without its objects, and a reftable without all of its files.
    fn take_what_refs_need(&mut self, repository: &Repository) {
        let entries = self.entries;
        let is_taken = |dispositions: &[Disposition], mut range: Range<usize>| {
            range.any(|index| dispositions[index] == Disposition::Taken && !entries[index].sensitive)
        };
        if is_taken(&self.dispositions, entry::range(entries, &repository.path)) {
            self.dispositions[repository.part(entries, "objects")].fill(Disposition::Taken);
        }
        if is_taken(&self.dispositions, repository.part(entries, "reftable")) {
            self.dispositions[repository.part(entries, "reftable")].fill(Disposition::Taken);
        }
    }

    /// The host's commits may need any of its objects, and only git can tell which.
    fn protect(&mut self, repository: &Repository) {
        let (entries, path) = (self.entries, &repository.path);
        if repository.kind == Kind::New || repository.was_empty(entries) {
            return;
        }
        if repository.is_removed(entries) {
            let reason = match repository.kind {
                Kind::HostWorktree => "an apply never removes a linked worktree; `git worktree prune` on the host does",
                _ => "an apply never removes a repository; if that is meant, remove it on the host",
            };
            self.withhold(entry::range(entries, path), removes, path, reason);
        }
        if repository.kind == Kind::Host {
            let reason = "an apply adds objects, but deletes and replaces none, and takes none of git's caches; \
                `git gc` on the host tidies up";
            let is_withheld = |entry: &Entry| entry.old.is_some() || is_git_cache(entry);
            self.withhold(repository.part(entries, "objects"), is_withheld, &path.join(b"objects"), reason);
        }
    }

    /// `git status` rewrites the index, so running it on both sides would otherwise be a conflict.
    fn skip_refreshed_indexes(&mut self, selection: &Selection) {
        let entries = self.entries;
        for (index, entry) in entries.iter().enumerate().filter(|(_, it)| it.conflict && it.path.name() == b"index") {
            let git = entry.path.parent();
            if sensitive::git_directory(&entry.path).is_some_and(|found| found == git)
                && entry::range(entries, &git).len() == 1
                && !selection.reaches_into(&entry.path, &entry.path)
            {
                let reason = "the host's git rewrote its index too, and nothing else in the repository changed";
                self.withhold(index..index + 1, |_| true, &entry.path, reason);
            }
        }
    }

    /// A directory cannot go while something in it stays.
    fn keep_directories(&mut self) {
        let entries = self.entries;
        let is_withheld = |disposition| matches!(disposition, Disposition::Dropped | Disposition::Left);
        for index in self.above(is_withheld, |entry| entry.was_dir() && !entry.is_dir()) {
            match (self.dispositions[index], entries[index].applied()) {
                (Disposition::Taken, None) => self.dispositions[index] = Disposition::Dropped,
                (Disposition::Taken, Some(_)) => {
                    let reason = "the host has a repository in its place; move that away, and apply with `overwrite`";
                    self.withhold(index..index + 1, |_| true, &entries[index].path, reason);
                }
                _ => {}
            }
        }
    }

    fn skip_special_files(&mut self) {
        for (index, entry) in self.entries.iter().enumerate() {
            if let Some(new) =
                entry.new.filter(|new| new.is_special() && self.dispositions[index] == Disposition::Taken)
            {
                self.note(&entry.path, &format!("a {} is never applied", new.kind));
                // What it replaced is still deleted.
                if entry.old.is_none() {
                    self.dispositions[index] = Disposition::Dropped;
                }
            }
        }
    }

    /// Holds back the taken entries in `range` that pass `which`, with one note for them all.
    fn withhold(&mut self, range: Range<usize>, which: fn(&Entry) -> bool, path: &RelPath, reason: &str) {
        let mut any = false;
        for index in range {
            let entry = &self.entries[index];
            if self.dispositions[index] != Disposition::Taken || !which(entry) {
                continue;
            }
            any = true;
            // What the sandbox put in the place of the host's file or directory is work of its own.
            self.dispositions[index] =
                if removes(entry) && entry.applied().is_some() { Disposition::Left } else { Disposition::Dropped };
            if entry.is_dir() && !entry.was_dir() {
                self.dispositions[entry::range(self.entries, &entry.path)].fill(Disposition::Left);
            }
        }
        if any {
            self.note(path, reason);
        }
    }

    fn note(&mut self, path: &RelPath, reason: &str) {
        if self.skipped.len() < MAX_NOTES {
            self.skipped.push(Skipped { path: path.lossy_or_dot(), reason: reason.into(), withheld: true });
        } else {
            self.more += 1;
        }
    }

    fn above(&self, below: impl Fn(Disposition) -> bool, needed: fn(&Entry) -> bool) -> Vec<usize> {
        entry::directories_above(self.entries, |index| below(self.dispositions[index]), needed)
    }
}

/// A commit-graph, a multi-pack index or a bitmap. Git believes these over the objects themselves when it decides what
/// to prune, and works without them.
fn is_git_cache(entry: &Entry) -> bool {
    let is_cache = |name: &[u8]| {
        name.starts_with(b"commit-graph") || name.starts_with(b"multi-pack-index") || name.ends_with(b".bitmap")
    };
    !entry.is_dir() && (is_cache(entry.path.name()) || is_cache(entry.path.parent().name()))
}

/// Whether the host's file is deleted, or replaced by one of another type.
fn removes(entry: &Entry) -> bool {
    entry.old.is_some_and(|old| entry.applied().is_none_or(|new| new.kind != old.kind))
}
