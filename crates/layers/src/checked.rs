//! What is remembered of a copy's checks, and how a few `lstat` calls tell that the last one still holds.
//!
//! A check has something new to record only if a name appeared in a directory that the host has too, or if a file that
//! equalled the host's was written. Either moves a change time in the upper directory. One change is watched as well,
//! to know that there still is one.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::time::{ClockId, clock_gettime};

use crate::limits::MAX_STAMPS;
use crate::path::RelPath;
use crate::tree::{Node, Time, Tree};

#[derive(Default)]
pub struct Checks {
    /// Counts the calls that a check in the background must give way to.
    epoch: AtomicU64,
    is_large: AtomicBool,
    last: Mutex<Option<Arc<Checked>>>,
}

pub struct Checked {
    pub has_changes: bool,
    pub stamps: Stamps,
}

/// What the upper directory had at some paths.
pub struct Stamps {
    began: Time,
    /// `None` once they cannot be relied on.
    nodes: Option<Vec<(RelPath, Node)>>,
}

impl Checks {
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Relaxed)
    }

    /// Ends a check in the background. The caller holds the layer's lock, and may replace the baseline or the layers.
    pub fn interrupt(&self) {
        self.epoch.fetch_add(1, Ordering::Relaxed);
    }

    pub fn is_large(&self) -> bool {
        self.is_large.load(Ordering::Relaxed)
    }

    pub fn set_large(&self, is_large: bool) {
        self.is_large.store(is_large, Ordering::Relaxed);
    }

    pub fn last(&self) -> MutexGuard<'_, Option<Arc<Checked>>> {
        self.last.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Stamps {
    /// Call it before anything is read.
    pub fn begin() -> Self {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Self { began: (now.tv_sec, now.tv_nsec), nodes: Some(Vec::new()) }
    }

    /// `node` is from before the content was read.
    pub fn add(&mut self, path: &RelPath, node: Node) {
        // A second change in the same tick of the clock would leave the time as it is. Some filesystems tick in seconds.
        let is_settled = node.changed < self.began && node.changed != (self.began.0, 0);
        match &mut self.nodes {
            Some(nodes) if is_settled && nodes.len() < MAX_STAMPS => nodes.push((path.clone(), node)),
            nodes => *nodes = None,
        }
    }

    pub fn hold(&self, upper: &mut Tree) -> bool {
        let is_same = |(path, then): &(RelPath, Node)| upper.node(path).is_ok_and(|now| now == Some(*then));
        self.nodes.as_ref().is_some_and(|nodes| nodes.iter().all(is_same))
    }
}
