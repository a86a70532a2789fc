//! Lists what a sandbox wrote to its cache directories, as one tree that mirrors the sandbox's paths.
//!
//! It reads no content. It gives the owner access to directories that deny it, as the tmpfs is about to be dropped.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode};
use sandbox_core::overlay_xattrs::user_xattrs;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result, text};

use crate::beneath::{self, Status};
use crate::limits::{ENTRY_BYTES, MAX_DEPTH, MAX_ENTRIES};
use crate::measure;

/// The rights that it takes to list a directory and to look at what it holds.
pub const LIST: Mode = Mode::RUSR.union(Mode::XUSR);

/// Where a sandbox's writes to one cache directory went.
#[derive(Debug, Clone)]
pub struct Written {
    /// The directory's path in the sandbox.
    pub at: PathBuf,
    /// An overlay's upper directory or a plain one, from the top of the sandbox's tmpfs. It may be missing.
    pub upper: PathBuf,
    /// Paths in the sandbox, beneath `at`, that are not kept.
    pub skipped: Vec<PathBuf>,
    /// Whether the sandbox saw the host's directory at the same path beneath its own files.
    pub shows_host: bool,
}

pub enum Change {
    Directory(Box<Directory>),
    File(Status),
    Link(Status),
    Removed,
}

#[derive(Default)]
pub struct Directory {
    /// `None` for a cache directory itself, and for one that only leads there.
    pub status: Option<Status>,
    /// For a cache directory, where its content is.
    pub upper: Option<OwnedFd>,
    /// It replaces the stored directory, and is not merged with it.
    pub is_opaque: bool,
    pub children: BTreeMap<OsString, Change>,
}

impl Directory {
    /// What a copy counts for against the room.
    pub fn charge(&self) -> u64 {
        self.children.values().fold(ENTRY_BYTES, |sum, child| {
            sum.saturating_add(match child {
                Change::Directory(directory) => directory.charge(),
                Change::File(status) | Change::Link(status) => measure::charge(status),
                Change::Removed => 0,
            })
        })
    }

    /// Whether there is a file or a link in it, at any depth.
    pub fn has_content(&self) -> bool {
        self.children.values().any(|child| match child {
            Change::Directory(directory) => directory.has_content(),
            Change::File(_) | Change::Link(_) => true,
            Change::Removed => false,
        })
    }

    /// Whether it removes anything, at any depth.
    pub fn has_removals(&self) -> bool {
        self.children.values().any(|child| match child {
            Change::Directory(directory) => directory.is_opaque || directory.has_removals(),
            Change::File(_) | Change::Link(_) => false,
            Change::Removed => true,
        })
    }

    /// The directory called `name`, which takes the place of any other change to that name.
    fn child(&mut self, name: OsString) -> &mut Self {
        let child = self.children.entry(name).or_insert(Change::Removed);
        if !matches!(child, Change::Directory(_)) {
            *child = Change::Directory(Box::default());
        }
        let Change::Directory(directory) = child else { unreachable!("it was just made a directory") };
        directory
    }
}

