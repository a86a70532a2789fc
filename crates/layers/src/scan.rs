//! Compares what the sandbox sees with the host's workspace, reading the upper directory as the kernel does.
//!
//! A host directory is read only if the sandbox deleted, replaced or renamed it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::AsFd;

use sandboxd_protocol::error::Context;
use sandboxd_protocol::files::FileType;
use sandboxd_protocol::{Error, Result};

use crate::git::repository::{self, Repository};
use crate::limits::{MAX_DEPTH, MAX_ENTRIES, MAX_PATH_BYTES, XATTRS_BATCH};
use crate::path::{RelPath, Selection};
use crate::tree::{Access, Node, Tree};
use crate::{Layer, OverlayXattrs, ReadXattrs, Workspace, baseline, sensitive, store};

/// One path at which the sandbox and the host differ.
#[derive(Debug)]
pub struct Entry {
    pub path: RelPath,
    /// What the host has.
    pub old: Option<Node>,
    /// What the sandbox sees.
    pub new: Option<Node>,
    /// Where on the host `new` is, if a renamed directory shows it. Otherwise it is in the upper directory.
    pub source: Option<RelPath>,
    /// The content of `new`, if it is not the sandbox's but made by the apply itself.
    pub made: Option<Box<[u8]>>,
    /// A directory's own change follows from those beneath it.
    pub implied: bool,
    pub conflict: bool,
    pub sensitive: bool,
}

impl Entry {
    fn new(path: RelPath, old: Option<Node>, new: Option<Node>) -> Self {
        Self { path, old, new, source: None, made: None, implied: false, conflict: false, sensitive: false }
    }

    pub fn made(path: RelPath, old: Option<Node>, new: Node, content: Vec<u8>) -> Self {
        Self { made: Some(content.into()), ..Self::new(path, old, Some(new)) }
    }

    /// What an apply leaves on the host.
    pub fn applied(&self) -> Option<Node> {
        self.new.filter(|node| !node.is_special())
    }

    /// Whether it counts as a change: a new FIFO or socket does not.
    pub fn counts(&self) -> bool {
        !self.implied && (self.old.is_some() || self.applied().is_some())
    }

    pub fn was_dir(&self) -> bool {
        self.old.is_some_and(|node| node.is_dir())
    }

    pub fn is_dir(&self) -> bool {
        self.new.is_some_and(|node| node.is_dir())
    }
}

/// The differences, sorted by path, and the trees that hold their content.
pub struct Scan {
    pub entries: Vec<Entry>,
    /// The git directories that entries lie in.
    pub repositories: Vec<Repository>,
    pub trees: Trees,
}

pub struct Trees {
    pub host: Tree,
    pub upper: Tree,
}

impl Trees {
    /// Where the sandbox's version of an entry is.
    pub fn of<'a>(&mut self, entry: &'a Entry) -> (&mut Tree, &'a RelPath) {
        match &entry.source {
            Some(source) => (&mut self.host, source),
            None => (&mut self.upper, &entry.path),
        }
    }
}

impl Scan {
    /// Also notes in the layer's baseline what the host has at each changed path.
    pub fn new(layer: &Layer, workspace: Workspace<'_>) -> Result<Self> {
        let trees = Trees {
            host: Tree::open(workspace.directory, ".", Access::AsIs).step("open the workspace")?,
            upper: Tree::open(&layer.directory, store::UPPER, Access::Read).step("open the sandbox's changes")?,
        };
        let top = Visit { path: RelPath::default(), lower: Some(RelPath::default()) };
        let scan = Self { entries: Vec::new(), repositories: Vec::new(), trees };
        let mut walk = Walk { scan, waiting: vec![top], xattrs: workspace.xattrs, names: 0, bytes: 0 };
        while let Some(visit) = walk.waiting.pop() {
            walk.directory(&visit)?;
        }
        let mut scan = walk.scan;
        scan.entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        baseline::find_conflicts(layer, &mut scan, workspace.xattrs)?;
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

pub fn position(entries: &[Entry], path: &RelPath) -> Option<usize> {
    entries.binary_search_by(|entry| entry.path.cmp(path)).ok()
}

/// The entries at and beneath a path.
pub fn range(entries: &[Entry], path: &RelPath) -> Range<usize> {
    path.range_in(entries, |entry| &entry.path)
}

pub fn count(entries: &[&Entry]) -> u64 {
    entries.iter().filter(|entry| entry.counts()).count() as u64
}

/// The entries that are not chosen, lie above one that is, and pass `needed`.
pub fn directories_above(entries: &[Entry], chosen: impl Fn(usize) -> bool, needed: fn(&Entry) -> bool) -> Vec<usize> {
    let mut next_chosen: Option<&Entry> = None;
    let mut above = Vec::new();
    for (index, entry) in entries.iter().enumerate().rev() {
        if chosen(index) {
            next_chosen = Some(entry);
        } else if needed(entry) && next_chosen.is_some_and(|below| below.path.is_within(&entry.path)) {
            above.push(index);
        }
    }
    above
}

/// The xattrs of files and directories in the upper directory.
pub fn read_xattrs(upper: &mut Tree, paths: &[&RelPath], read: &ReadXattrs<'_>) -> Result<Vec<OverlayXattrs>> {
    let mut xattrs = Vec::new();
    for batch in paths.chunks(XATTRS_BATCH) {
        // What a running sandbox has just removed has no xattrs.
        let open = |path: &&RelPath| match upper.lend(path) {
            Err(cause) if is_gone(&cause) => Ok(None),
            opened => opened.map(Some).step_with(|| format!("open {path} in the sandbox's changes")),
        };
        let files = batch.iter().map(open).collect::<Result<Vec<_>>>()?;
        let descriptors: Vec<_> = files.iter().flatten().map(|(_, file)| file.as_fd()).collect();
        let found = if descriptors.is_empty() { Ok(Vec::new()) } else { read(&descriptors) };
        let mut found = found.step("read the overlay's attributes")?.into_iter();
        for file in &files {
            let next = if file.is_some() { found.next() } else { Some(OverlayXattrs::default()) };
            xattrs.push(next.ok_or(io::ErrorKind::UnexpectedEof).step("read the overlay's attributes")?);
        }
    }
    Ok(xattrs)
}

/// Whether a file was removed or replaced after it was listed.
pub fn is_gone(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle)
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

fn same_content(one: &File, other: &File) -> io::Result<bool> {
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
