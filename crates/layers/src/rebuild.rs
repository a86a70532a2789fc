//! Builds the upper directory anew, with only the changes that remain after an apply or a discard.
//!
//! The new one is made of plain files, plain directories and whiteouts. It needs none of the xattrs that a worker
//! cannot write, and does not lean on host directories that the apply is about to move. It takes the place of the
//! saved layers too. They and the old one stay whole until [`swap_upper`].

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, AtFlags, Mode, Timespec, Timestamps};
use rustix::io::Errno;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::files::FileType;

use crate::base::{self, UPPER};
use crate::entry::{Entry, Trees};
use crate::layer::{Layer, make_upper};
use crate::overlay_xattrs::read_xattrs;
use crate::path::RelPath;
use crate::tree::{self, Access, Handle, Node, Tree};
use crate::{Workspace, disk, garbage, originals, owner};

const NEXT: &str = "next";
const PREVIOUS: &str = "previous";
/// While the upper directory has this name, the base is void too.
const DISCARDED: &str = "discarded";

/// `applied` are the entries that the host will have by the time the new directory is used.
pub fn build(
    layer: &Layer,
    workspace: Workspace<'_>,
    trees: &mut Trees,
    remaining: &[&Entry],
    applied: &[&Entry],
) -> Result<()> {
    // A partly built directory is removed, or it would keep the last free space of a full disk. If that fails, the next
    // call reports it.
    fill(layer, workspace, trees, remaining, applied)
        .inspect_err(|_| drop(remove_unused_uppers(layer)))
        .map_err(disk::blame_state)
}

fn fill(
    layer: &Layer,
    workspace: Workspace<'_>,
    trees: &mut Trees,
    remaining: &[&Entry],
    applied: &[&Entry],
) -> Result<()> {
    let step = "rewrite the sandbox's changes";
    originals::prepare(layer.directory.as_fd(), remaining).step(step)?;
    make_upper(&layer.directory, NEXT, workspace.directory, None).step(step)?;
    let next = Tree::open(&layer.directory, NEXT, Access::Write).step(step)?;
    // A file of a saved layer must never be written to, so it is copied.
    let in_upper = remaining.iter().copied().filter(|entry| entry.saved.is_none());
    let linkable = linkable(trees, in_upper, workspace).map_err(|error| error.advise("nothing was changed"))?;
    let mut builder = Builder { next, trees, applied, linkable, modes: BTreeMap::new(), workspace };
    let mut covering: Option<&RelPath> = None;
    for entry in remaining {
        if covering.is_none_or(|above| !entry.path.is_within(above)) {
            builder.add(entry).step_with(|| format!("keep the change to {}", entry.path))?;
            covering = Some(&entry.path).filter(|_| !entry.is_dir());
        }
    }
    for (path, mode) in builder.modes.iter().rev() {
        builder.next.set_directory_mode(path, *mode, None).step(step)?;
    }
    if remaining.is_empty() { fs::fsync(&layer.directory) } else { fs::syncfs(&layer.directory) }.step(step)
}

/// The files that can be hard-linked into a new layer. One that was copied up cannot: its `origin` xattr
/// names the host's file, and if that shows again, as when half of a rename is discarded, the kernel answers `ESTALE`
/// for one of the two.
pub fn linkable<'a>(
    trees: &mut Trees,
    entries: impl Iterator<Item = &'a Entry>,
    workspace: Workspace<'_>,
) -> Result<BTreeSet<&'a RelPath>> {
    let files = Vec::from_iter(entries.filter(|entry| entry.is_own_file()));
    let xattrs = read_xattrs(trees, &Vec::from_iter(files.iter().map(|entry| entry.place())), workspace.xattrs)?;
    Ok(files.into_iter().zip(xattrs).filter(|(_, xattrs)| !xattrs.origin).map(|(entry, _)| &entry.path).collect())
}

/// Makes what the sandbox has at an entry's path in `parent`, or a whiteout. Only we can reach it, and a directory is
/// empty. For a regular file, it returns the original and the copy.
pub fn copy(trees: &mut Trees, entry: &Entry, parent: BorrowedFd<'_>) -> io::Result<Option<((Handle, File), File)>> {
    let (name, (tree, path)) = (entry.path.name(), trees.of(entry));
    let special = |kind, mode| fs::mknodat(parent, name, kind, Mode::from_raw_mode(mode), 0);
    match entry.new.map(|new| (new.kind, new.mode)) {
        None => special(fs::FileType::CharacterDevice, 0)?,
        Some((FileType::Directory, _)) => fs::mkdirat(parent, name, Mode::RWXU)?,
        Some((FileType::Symlink, _)) => fs::symlinkat(tree.target(path)?, parent, name)?,
        Some((FileType::Socket, mode)) => special(fs::FileType::Socket, mode)?,
        Some((FileType::Fifo | FileType::Device, mode)) => special(fs::FileType::Fifo, mode)?,
        Some((FileType::File, _)) => {
            let (from, to) = (tree.open_readable(path)?, tree::create(parent, name)?);
            tree::copy(&from.1, &to)?;
            return Ok(Some((from, to)));
        }
    }
    Ok(None)
}

/// Puts the new upper directory in place of the old one and its base. It may be interrupted and run again.
pub fn swap_upper(layer: &Layer) -> io::Result<()> {
    let directory = &layer.directory;
    if tree::exists(directory, NEXT)? {
        if tree::exists(directory, UPPER)? {
            fs::renameat(directory, UPPER, directory, PREVIOUS)?;
        }
        fs::renameat(directory, NEXT, directory, UPPER)?;
    }
    base::write(directory, &[])?;
    originals::swap(directory.as_fd())?;
    Ok(fs::fsync(directory)?)
}

