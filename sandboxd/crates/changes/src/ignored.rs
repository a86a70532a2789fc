//! Which changed paths git ignores. It reads the rules itself, and never runs git.
//!
//! A new file is held against the sandbox's rules. A change to a file of the host's is held against the host's
//! rules, so that the sandbox cannot take it out of the review by editing `.gitignore`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Instant;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use sandboxd_protocol::files::FileType;

use crate::limits::{IGNORE_TIME, MAX_IGNORE_BYTES};
use crate::path::RelPath;
use crate::scan::{self, Entry, Trees};
use crate::tree::Tree;

/// Answers cheaply when asked in the entries' order.
pub struct Ignored<'a> {
    entries: &'a [Entry],
    host: Side,
    sandbox: Side,
    deadline: Instant,
}

impl<'a> Ignored<'a> {
    pub fn new(entries: &'a [Entry]) -> Self {
        Self { entries, host: Side::default(), sandbox: Side::default(), deadline: Instant::now() + IGNORE_TIME }
    }

    /// The highest ignored path at or above an entry.
    pub fn group(&mut self, entry: &Entry, trees: &mut Trees) -> Option<RelPath> {
        if Instant::now() > self.deadline {
            None
        } else if entry.old.is_some() {
            self.host.group(&entry.path, entry.was_dir(), &[], trees)
        } else {
            self.sandbox.group(&entry.path, entry.is_dir(), self.entries, trees)
        }
    }
}

#[derive(Default)]
struct Side {
    /// The directories from the top down to the last path, with their rules.
    rules: Vec<(RelPath, Gitignore)>,
    last_group: Option<RelPath>,
    bytes_read: u64,
}

impl Side {
    fn group(&mut self, path: &RelPath, is_dir: bool, changes: &[Entry], trees: &mut Trees) -> Option<RelPath> {
        if self.last_group.as_ref().is_some_and(|group| path.is_within(group)) {
            return self.last_group.clone();
        }
        self.rules.retain(|(directory, _)| path != directory && path.is_within(directory));
        for prefix in path.prefixes().skip(self.rules.len().saturating_sub(1)) {
            let parent = prefix.parent();
            if self.rules.last().is_none_or(|(directory, _)| *directory != parent) {
                let rules = self.load(&parent, changes, trees);
                self.rules.push((parent, rules));
            }
            let bytes = prefix.bytes();
            let verdict = self.rules.iter().rev().find_map(|(directory, rules)| {
                let inside = &bytes[if directory.is_top() { 0 } else { directory.len() + 1 }..];
                let found = rules.matched(OsStr::from_bytes(inside), is_dir || prefix != *path);
                (!found.is_none()).then(|| found.is_ignore())
            });
            if verdict == Some(true) {
                self.last_group = Some(prefix);
                return self.last_group.clone();
            }
        }
        None
    }

    /// Rules that cannot be read or parsed ignore nothing, so that more is shown rather than less.
    fn load(&mut self, directory: &RelPath, changes: &[Entry], trees: &mut Trees) -> Gitignore {
        let exclude = directory.join(b".git").join(b"info").join(b"exclude");
        let exclude = self.read(&mut trees.host, &exclude);
        let path = directory.join(b".gitignore");
        let own = match scan::position(changes, &path) {
            Some(index) => {
                let (tree, path) = trees.of(&changes[index]);
                self.read(tree, path)
            }
            None => self.read(&mut trees.host, &path),
        };
        let mut builder = GitignoreBuilder::new(".");
        for line in exclude.iter().chain(&own).flat_map(|text| text.lines()) {
            let _ = builder.add_line(None, line);
        }
        builder.build().unwrap_or_else(|_| Gitignore::empty())
    }

    fn read(&mut self, tree: &mut Tree, path: &RelPath) -> Option<String> {
        let node = tree.node(path).ok()??;
        if node.kind != FileType::File || node.size > MAX_IGNORE_BYTES - self.bytes_read {
            return None;
        }
        self.bytes_read += node.size;
        Some(String::from_utf8_lossy(&tree.content(path, &node).ok()?).into_owned())
    }
}
