//! Applies a layer's tar to the helper's root, which shows the layers below it. Overlayfs turns that into a layer again.

use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use super::attributes::{self, Attributes, PLAIN_BITS};
use super::blob::{BUFFER_BYTES, Blob, Decompressed};
use super::budget::{Budget, DISK_BLOCK};
use super::paths::{self, Directory, Missing, Parents};
use super::tar_reader::{Entry, Kind, Reader};
use super::whiteouts::Whiteouts;
use super::{errors, walk};
use crate::limits;
use crate::messages::{Extent, Losses, Position, Unpack, Unpacked};

const STEP: &str = "write it";
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

pub fn unpack(file: BorrowedFd<'_>, request: &Unpack) -> Result<Unpacked> {
    let blob = Blob { file, extent: request.extent };
    match request.digest {
        // The blob is its own tar, so one pass checks both. But a wrong digest explains any other error.
        Some(digest) if request.diff_id == Some(digest) => {
            apply(blob, request).or_else(|error| blob.check(digest).and(Err(error)))
        }
        Some(digest) => blob.check(digest).and_then(|()| apply(blob, request)),
        None => apply(blob, request),
    }
}

fn apply(blob: Blob<'_>, request: &Unpack) -> Result<Unpacked> {
    let mut layer = Layer::new(blob, request)?;
    while let Some(entry) = layer.tar.next_entry()? {
        layer.apply(&entry).map_err(|error| paths::blame(&entry.path, error))?;
    }
    layer.leave_parent()?;

    let Reader { mut input, has_end_marker, .. } = layer.tar;
    io::copy(&mut input, &mut io::sink()).map_err(errors::unreadable)?;
    let diff_id = input.into_inner().digest();
    match request.diff_id {
        Some(expected) if expected != diff_id => {
            Err(errors::damaged(format!("its tar has the digest {diff_id}, and the configuration says {expected}")))
        }
        None if !has_end_marker => Err(errors::cut_short()),
        _ => Ok(Unpacked { diff_id, losses: layer.attributes.losses }),
    }
}

pub struct Layer<'a> {
    pub tar: Reader<BufReader<Decompressed<'a>>>,
    pub attributes: Attributes,
    /// None in the bottom layer, where there is nothing for them to remove.
    whiteouts: Option<Whiteouts>,
    pub budget: Budget,
    /// That of the last entry, which the next one mostly shares.
    parent: Option<Parent>,
}

struct Parent {
    dir: Directory,
    before: Stat,
}

impl<'a> Layer<'a> {
    pub fn new(blob: Blob<'a>, request: &Unpack) -> Result<Self> {
        Ok(Self {
            tar: Reader::new(BufReader::with_capacity(BUFFER_BYTES, blob.decompress(request.room)?)),
            attributes: Attributes { owners: request.owners, losses: Losses::default() },
            whiteouts: (request.position == Position::AboveOthers).then(Whiteouts::default),
            budget: Budget::new(request),
            parent: None,
        })
    }

    fn apply(&mut self, entry: &Entry) -> Result<()> {
        let path = paths::normalize(&entry.path)?;
        match paths::split(&path) {
            (directory, name) if name.starts_with(WHITEOUT) => {
                self.count_entry().and_then(|()| self.apply_whiteout(directory, name))
            }
            _ => self.put(&path, entry),
        }
    }

    fn count_entry(&mut self) -> Result<()> {
        self.budget.count_entry()?;
        self.tar.input.get_ref().check_length(self.tar.content_end)
    }

    /// Makes the tar's current entry at a normalized path, whatever its own is.
    pub fn put(&mut self, path: &[u8], entry: &Entry) -> Result<()> {
        self.count_entry()?;
        let (directory, name) = paths::split(path);
        if name.is_empty() {
            return self.apply_to_root(entry);
        }
        let parent = match self.parent.take_if(|parent| parent.dir.path == directory) {
            Some(parent) => parent,
            None => {
                self.leave_parent()?;
                let dir = paths::resolve(directory, Parents::Make, &mut self.budget)?;
                Parent::new(dir.map_err(Missing::into_error)?)?
            }
        };
        if let Some(whiteouts) = &mut self.whiteouts {
            whiteouts.note_written(&paths::join(&parent.dir.path, name));
        }
        self.create(&parent, name, entry)?;
        self.parent = Some(parent);
        Ok(())
    }

    fn apply_to_root(&mut self, entry: &Entry) -> Result<()> {
        if !matches!(entry.kind, Kind::Directory) {
            return Err(Error::invalid("the root must be a directory"));
        }
        self.leave_parent()?;
        walk::open_directory(fs::CWD, "/").and_then(|root| self.attributes.set_on_directory(&root, entry)).step(STEP)
    }

    /// Its name alone makes an entry a whiteout: some programs write them as hard links.
    fn apply_whiteout(&mut self, directory: &[u8], name: &[u8]) -> Result<()> {
        let target = &name[WHITEOUT.len()..];
        if matches!(target, b"" | b"." | b"..") {
            return Err(Error::invalid("a whiteout must name a file"));
        }
        self.leave_parent()?;
        let Some(whiteouts) = &mut self.whiteouts else { return Ok(()) };
        let Ok(dir) = paths::resolve(directory, Parents::Require, &mut self.budget)? else { return Ok(()) };
        let Parent { dir, .. } = self.parent.insert(Parent::new(dir)?);
        let removed = match name {
            OPAQUE => whiteouts.clear(&dir.fd, b".", &dir.path),
            _ => whiteouts.remove(&dir.fd, &paths::join(&dir.path, target)),
        };
        removed.step("remove what it hides")
    }

