//! The directory of one workspace's caches, one named home or one sandbox's system: its locks, its record and its removal.
//!
//! | Name | Content |
//! |---|---|
//! | `files` | what commands see. They can lock it, so we never do |
//! | `meta.json` | `{"version": 1, "data": …}`. Its modification time is that of the last use |
//! | `lock` | locked by whoever changes the slot |
//!
//! Each user of a slot holds a shared `flock` on the directory itself. An exclusive one is never waited for and is held
//! only for a rename, so a user can wait for theirs. A directory whose name starts with a dot is being removed.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags, Timespec, Timestamps};
use rustix::io::Errno;
use sandboxd_layers::remove_all;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::beneath::{self, Status};

pub const FILES: &str = "files";
const META: &str = "meta.json";
const DRAFT: &str = "draft";
const LOCK: &str = "lock";
const GONE: &str = ".gone-";
const VERSION: u32 = 1;

#[derive(Debug)]
pub struct Slot {
    directory: OwnedFd,
    path: PathBuf,
}

/// The right to change a slot, until it is dropped.
pub struct Writer {
    _lock: OwnedFd,
}

/// What `meta.json` holds.
pub enum Record<T> {
    Found(T),
    Missing,
    Damaged,
    /// A later release wrote it, in this format.
    Later(u32),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    data: T,
}

impl Slot {
    pub fn open(path: PathBuf) -> io::Result<Option<Self>> {
        Ok(beneath::if_present(open_directory(&path))?.map(|directory| Self { directory, path }))
    }

    /// The slots in `parent`, by name. Each is opened when its turn comes.
    pub fn all(parent: PathBuf) -> io::Result<impl Iterator<Item = io::Result<Self>>> {
        let names = list(&parent)?.into_iter().filter(|name| !name.starts_with('.'));
        Ok(names.filter_map(move |name| Self::open(parent.join(name)).transpose()))
    }

    /// Makes the slot if need be, and waits for other writers.
    pub fn open_to_write(state: &Path, parent: &str, name: &str) -> io::Result<(Self, Writer)> {
        let slots = beneath::make_directory(fs::open(state, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?, parent)?;
        loop {
            // It can be removed at any moment until we have the lock.
            let Some(directory) = beneath::make_directory(&slots, name).map(Some).or_else(missing)? else { continue };
            let slot = Self { directory, path: state.join(parent).join(name) };
            if let Some(writer) = slot.wait_to_write()? {
                return Ok((slot, writer));
            }
        }
    }

    /// Waits for other writers. `None` if the slot has been removed.
    pub fn wait_to_write(&self) -> io::Result<Option<Writer>> {
        self.lock_writers(FlockOperation::LockExclusive)
    }

    /// `None` if there is another writer, or the slot has been removed.
    pub fn try_to_write(&self) -> io::Result<Option<Writer>> {
        self.lock_writers(FlockOperation::NonBlockingLockExclusive)
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Marks the slot as in use until this is dropped. False if it has been removed.
    pub fn start_using(&self) -> io::Result<bool> {
        flock(self, FlockOperation::LockShared)?;
        self.is_in_place()
    }

    /// As [`Self::start_using`], but also false if it is just being removed or cleared.
    pub fn try_to_use(&self) -> io::Result<bool> {
        Ok(flock(self, FlockOperation::NonBlockingLockShared)? && self.is_in_place()?)
    }

    pub fn stop_using(&self) -> io::Result<()> {
        flock(self, FlockOperation::Unlock).map(drop)
    }

    /// Runs `work`, which must be quick, while nobody can start to use the slot. `None` if somebody does already.
    pub fn if_unused<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<Option<T>> {
        let lock = beneath::directory(self, ".")?;
        flock(&lock, FlockOperation::NonBlockingLockExclusive)?.then(work).transpose()
    }

    pub fn is_in_use(&self) -> io::Result<bool> {
        Ok(self.if_unused(|| Ok(()))?.is_none())
    }

    /// Notes that it is being used now. A failure is ignored: the slot then only seems older than it is.
    pub fn touch(&self) {
        let now = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
        let _ = fs::utimensat(self, META, &Timestamps { last_access: now, last_modification: now }, AtFlags::empty());
    }

    pub fn last_used(&self) -> io::Result<SystemTime> {
        Ok(Status::at(self, META)?.map_or_else(|| Status::of(self), Ok)?.modified_time())
    }

    pub fn load<T: DeserializeOwned>(&self) -> io::Result<Record<T>> {
        let Some((mut file, _)) = beneath::if_present(beneath::file(self, META))? else { return Ok(Record::Missing) };
        let mut json = Vec::new();
        io::Read::read_to_end(&mut file, &mut json)?;
        Ok(match serde_json::from_slice::<Versioned<Option<&RawValue>>>(&json) {
            Ok(Versioned { version, .. }) if version > VERSION => Record::Later(version),
            Ok(Versioned { version: VERSION, data: Some(data) }) => {
                serde_json::from_str(data.get()).map_or(Record::Damaged, Record::Found)
            }
            _ => Record::Damaged,
        })
    }

    pub fn save(&self, writer: &Writer, data: &impl Serialize) -> io::Result<()> {
        let draft = self.draft(writer, &serde_json::to_vec(&Versioned { version: VERSION, data })?)?;
        Ok(fs::renameat(self, draft, self, META)?)
    }

    /// Deletes the record.
    pub fn forget(&self, _writer: &Writer) -> io::Result<()> {
        remove_all(self, META)
    }

    /// Writes a file to disk, out of commands' reach, to be renamed into place. Returns its name in the slot.
    pub fn draft(&self, _writer: &Writer, content: &[u8]) -> io::Result<&'static str> {
        remove_all(self, DRAFT)?;
        let mut file = beneath::create(self, DRAFT)?;
        file.write_all(content)?;
        file.sync_data()?;
        Ok(DRAFT)
    }

    /// Deletes the slot. False if it is in use.
    pub fn remove(&self, _writer: &Writer) -> io::Result<bool> {
        // No other directory has this inode, so the name is free.
        let gone = format!("{GONE}{}", fs::fstat(self)?.st_ino);
        let parent = open_directory(self.path.parent().ok_or(Errno::INVAL)?)?;
        if self.if_unused(|| Ok(fs::renameat(fs::CWD, &self.path, &parent, &gone)?))?.is_none() {
            return Ok(false);
        }
        finish_removal(parent.as_fd(), &gone).map(|()| true)
    }

    /// Finishes the removals in `parent` that were interrupted.
    pub fn sweep(parent: &Path) -> io::Result<()> {
        Self::half_removed(parent)?.iter().try_for_each(|name| finish_removal(open_directory(parent)?.as_fd(), name))
    }

    /// The names in `parent` of the slots whose removal has not ended.
    pub fn half_removed(parent: &Path) -> io::Result<Vec<String>> {
        Ok(list(parent)?.into_iter().filter(|name| name.starts_with(GONE)).collect())
    }

    fn lock_writers(&self, operation: FlockOperation) -> io::Result<Option<Writer>> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let opened = fs::openat(self, LOCK, flags, Mode::RUSR | Mode::WUSR);
        let Some(lock) = opened.map(Some).or_else(missing)? else { return Ok(None) };
        Ok((flock(&lock, operation)? && self.is_in_place()?).then_some(Writer { _lock: lock }))
    }

