//! Compares what the sandbox sees with the host's workspace.

use std::fs::File;
use std::io::{self, Read};

use sandboxd_protocol::error::Context;
use sandboxd_protocol::files::FileType;
use sandboxd_protocol::{Error, Result};

use crate::baseline::Baseline;
use crate::entry::{Entry, Trees, range};
use crate::git::repository::{self, Repository};
use crate::layer::Layer;
use crate::origin::Origins;
use crate::path::Selection;
use crate::tree::{Access, is_gone};
use crate::walk::{Skip, Walk};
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
        layer.checks.interrupt();
        layer.pages.clear();
        let mut trees = layer.trees(workspace.directory, Access::Read)?;
        let mut walk = Walk::new(&trees, workspace.xattrs, Skip::Nothing);
        let mut entries = differences(&mut trees, &mut walk)?;
        let origins = Origins { xattrs: workspace.xattrs, stacked: &walk.stacked };
        if let Some(baseline) = baseline::find_conflicts(Baseline::load(layer)?, &mut entries, &mut trees, &origins)? {
            baseline.save(layer)?;
        }
        let mut scan = Self { entries, repositories: Vec::new(), trees };
        scan.repositories = repository::find(&scan.entries, &mut scan.trees.host);
        repository::clear_conflicts(&scan.repositories, &mut scan.entries);
        sensitive::mark(&mut scan.entries, &scan.repositories, &mut scan.trees.host, workspace.protect);
        layer.keep_originals(layer.gather_originals(&scan.entries, &mut scan.trees.host));
        for index in 1..scan.entries.len() {
            let [entry, next] = &mut scan.entries[index - 1..=index] else { continue };
            entry.implied = entry.old.is_some() != entry.new.is_some()
                && next.path.is_within(&entry.path)
                && next.is_change()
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

/// The entries that differ, sorted by path.
fn differences(trees: &mut Trees, walk: &mut Walk<'_>) -> Result<Vec<Entry>> {
    let mut found = Vec::new();
    while let Some(entries) = walk.next(trees)? {
        for entry in entries {
            if differs(trees, &entry)? {
                found.push(entry);
            }
        }
    }
    found.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    Ok(found)
}

pub fn differs(trees: &mut Trees, entry: &Entry) -> Result<bool> {
    match is_same(trees, entry) {
        Err(cause) if is_gone(&cause) || cause.kind() == io::ErrorKind::PermissionDenied => Ok(true),
        same => same.map(|same| !same).step_with(|| format!("compare {}", entry.path)),
    }
}

fn is_same(trees: &mut Trees, entry: &Entry) -> io::Result<bool> {
    let (Some(old), Some(new)) = (entry.old, entry.new) else { return Ok(entry.old == entry.new) };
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

/// Both must be at their start. Holes that both have are not read, so that a huge empty file costs nothing.
pub fn same_content(mut one: &File, mut other: &File) -> io::Result<bool> {
    const PIECE: u64 = 128 << 10;
    let (mut left, mut right, mut offset) = (Vec::new(), Vec::new(), 0);
    loop {
        left.clear();
        right.clear();
        one.take(PIECE).read_to_end(&mut left)?;
        other.take(PIECE).read_to_end(&mut right)?;
        if left != right || (left.len() as u64) < PIECE {
            return Ok(left == right);
        }
        offset += PIECE;
        if left.iter().all(|byte| *byte == 0) {
            let next = |file: &File| match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(offset)) {
                Err(rustix::io::Errno::NXIO) => Ok(file.metadata()?.len().max(offset)),
                found => io::Result::Ok(found?),
            };
            offset = next(one)?.min(next(other)?);
            io::Seek::seek(&mut one, io::SeekFrom::Start(offset))?;
            io::Seek::seek(&mut other, io::SeekFrom::Start(offset))?;
        }
    }
}
