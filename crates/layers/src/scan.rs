//! Compares what the sandbox sees with the host's workspace, reading the upper directory as the kernel does.
//!
//! A host directory is read only if the sandbox deleted, replaced or renamed it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};

use sandboxd_protocol::error::Context;
use sandboxd_protocol::files::FileType;
use sandboxd_protocol::{Error, Result};

use crate::entry::{Entry, Trees, range};
use crate::git::repository::{self, Repository};
use crate::layer::{Layer, UPPER};
use crate::limits::{MAX_DEPTH, MAX_ENTRIES, MAX_PATH_BYTES};
use crate::overlay_xattrs::{ReadXattrs, read_xattrs};
use crate::path::{RelPath, Selection};
use crate::tree::{Access, Tree, is_gone};
use crate::{Workspace, baseline, sensitive};

/// The differences, sorted by path, and the trees that hold their content.
pub struct Scan {
    pub entries: Vec<Entry>,
    /// The git directories that entries lie in.
    pub repositories: Vec<Repository>,
    pub trees: Trees,
}

impl Scan {
    /// Also notes in the layer's baseline what the host has at each changed path.
    pub fn new(layer: &Layer, workspace: Workspace<'_>) -> Result<Self> {
        let trees = Trees {
            host: Tree::open(workspace.directory, ".", Access::AsIs).step("open the workspace")?,
            upper: Tree::open(&layer.directory, UPPER, Access::Read).step("open the sandbox's changes")?,
        };
        let top = Visit { path: RelPath::default(), lower: Some(RelPath::default()) };
        let scan = Self { entries: Vec::new(), repositories: Vec::new(), trees };
        let mut walk = Walk { scan, waiting: vec![top], xattrs: workspace.xattrs, names: 0, bytes: 0 };
        while let Some(visit) = walk.waiting.pop() {
            walk.directory(&visit)?;
        }
        let mut scan = walk.scan;
        scan.entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        baseline::find_conflicts(layer, &mut scan.entries, &mut scan.trees, workspace.xattrs)?;
        scan.repositories = repository::find(&scan.entries, &mut scan.trees.host);
        repository::clear_conflicts(&scan.repositories, &mut scan.entries);
        sensitive::mark(&mut scan.entries, &scan.repositories, &mut scan.trees.host, workspace.protect);
        for index in 1..scan.entries.len() {
            let [entry, next] = &mut scan.entries[index - 1..=index] else { continue };
            entry.implied = entry.old.is_some() != entry.new.is_some()
                && next.path.is_within(&entry.path)
                && (next.old.is_some() || next.applied().is_some())
                && (next.conflict || !entry.conflict)
                // That anyone may write in a new directory does not follow from its files.
                && entry.new.is_none_or(|new| new.mode & 0o002 == 0);
        }
        Ok(scan)
    }

    /// A named path with no change is an error, for it may be misspelt.
    pub fn check_named(&self, selection: &Selection) -> Result<()> {
        match selection.paths().find(|path| !path.is_top() && range(&self.entries, path).is_empty()) {
            Some(path) => Err(Error::not_found(format!("no change at {path}; `sbx diff --stat` lists the changes"))),
            None => Ok(()),
        }
    }
}

/// A path that is a directory on either side.
struct Visit {
    path: RelPath,
    /// The host directory that shows through it in the sandbox.
    lower: Option<RelPath>,
}

struct Walk<'a> {
    scan: Scan,
    waiting: Vec<Visit>,
    xattrs: &'a ReadXattrs<'a>,
    names: usize,
    bytes: usize,
}

