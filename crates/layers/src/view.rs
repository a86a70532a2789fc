//! The workspace as it would be with some of the changes applied. It only reads, and follows no link.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};

use rustix::io::Errno;
use sandboxd_protocol::files::FileType;

use crate::entry::{Entry, Trees};
use crate::path::RelPath;
use crate::tree::Node;

/// The changes that lie over the host's files, sorted by path.
#[derive(Clone, Copy)]
pub struct View<'a>(pub &'a [&'a Entry]);

impl<'a> View<'a> {
    pub const HOST: Self = Self(&[]);

    pub fn change(self, path: &RelPath) -> Option<&'a Entry> {
        self.0.binary_search_by(|entry| entry.path.cmp(path)).ok().map(|index| self.0[index])
    }

    /// The changes at and beneath a path.
    pub fn changes_within(self, path: &RelPath) -> &'a [&'a Entry] {
        &self.0[path.range_in(self.0, |entry| &entry.path)]
    }

    pub fn node(self, trees: &mut Trees, path: &RelPath) -> io::Result<Option<Node>> {
        self.change(path).map_or_else(|| trees.host.node(path), |entry| Ok(entry.applied()))
    }

    /// `None` unless there is a regular file.
    pub fn open(self, trees: &mut Trees, path: &RelPath) -> io::Result<Option<File>> {
        if self.node(trees, path)?.is_none_or(|node| node.kind != FileType::File) {
            return Ok(None);
        }
        let (tree, path) = match self.change(path) {
            Some(entry) => trees.of(entry),
            None => (&mut trees.host, path),
        };
        tree.file(path).map(Some)
    }

    /// As [`Self::open`] and [`read_within`].
    pub fn read(self, trees: &mut Trees, path: &RelPath, budget: &mut u64) -> io::Result<Option<Vec<u8>>> {
        self.open(trees, path)?.map(|file| read_within(&file, budget)).transpose()
    }

    /// All that is beneath a directory, at any depth, but for directories.
    pub fn files(self, trees: &mut Trees, top: &RelPath) -> io::Result<BTreeSet<RelPath>> {
        let (mut files, mut waiting) = (BTreeSet::new(), vec![top.clone()]);
        while let Some(directory) = waiting.pop() {
            for path in trees.host.names(&directory)?.iter().map(|name| directory.join(name)) {
                match trees.host.node(&path)? {
                    Some(node) if node.is_dir() => waiting.push(path),
                    Some(_) if self.change(&path).is_none() => drop(files.insert(path)),
                    _ => {}
                }
            }
        }
        let is_file = |entry: &&&Entry| entry.path != *top && entry.applied().is_some_and(|new| !new.is_dir());
        files.extend(self.changes_within(top).iter().filter(is_file).map(|entry| entry.path.clone()));
        Ok(files)
    }
}

/// Reads a file and subtracts its size from `budget`. Fails with `EFBIG` if the file is larger than that.
pub fn read_within(file: &File, budget: &mut u64) -> io::Result<Vec<u8>> {
    let size = file.metadata()?.len();
    *budget = budget.checked_sub(size).ok_or(Errno::FBIG)?;
    let mut content = Vec::new();
    content.try_reserve_exact(size as usize)?;
    file.take(size).read_to_end(&mut content)?;
    Ok(content)
}
