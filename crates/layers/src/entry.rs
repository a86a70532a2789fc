//! One difference between the sandbox's workspace and the host's, and searches in a list of them that is sorted by path.

use std::ops::Range;

use sandboxd_protocol::files::FileType;

use crate::limits::MAX_OPEN_SAVED;
use crate::path::RelPath;
use crate::tree::{Node, Tree};

/// One path at which the sandbox and the host differ.
#[derive(Debug, Clone)]
pub struct Entry {
    pub path: RelPath,
    /// What the host has.
    pub old: Option<Node>,
    /// What the sandbox sees.
    pub new: Option<Node>,
    /// Where on the host `new` is, if a renamed directory shows it.
    pub source: Option<RelPath>,
    /// Where `new` is, if a saved layer has it. With neither, it is at `path` in the upper directory.
    pub saved: Option<Place>,
    /// The content of `new`, if it is not the sandbox's but made by the apply itself.
    pub made: Option<Box<[u8]>>,
    /// A directory's own change follows from those beneath it.
    pub implied: bool,
    pub conflict: bool,
    pub sensitive: bool,
}

impl Entry {
    pub fn new(path: RelPath, old: Option<Node>, new: Option<Node>) -> Self {
        Self {
            path,
            old,
            new,
            source: None,
            saved: None,
            made: None,
            implied: false,
            conflict: false,
            sensitive: false,
        }
    }

    pub fn made(path: RelPath, old: Option<Node>, new: Node, content: Vec<u8>) -> Self {
        Self { made: Some(content.into()), ..Self::new(path, old, Some(new)) }
    }

    /// Where in the copy's layers `new` is, unless it has a `source`.
    pub fn place(&self) -> Place {
        self.saved.clone().unwrap_or_else(|| Place::upper(&self.path))
    }

    /// What an apply leaves on the host.
    pub fn applied(&self) -> Option<Node> {
        self.new.filter(|node| !node.is_special())
    }

    /// A new FIFO or socket is no change.
    pub fn is_change(&self) -> bool {
        self.old.is_some() || self.applied().is_some()
    }

    /// Whether it is a change of its own.
    pub fn counts(&self) -> bool {
        !self.implied && self.is_change()
    }

    /// Whether `new` is a regular file in one of the copy's layers.
    pub fn is_own_file(&self) -> bool {
        self.source.is_none() && self.new.is_some_and(|new| new.kind == FileType::File)
    }

    pub fn was_dir(&self) -> bool {
        self.old.is_some_and(|node| node.is_dir())
    }

    pub fn is_dir(&self) -> bool {
        self.new.is_some_and(|node| node.is_dir())
    }
}

/// A path in one of the copy's layers. Layer 0 is the upper directory, and the saved ones follow, top first.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Place {
    pub layer: usize,
    pub path: RelPath,
}

impl Place {
    pub fn upper(path: &RelPath) -> Self {
        Self { layer: 0, path: path.clone() }
    }
}

/// The directory trees that hold the entries' content.
pub struct Trees {
    pub host: Tree,
    pub upper: Tree,
    pub saved: Vec<Tree>,
}

impl Trees {
    /// Where the sandbox's version of an entry is.
    pub fn of<'a>(&mut self, entry: &'a Entry) -> (&mut Tree, &'a RelPath) {
        match (&entry.source, &entry.saved) {
            (Some(source), _) => (&mut self.host, source),
            (None, Some(place)) => (self.layer(place.layer), &place.path),
            (None, None) => (&mut self.upper, &entry.path),
        }
    }

    /// How many layers the copy has, with the upper directory.
    pub fn layers(&self) -> usize {
        self.saved.len() + 1
    }

    /// The tree of a [`Place`].
    pub fn layer(&mut self, layer: usize) -> &mut Tree {
        let Some(index) = layer.checked_sub(1) else { return &mut self.upper };
        if self.saved.iter().map(Tree::depth).sum::<usize>() > MAX_OPEN_SAVED + self.saved[index].depth() {
            self.saved.iter_mut().for_each(Tree::close);
        }
        &mut self.saved[index]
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