/// Returns the sandbox's root. `trim` gets each cache's upper directory, and can take changes out.
pub fn scan(
    tmpfs: BorrowedFd<'_>,
    written: &[Written],
    mut trim: impl FnMut(&Written, BorrowedFd<'_>, &mut BTreeMap<OsString, Change>),
) -> Result<Directory> {
    let mut root = Directory::default();
    let mut entries_left = MAX_ENTRIES;
    for cache in written {
        let step = || format!("read what was written to {}", shown(&cache.at));
        let names = beneath::split(&cache.at).ok_or(io::ErrorKind::InvalidInput).step_with(step)?;
        if cache.skipped.iter().any(|skipped| cache.at.starts_with(skipped)) {
            continue;
        }
        let Some(upper) = beneath::if_present(open_upper(tmpfs, &cache.upper)).step_with(step)? else { continue };
        // What an outer directory has at an inner one's path was hidden by the inner one's mount.
        let inner = written.iter().map(|other| &other.at);
        let skipped = cache.skipped.iter().chain(inner).map(PathBuf::as_path).collect();
        let mut walk = Walk { at: &cache.at, skipped, entries_left: &mut entries_left };
        let mut children = walk.children(upper.as_fd(), &cache.at, 0)?;
        trim(cache, upper.as_fd(), &mut children);
        if !children.is_empty() {
            let top = names.into_iter().fold(&mut root, |directory, name| directory.child(name.into()));
            top.upper = Some(upper);
            graft(top, children);
        }
    }
    Ok(root)
}

/// Adds `children` to a directory that may already hold the way to inner cache directories.
fn graft(directory: &mut Directory, children: BTreeMap<OsString, Change>) {
    for (name, change) in children {
        match (directory.children.get_mut(&name), change) {
            (None, change) => drop(directory.children.insert(name, change)),
            (Some(Change::Directory(known)), Change::Directory(found)) => {
                (known.status, known.is_opaque) = (found.status, found.is_opaque);
                graft(known, found.children);
            }
            (Some(_), _) => {}
        }
    }
}

fn open_upper(tmpfs: BorrowedFd<'_>, path: &Path) -> io::Result<OwnedFd> {
    match beneath::force_directory(tmpfs, path, LIST) {
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            let enter = |parent, name| Ok(beneath::force_directory(parent, name, LIST)?.0);
            path.iter().try_fold(tmpfs.try_clone_to_owned()?, enter)
        }
        opened => Ok(opened?.0),
    }
}

/// The walk of one cache directory.
struct Walk<'a> {
    at: &'a Path,
    skipped: Vec<&'a Path>,
    entries_left: &'a mut usize,
}

impl Walk<'_> {
    fn children(&mut self, parent: BorrowedFd<'_>, path: &Path, depth: usize) -> Result<BTreeMap<OsString, Change>> {
        let step = || format!("read what was written to {}", shown(path));
        let names = beneath::if_present(beneath::names(parent, *self.entries_left + 1)).step_with(step)?;
        let names = names.unwrap_or_default();
        let left = self.entries_left.checked_sub(names.len());
        *self.entries_left = left.ok_or_else(|| self.too_much(format!("more than {MAX_ENTRIES} new files")))?;
        let mut children = BTreeMap::new();
        for name in names {
            let path = path.join(&name);
            if self.skipped.contains(&path.as_path()) {
                continue;
            }
            let Some(status) = Status::at(parent, &name).step_with(step)? else { continue };
            let change = match status.kind {
                FileType::RegularFile => Change::File(status),
                FileType::Symlink => Change::Link(status),
                FileType::Directory if depth == MAX_DEPTH => {
                    return Err(self.too_much(format!("directories more than {MAX_DEPTH} deep")));
                }
                FileType::Directory => {
                    let opened = beneath::if_present(beneath::force_directory(parent, &name, LIST));
                    let Some((directory, _)) = opened.step_with(step)? else { continue };
                    let is_opaque = user_xattrs(&[directory.as_fd()]).step_with(step)?.iter().any(|one| one.opaque);
                    let children = self.children(directory.as_fd(), &path, depth + 1)?;
                    Change::Directory(Box::new(Directory { status: Some(status), upper: None, is_opaque, children }))
                }
                _ if status.is_whiteout => Change::Removed,
                _ => continue,
            };
            children.insert(name, change);
        }
        Ok(children)
    }

    fn too_much(&self, what: String) -> Error {
        let at = shown(self.at);
        Error::limit(format!("nothing was added to this workspace's caches: {at} has {what}; write those elsewhere"))
    }
}

fn shown(path: &Path) -> String {
    text::shorten(&text::escape(path.as_os_str().as_encoded_bytes()), 200).into_owned()
}
