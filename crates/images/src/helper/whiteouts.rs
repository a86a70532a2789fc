//! Carries out a layer's whiteouts. They remove only what the layers below have, wherever they come in the tar.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::OwnedFd;

use rustix::fs;
use rustix::io::{Errno, Result};

use super::attributes::restore_time;
use super::paths::{join, split};
use super::walk;

/// Paths are kept as hashes, with a key that an image cannot know.
#[derive(Default)]
pub struct Whiteouts {
    hasher: RandomState,
    /// What this layer has written, and the directories above that.
    written: HashSet<u64>,
    /// Files of the layers below that this one has a hard link to.
    linked: HashSet<u64>,
    /// Directories that have nothing else left. Without this, repeated whiteouts would take quadratic time.
    cleared: HashSet<u64>,
}

impl Whiteouts {
    /// `path` leads through no link.
    pub fn note_written(&mut self, mut path: &[u8]) {
        while self.written.insert(self.hasher.hash_one(path)) {
            path = split(path).0;
        }
    }

    /// Whether this is the first hard link to a file of the layers below. `path` leads through no link.
    pub fn note_linked(&mut self, path: &[u8]) -> bool {
        let hash = self.hasher.hash_one(path);
        !self.written.contains(&hash) && self.linked.insert(hash)
    }

    /// Removes `path`, which is in `parent`.
    pub fn remove(&mut self, parent: &OwnedFd, path: &[u8]) -> Result<()> {
        if self.written.contains(&self.hasher.hash_one(path)) {
            return self.clear(parent, split(path).1, path);
        }
        walk::remove(parent, split(path).1)
    }

    /// Removes what is in the directory `path`, which is `name` in `parent`.
    pub fn clear(&mut self, parent: &OwnedFd, name: &[u8], path: &[u8]) -> Result<()> {
        if !self.cleared.insert(self.hasher.hash_one(path)) {
            return Ok(());
        }
        let dir = match walk::open_directory(parent, name) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(()),
            other => other?,
        };
        let (before, mut children) = (fs::fstat(&dir)?, Vec::new());
        walk::for_each_name(&dir, |name| {
            children.push(name.to_owned());
            Ok(())
        })?;
        children.iter().try_for_each(|child| self.remove(&dir, &join(path, child.as_bytes())))?;
        restore_time(&dir, &before)
    }
}