    fn is_in_place(&self) -> io::Result<bool> {
        let (ours, named) = (fs::fstat(self)?, fs::lstat(&self.path).map(Some).or_else(missing)?);
        Ok(named.is_some_and(|named| (named.st_dev, named.st_ino) == (ours.st_dev, ours.st_ino)))
    }
}

impl AsFd for Slot {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

/// Deletes a slot that has been renamed, unless somebody else is deleting it.
fn finish_removal(parent: BorrowedFd<'_>, name: &str) -> io::Result<()> {
    let Some(slot) = beneath::if_present(beneath::directory(parent, name))? else { return Ok(()) };
    // The content goes first, under a lock of its own: a late user may still be waiting for the slot's.
    for child in beneath::names(&slot, usize::MAX)? {
        let directory = beneath::if_present(beneath::force_directory(&slot, &child, Mode::RWXU))?;
        if let Some((directory, _)) = &directory
            && !flock(directory, FlockOperation::NonBlockingLockExclusive)?
        {
            return Ok(());
        }
        remove_all(&slot, &child.to_string_lossy())?;
    }
    beneath::if_present(remove_all(parent, name)).map(drop)
}

/// The names in a directory of ours, sorted. None if it is missing.
fn list(path: &Path) -> io::Result<Vec<String>> {
    let Some(directory) = beneath::if_present(open_directory(path))? else { return Ok(Vec::new()) };
    let mut names: Vec<_> = beneath::names(directory, usize::MAX)?.into_iter().flat_map(|n| n.into_string()).collect();
    names.sort();
    Ok(names)
}

fn open_directory(path: &Path) -> rustix::io::Result<OwnedFd> {
    fs::open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

/// False if the operation does not wait and somebody else has the lock.
fn flock(file: impl AsFd, operation: FlockOperation) -> io::Result<bool> {
    match rustix::io::retry_on_intr(|| fs::flock(&file, operation)) {
        Err(Errno::WOULDBLOCK) => Ok(false),
        locked => Ok(locked.map(|()| true)?),
    }
}

fn missing<T>(errno: Errno) -> rustix::io::Result<Option<T>> {
    if errno == Errno::NOENT { Ok(None) } else { Err(errno) }
}
