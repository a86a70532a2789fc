//! Keeps the rest of a list or diff from one page to the next, so that a long one costs one scan.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::entry::{Entry, Trees};
use crate::limits::{PAGE_ENTRIES, PAGES_KEPT};
use crate::path::RelPath;
use crate::tree::Node;

/// The changes that are still to be shown.
#[derive(Default)]
pub struct Unread {
    pub entries: VecDeque<Entry>,
    /// How many there are on all pages.
    pub total: u64,
    /// The paths of those that only moved with their directory.
    pub renamed: BTreeSet<RelPath>,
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
    pub fn new(shown: &[&Entry], cursor: &RelPath) -> Self {
        let entries = shown.iter().filter(|entry| entry.path >= *cursor).map(|entry| (*entry).clone()).collect();
        Self { entries, total: shown.len() as u64, renamed: BTreeSet::new() }
    }

    /// Whether both sides still have what the next page will say.
    pub fn is_current(&self, trees: &mut Trees) -> bool {
        let is_same = |then: Option<Node>, now: Option<Node>| {
            then == now || then.zip(now).is_some_and(|(then, now)| now.is_dir() && now.is_still(&then))
        };
        let mut check = |entry: &Entry| -> io::Result<bool> {
            let (tree, path) = trees.of(entry);
            let new = tree.node(path)?.filter(|node| !node.whiteout);
            Ok(is_same(entry.new, new) && is_same(entry.old, trees.host.node(&entry.path)?))
        };
        self.entries.iter().take(PAGE_ENTRIES).all(|entry| check(entry).unwrap_or(false))
    }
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