/// Drops the upper directory and the base in one step. It writes no file, so it works when the sandbox has filled the
/// disk.
pub fn clear(layer: &Layer, workspace: BorrowedFd<'_>) -> Result<()> {
    let step = "remove the sandbox's changes";
    originals::clear(layer.directory.as_fd()).step(step)?;
    fs::renameat(&layer.directory, UPPER, &layer.directory, DISCARDED).step(step)?;
    remove_unused_uppers(layer)?;
    restore_upper(layer, workspace).step(step)
}

/// Replaces the upper directory by an empty one, as [`make_upper`] makes it. It frees room before it takes any.
pub fn empty_upper(layer: &Layer, workspace: BorrowedFd<'_>, top: Option<&Node>) -> io::Result<()> {
    remove_atomically(layer, layer.directory.as_fd(), UPPER.as_bytes())?;
    make_upper(&layer.directory, UPPER, workspace, top)
}

/// Renames a file or a tree out of its directory, and then removes it. After an interruption, [`remove_unused_uppers`]
/// finishes the removal.
pub fn remove_atomically(layer: &Layer, parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<()> {
    fs::renameat(parent, name, &layer.directory, PREVIOUS)?;
    remove_or_set_aside(layer, PREVIOUS)
}

/// Ends an interrupted [`clear`].
pub fn restore_upper(layer: &Layer, workspace: BorrowedFd<'_>) -> io::Result<()> {
    if !tree::exists(&layer.directory, UPPER)? {
        make_upper(&layer.directory, UPPER, workspace, None)?;
        fs::fsync(&layer.directory)?;
    }
    Ok(())
}

/// Hands the upper directory that [`swap_upper`] replaced to [`garbage::hand_over`].
pub fn remove_previous_later(layer: &Layer) {
    // Moving a directory takes the right to write in it.
    if fs::chmodat(&layer.directory, PREVIOUS, Mode::RWXU, AtFlags::empty()).is_ok() {
        garbage::hand_over(layer, layer.directory.as_fd(), PREVIOUS);
    }
}

/// Removes whichever upper directory is not in use.
pub fn remove_unused_uppers(layer: &Layer) -> Result<()> {
    let remove = || {
        if tree::exists(&layer.directory, DISCARDED)? {
            base::write(&layer.directory, &[])?;
        }
        originals::abandon(layer.directory.as_fd())?;
        [DISCARDED, NEXT, PREVIOUS].into_iter().try_for_each(|name| remove_or_set_aside(layer, name))
    };
    remove().step("remove the sandbox's earlier changes")
}

/// A directory that root's overlay copied up keeps its owner, who may not be us. What we cannot remove is set aside,
/// so that the layer stays usable.
fn remove_or_set_aside(layer: &Layer, name: &str) -> io::Result<()> {
    let directory = &layer.directory;
    match tree::remove_all(directory, name) {
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            let inode = fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?.st_ino;
            Ok(fs::renameat(directory, name, directory, format!("leftover-{inode}"))?)
        }
        removed => removed,
    }
}

struct Builder<'a> {
    next: Tree,
    trees: &'a mut Trees,
    applied: &'a [&'a Entry],
    linkable: BTreeSet<&'a RelPath>,
    /// The directories made so far, and the modes that they get once they are filled.
    modes: BTreeMap<RelPath, u32>,
    workspace: Workspace<'a>,
}

impl Builder<'_> {
    fn add(&mut self, entry: &Entry) -> io::Result<()> {
        let parent = entry.path.parent();
        if !self.modes.contains_key(&parent) {
            for above in parent.prefixes() {
                self.add_unchanged_directory(above)?;
            }
        }
        let (parent, name) = (self.next.parent(&entry.path)?, entry.path.name());
        if self.linkable.contains(&entry.path)
            && fs::linkat(self.trees.upper.parent(&entry.path)?, name, parent, name, AtFlags::empty()).is_ok()
        {
            return Ok(());
        }
        let owner = entry.new.map(|new| owner::stored(self.trees, entry, &new, self.workspace)).transpose()?;
        let (files, Some((new, owner))) = (copy(self.trees, entry, parent)?, entry.new.zip(owner)) else {
            return Ok(());
        };
        if new.is_dir() {
            self.modes.insert(entry.path.clone(), new.mode);
        } else if let Some((_, file)) = files {
            fs::fchmod(&file, Mode::from_raw_mode(new.mode))?;
            let time = Timespec { tv_sec: new.modified.0, tv_nsec: new.modified.1 };
            fs::futimens(&file, &Timestamps { last_access: time, last_modification: time })?;
        }
        // Another user's file stays theirs when its directory is renamed, or its layer saved.
        if (entry.source.is_some() || entry.saved.is_some()) && owner.0 != rustix::process::geteuid().as_raw() {
            tree::set_owner(parent, name, owner)
        } else {
            Ok(())
        }
    }

    fn add_unchanged_directory(&mut self, path: RelPath) -> io::Result<()> {
        if self.modes.contains_key(&path) {
            return Ok(());
        }
        let node = match self.applied.binary_search_by(|entry| entry.path.cmp(&path)) {
            Ok(index) => self.applied[index].new,
            Err(_) => self.trees.host.node(&path)?,
        };
        fs::mkdirat(self.next.parent(&path)?, path.name(), Mode::RWXU)?;
        self.modes.insert(path, node.ok_or(Errno::STALE)?.mode);
        Ok(())
    }
}