    fn create(&mut self, parent: &Parent, name: &[u8], entry: &Entry) -> Result<()> {
        let dir = &parent.dir.fd;
        let made = match &entry.kind {
            Kind::File | Kind::SparseFile { .. } => return self.create_file(parent, name, entry),
            Kind::HardLink(target) => return self.link(&parent.dir, name, target),
            // A sandbox has its own /dev.
            Kind::Device if is_in_dev(&parent.dir.path) => return Ok(()),
            Kind::Device => return Err(Error::invalid("an image can have no device node outside /dev; leave it out")),
            Kind::Directory => {
                self.budget.charge(DISK_BLOCK)?;
                make_directory(dir, name).and_then(|made| self.attributes.set_on_directory(&made, entry))
            }
            Kind::Symlink(target) => replace(dir, name, || fs::symlinkat(&target[..], dir, name))
                .and_then(|()| self.attributes.set_by_name(dir, name, entry)),
            Kind::Fifo => replace(dir, name, || fs::mknodat(dir, name, FileType::Fifo, Mode::empty(), 0))
                .and_then(|()| self.attributes.set_by_name(dir, name, entry)),
        };
        made.step(STEP)
    }

    fn create_file(&mut self, parent: &Parent, name: &[u8], entry: &Entry) -> Result<()> {
        let (dir, mode) = (&parent.dir.fd, Mode::from(entry.mode & PLAIN_BITS));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(replace(dir, name, || fs::openat(dir, name, flags, mode)).step(STEP)?);
        let parts = match &entry.kind {
            Kind::SparseFile { size, parts } => {
                limits::check_room(*size, limits::IMAGE_BYTES, u64::MAX)?;
                file.set_len(*size).step(STEP).map(|()| &parts[..])?
            }
            _ => &[Extent { offset: 0, length: self.tar.content_left() }],
        };
        for &Extent { mut offset, length } in parts {
            self.budget.charge(length)?;
            self.tar.copy(length, |bytes| {
                file.write_all_at(bytes, offset).step(STEP)?;
                offset += bytes.len() as u64;
                Ok(())
            })?;
        }
        self.attributes.set_on_file(&file, entry, &parent.before).step(STEP)
    }

    /// The entry's own attributes are ignored, since the target has them.
    fn link(&mut self, parent: &Directory, name: &[u8], target: &[u8]) -> Result<()> {
        let target = paths::normalize(target)?;
        let missing =
            || Error::invalid(format!("it is a hard link to `{}`, which is not in the image", paths::show(&target)));
        let (directory, target_name) = paths::split(&target);
        let from = paths::resolve(directory, Parents::Require, &mut self.budget)?.map_err(|_| missing())?;
        if (&from.path, target_name) == (&parent.path, name) {
            return Ok(());
        }
        // Overlayfs copies a file of a lower layer first.
        if self.whiteouts.as_mut().is_some_and(|it| it.note_linked(&paths::join(&from.path, target_name)))
            && let Ok(found) = fs::statat(&from.fd, target_name, AtFlags::SYMLINK_NOFOLLOW)
        {
            self.budget.charge(found.st_blocks as u64 * 512)?;
        }
        match replace(&parent.fd, name, || fs::linkat(&from.fd, target_name, &parent.fd, name, AtFlags::empty())) {
            // The target was a device node, and was skipped.
            Err(Errno::NOENT) if is_in_dev(&from.path) && is_in_dev(&parent.path) => Ok(()),
            Err(Errno::NOENT) => Err(missing()),
            other => other.step("make the hard link"),
        }
    }

    pub fn leave_parent(&mut self) -> Result<()> {
        let restore = |parent: Parent| attributes::restore_time(&parent.dir.fd, &parent.before);
        self.parent.take().map_or(Ok(()), restore).step("set a directory's time")
    }
}

impl Parent {
    fn new(dir: Directory) -> Result<Self> {
        Ok(Self { before: fs::fstat(&dir.fd).step(STEP)?, dir })
    }
}

/// Keeps a directory that is there already, with its content.
fn make_directory(parent: &OwnedFd, name: &[u8]) -> rustix::io::Result<OwnedFd> {
    let make = || fs::mkdirat(parent, name, Mode::RWXU);
    match make() {
        Err(Errno::EXIST) => match walk::open_directory(parent, name) {
            Err(Errno::NOTDIR | Errno::LOOP) => replace(parent, name, make)?,
            existing => return existing.and_then(|dir| attributes::remove_xattrs(&dir).map(|()| dir)),
        },
        other => other?,
    }
    walk::open_directory(parent, name)
}

/// Runs `make`, and if something has that name, removes it and runs `make` again.
fn replace<T>(parent: &OwnedFd, name: &[u8], make: impl Fn() -> rustix::io::Result<T>) -> rustix::io::Result<T> {
    match make() {
        Err(Errno::EXIST) => walk::remove(parent, name).and_then(|()| make()),
        other => other,
    }
}

fn is_in_dev(directory: &[u8]) -> bool {
    directory == b"dev" || directory.starts_with(b"dev/")
}
