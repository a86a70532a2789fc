//! Finds the git directories that changes lie in, by their content as git does: `.git`, a submodule's, a linked
//! worktree's, or a bare repository.

use std::ops::Range;

use super::gitfile::parse_gitfile;
use crate::entry::{self, Entry};
use crate::limits::MAX_LINK_FILE_BYTES;
use crate::path::RelPath;
use crate::tree::Tree;
use crate::view::{View, read_within};

pub struct Repository {
    /// The git directory.
    pub path: RelPath,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The host has it, with objects and refs.
    Host,
    /// The host has it for a linked worktree, with that one's `HEAD` and index.
    HostWorktree,
    /// The sandbox made it.
    New,
}

impl Repository {
    /// The entries at and beneath a name in it.
    pub fn part(&self, entries: &[Entry], name: &str) -> Range<usize> {
        entry::range(entries, &self.path.join(name.as_bytes()))
    }

    /// Those of the changes that say where work in a repository of the host's stands: its refs, reflogs, index, linked
    /// worktrees, and a merge or rebase that is under way. Git's own names for the last are mostly in capitals.
    pub fn state<'a>(&self, changes: View<'a>) -> impl Iterator<Item = &'a Entry> {
        const NAMES: [&str; 9] = [
            "index",
            "logs",
            "packed-refs",
            "rebase-apply",
            "rebase-merge",
            "refs",
            "reftable",
            "sequencer",
            "worktrees",
        ];
        let is_state = |name: &[u8]| {
            NAMES.iter().any(|known| known.as_bytes() == name)
                || name.starts_with(b"sharedindex.")
                || name.iter().all(|byte| byte.is_ascii_uppercase() || *byte == b'_')
        };
        let (depth, is_hosts) = (self.path.names().count(), self.kind == Kind::Host);
        let within = changes.changes_within(&self.path).iter().copied();
        // `git gc` lists the refs there, for servers.
        let listing = self.path.join(b"info").join(b"refs");
        within.filter(move |it| is_hosts && (it.path == listing || it.path.names().nth(depth).is_some_and(is_state)))
    }

    /// Whether the sandbox has taken away one of the things that make it a git directory.
    pub fn is_removed(&self, entries: &[Entry]) -> bool {
        let is_gone = |name: &&str| {
            let entry = entry::position(entries, &self.path.join(name.as_bytes())).map(|index| &entries[index]);
            entry.is_some_and(|entry| entry.old.map(|old| old.kind) != entry.new.map(|new| new.kind))
        };
        self.kind != Kind::New && self.kind.needs().iter().any(is_gone)
    }

    /// Whether the sandbox has removed its object store, and there was nothing in that.
    pub fn was_empty(&self, entries: &[Entry]) -> bool {
        let objects = &entries[self.part(entries, "objects")];
        objects.first().is_some_and(|first| first.path == self.path.join(b"objects"))
            && objects.iter().all(|entry| entry.was_dir() && entry.new.is_none())
    }
}

impl Kind {
    fn needs(self) -> &'static [&'static str] {
        if self == Self::HostWorktree { &["HEAD", "commondir"] } else { &["HEAD", "objects", "refs"] }
    }
}

/// Sorted by path, so one comes before those inside it.
pub fn find(entries: &[Entry], host: &mut Tree) -> Vec<Repository> {
    let (mut found, mut last) = (Vec::new(), None::<RelPath>);
    for parent in entries.iter().map(|entry| entry.path.parent()) {
        if last.as_ref() == Some(&parent) {
            continue;
        }
        for path in [RelPath::default()].into_iter().chain(parent.prefixes()) {
            if last.as_ref().is_none_or(|last| !last.is_within(&path)) {
                found.extend(identify(&path, entries, host).map(|kind| Repository { path, kind }));
            }
        }
        last = Some(parent);
    }
    found
}

/// The host's git directory for the work tree at `top`, if that is one and a relative path leads there.
pub fn git_directory_of(host: &mut Tree, top: &RelPath) -> Option<RelPath> {
    let git = top.join(b".git");
    if host.node(&git).ok()??.is_dir() {
        return Some(git);
    }
    let text = read_within(&host.file(&git).ok()?, &mut { MAX_LINK_FILE_BYTES }).ok()?;
    top.resolve(parse_gitfile(&text).filter(|path| !path.starts_with(b"/"))?)
}

/// An object is named by its content, so adding one clashes with nothing, though the host's `git gc` may have removed
/// the same file or its directory.
pub fn clear_conflicts(repositories: &[Repository], entries: &mut [Entry]) {
    for repository in repositories.iter().filter(|repository| repository.kind == Kind::Host) {
        let objects = repository.part(entries, "objects");
        entries[objects].iter_mut().filter(|entry| entry.old.is_none()).for_each(|entry| entry.conflict = false);
    }
}

fn identify(directory: &RelPath, entries: &[Entry], host: &mut Tree) -> Option<Kind> {
    let mut on_host = |name: &&str| host.node(&directory.join(name.as_bytes())).is_ok_and(|node| node.is_some());
    let is_changed = |name: &&str| entry::position(entries, &directory.join(name.as_bytes())).is_some();
    if on_host(&"HEAD")
        && let Some(kind) = [Kind::Host, Kind::HostWorktree].into_iter().find(|it| it.needs().iter().all(&mut on_host))
    {
        return Some(kind);
    }
    let needs = Kind::New.needs();
    (needs.iter().any(is_changed) && needs.iter().all(|name| is_changed(name) || on_host(name))).then_some(Kind::New)
}