impl Walk<'_> {
    fn directory(&mut self, visit: &Visit) -> Result<()> {
        let mut upper_directories = Vec::new();
        for name in self.names(visit).step_with(|| format!("list {}", visit.path))? {
            let path = visit.path.join(&name);
            let lower = visit.lower.as_ref().map(|lower| lower.join(&name));
            self.count(&path, lower.as_ref())?;
            let entry = self.entry(&path, lower.as_ref()).step_with(|| format!("look at {path}"))?;
            if entry.is_dir() && entry.source.is_none() {
                upper_directories.push(entry);
                continue;
            }
            if entry.is_dir() || entry.was_dir() {
                self.waiting.push(Visit { path, lower: entry.source.clone().filter(|_| entry.is_dir()) });
            }
            self.keep_if_changed(entry)?;
        }
        let paths: Vec<_> = upper_directories.iter().map(|entry| &entry.path).collect();
        let xattrs = read_xattrs(&mut self.scan.trees.upper, &paths, self.xattrs)?;
        for (mut entry, xattrs) in upper_directories.into_iter().zip(xattrs) {
            let lower = crate::overlay_xattrs::lower(&xattrs, visit.lower.as_ref(), entry.path.name());
            if let Some(lower) = lower.as_ref().filter(|lower| xattrs.redirect.is_some() && **lower != entry.path) {
                // The host has moved or deleted a directory that the sandbox renamed.
                entry.conflict = self.scan.trees.host.find(lower).step_with(|| format!("open {lower}"))?.is_none();
            }
            self.waiting.push(Visit { path: entry.path.clone(), lower });
            self.keep_if_changed(entry)?;
        }
        Ok(())
    }

    /// The names at which the two sides may differ.
    fn names(&mut self, visit: &Visit) -> io::Result<BTreeSet<Vec<u8>>> {
        let Trees { host, upper } = &mut self.scan.trees;
        let mut names = BTreeSet::from_iter(upper.names(&visit.path)?);
        if visit.lower.as_ref() != Some(&visit.path) {
            for directory in visit.lower.iter().chain([&visit.path]) {
                names.extend(host.names(directory)?);
            }
        }
        Ok(names)
    }

    fn entry(&mut self, path: &RelPath, lower: Option<&RelPath>) -> io::Result<Entry> {
        let Trees { host, upper } = &mut self.scan.trees;
        let (new, source) = match (upper.node(path)?, lower) {
            (None, Some(lower)) => (host.node(lower)?, Some(lower.clone())),
            (node, _) => (node, None),
        };
        let (old, new) = (host.node(path)?, new.filter(|node| !node.whiteout));
        let source = source.filter(|_| new.is_some());
        Ok(Entry { source, ..Entry::new(path.clone(), old, new) })
    }

    fn keep_if_changed(&mut self, entry: Entry) -> Result<()> {
        let same = match self.is_same(&entry) {
            Err(cause) if is_gone(&cause) || cause.kind() == io::ErrorKind::PermissionDenied => false,
            same => same.step_with(|| format!("compare {}", entry.path))?,
        };
        if !same {
            self.scan.entries.push(entry);
        }
        Ok(())
    }

    fn is_same(&mut self, entry: &Entry) -> io::Result<bool> {
        let (Some(old), Some(new)) = (entry.old, entry.new) else { return Ok(entry.old == entry.new) };
        let trees = &mut self.scan.trees;
        Ok(match new.kind {
            _ if old.kind != new.kind => false,
            FileType::Directory => old.mode == new.mode,
            FileType::Symlink => {
                let (tree, path) = trees.of(entry);
                tree.target(path)? == trees.host.target(&entry.path)?
            }
            FileType::File if (old.mode, old.size) != (new.mode, new.size) => false,
            FileType::File => {
                let (tree, path) = trees.of(entry);
                same_content(&tree.file(path)?, &trees.host.file(&entry.path)?)?
            }
            FileType::Fifo | FileType::Socket | FileType::Device => true,
        })
    }

    fn count(&mut self, path: &RelPath, lower: Option<&RelPath>) -> Result<()> {
        self.names += 1;
        self.bytes += path.len().max(lower.map_or(0, RelPath::len));
        let excess = if path.names().count() > MAX_DEPTH {
            format!("are more than {MAX_DEPTH} directories deep")
        } else if self.names > MAX_ENTRIES || self.bytes > MAX_PATH_BYTES {
            format!("have more than {MAX_ENTRIES} paths, or {} MiB of them", MAX_PATH_BYTES >> 20)
        } else {
            return Ok(());
        };
        let top = path.prefixes().next().unwrap_or_default();
        Err(Error::limit(format!("the changes {excess}, under {top}; remove some in the sandbox, or discard them all")))
    }
}

pub fn same_content(one: &File, other: &File) -> io::Result<bool> {
    let (mut left, mut right) = (Vec::new(), Vec::new());
    loop {
        left.clear();
        right.clear();
        one.take(128 << 10).read_to_end(&mut left)?;
        other.take(128 << 10).read_to_end(&mut right)?;
        if left != right || left.is_empty() {
            return Ok(left == right);
        }
    }
}
