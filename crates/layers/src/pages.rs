//! Keeps the rest of a list or diff from one page to the next, so that a long one costs one scan.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::entry::{Entry, Trees};
use crate::limits::{PAGE_ENTRIES, PAGES_KEPT};
use crate::path::RelPath;
use crate::tree::{Node, Time, Tree};

/// The changes that are still to be shown.
#[derive(Default)]
pub struct Unread {
    pub entries: VecDeque<Entry>,
    /// How many there are on all pages.
    pub total: u64,
    /// The paths of those that only moved with their directory.
    pub renamed: BTreeSet<RelPath>,
    /// By the directory of each entry that shows through the upper directory, what that had nearest to it.
    above: BTreeMap<RelPath, Option<(u64, Time)>>,
}

/// A request without its cursor, and the base that it was answered on.
pub type Question = (serde_json::Value, Vec<String>);

/// The rest of the last answer, if that had more pages.
#[derive(Default)]
pub struct Pages(Mutex<Option<Kept>>);

struct Kept {
    question: Question,
    unread: Unread,
    expiry: Instant,
    is_expiry_taken: bool,
}

impl Unread {
    /// Those of `shown` from the cursor on.
    pub fn new(shown: &[&Entry], cursor: &RelPath, upper: &mut Tree) -> Self {
        let entries = VecDeque::from_iter(shown.iter().filter(|it| it.path >= *cursor).map(|it| (*it).clone()));
        let parents = BTreeSet::from_iter(entries.iter().filter(|it| shows_through(it)).map(|it| it.path.parent()));
        let above = parents.into_iter().filter_map(|path| nearest(upper, &path).ok().map(|it| (path, it))).collect();
        Self { entries, total: shown.len() as u64, renamed: BTreeSet::new(), above }
    }

    /// Whether both sides still have what the next page will say.
    pub fn is_current(&self, trees: &mut Trees) -> bool {
        let is_same = |then: Option<Node>, now: Option<Node>| {
            then == now || then.zip(now).is_some_and(|(then, now)| now.is_dir() && now.is_still(&then))
        };
        let mut check = |entry: &Entry| -> io::Result<bool> {
            // The sandbox may since have written over it, or removed or replaced a directory above it.
            if shows_through(entry) {
                let parent = entry.path.parent();
                if self.above.get(&parent) != Some(&nearest(&mut trees.upper, &parent)?)
                    || trees.upper.node(&entry.path)?.is_some()
                {
                    return Ok(false);
                }
            }
            let (tree, path) = trees.of(entry);
            let new = tree.node(path)?.filter(|node| !node.whiteout);
            Ok(is_same(entry.new, new) && is_same(entry.old, trees.host.node(&entry.path)?))
        };
        self.entries.iter().take(PAGE_ENTRIES).all(|entry| check(entry).unwrap_or(false))
    }
}

/// Whether what the sandbox has at this path is beneath the upper directory.
fn shows_through(entry: &Entry) -> bool {
    entry.source.is_some() || entry.saved.is_some()
}

/// The inode and the time of the last thing on the way down to `path`.
fn nearest(upper: &mut Tree, path: &RelPath) -> io::Result<Option<(u64, Time)>> {
    let mut last = None;
    for prefix in path.prefixes() {
        let Some(node) = upper.node(&prefix)? else { break };
        last = Some((node.inode, node.modified));
    }
    Ok(last)
}

impl Pages {
    /// Returns the cursor of the next page, if there is one.
    pub fn keep(&self, question: Question, unread: Unread) -> Option<String> {
        let next = unread.entries.front()?.path.clone();
        *self.lock() = Some(Kept { question, unread, expiry: Instant::now() + PAGES_KEPT, is_expiry_taken: false });
        Some(next.into())
    }

    /// What was kept, if it goes on at `cursor`.
    pub fn take(&self, question: &Question, cursor: &RelPath) -> Option<Unread> {
        let Kept { question: asked, unread, .. } = self.lock().take()?;
        (asked == *question && unread.entries.front()?.path == *cursor).then_some(unread)
    }

    pub fn take_expiry(&self) -> Option<Instant> {
        self.lock()
            .as_mut()
            .and_then(|kept| (!std::mem::replace(&mut kept.is_expiry_taken, true)).then_some(kept.expiry))
    }

    pub fn clear(&self) {
        self.lock().take();
    }

    pub fn expire(&self) {
        self.lock().take_if(|kept| kept.expiry <= Instant::now());
    }

    fn lock(&self) -> MutexGuard<'_, Option<Kept>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
