//! Tells from the overlay's `origin` marks which of the sandbox's files began as the host's.
//!
//! The mark says that a file was copied up, but not from which layer. Where it may have been a saved one, the file does
//! not count as the host's.

use std::collections::BTreeMap;

use sandbox_core::overlay_xattrs::OverlayXattrs;
use sandboxd_protocol::Result;

use crate::entry::{Entry, Place, Trees};
use crate::overlay_xattrs::{ReadXattrs, read_xattrs};
use crate::path::RelPath;

pub struct Origins<'a> {
    pub xattrs: &'a ReadXattrs<'a>,
    /// As [`crate::walk::Walk::stacked`].
    pub stacked: &'a BTreeMap<RelPath, Vec<Place>>,
}

impl Origins<'_> {
    /// For each entry, whether it was copied up from the host.
    pub fn are_hosts(&self, trees: &mut Trees, entries: &[&Entry]) -> Result<Vec<bool>> {
        let tops = Vec::from_iter(entries.iter().map(|entry| entry.place()));
        let (marks, mut has_lost_files) = (read_xattrs(trees, &tops, self.xattrs)?, None);
        let mut answers = Vec::new();
        for ((entry, top), marks) in entries.iter().zip(&tops).zip(marks) {
            let below = self.stacked.get(&entry.path).map_or(&[][..], |versions| &versions[1..]);
            let mut is_hosts = is_copy(&marks) && self.are_copies(trees, below)?;
            // A file may have had another name in a layer beneath its first version.
            if is_hosts && !entry.is_dir() && below.last().unwrap_or(top).layer + 1 < trees.layers() {
                if has_lost_files.is_none() {
                    has_lost_files = Some(self.has_lost_files(trees)?);
                }
                is_hosts = has_lost_files == Some(false) && entry.new.is_some_and(|new| new.links == 1);
            }
            answers.push(is_hosts);
        }
        Ok(answers)
    }

    /// Whether any name of a saved layer has been removed or replaced, as a rename does.
    fn has_lost_files(&self, trees: &mut Trees) -> Result<bool> {
        let covering = self.stacked.values().flat_map(|versions| &versions[..versions.len() - 1]);
        Ok(!self.are_copies(trees, &Vec::from_iter(covering.cloned()))?)
    }

    fn are_copies(&self, trees: &mut Trees, places: &[Place]) -> Result<bool> {
        Ok(read_xattrs(trees, places, self.xattrs)?.iter().all(is_copy))
    }
}

/// A directory that was renamed stands for another than the one at its path.
fn is_copy(marks: &OverlayXattrs) -> bool {
    marks.origin && marks.redirect.is_none() && !marks.opaque
}
