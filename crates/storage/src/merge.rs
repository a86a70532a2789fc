//! Moves a staged tree into the stored one, which other sandboxes are reading meanwhile.
//!
//! Each file, and each whole directory that is new, arrives by one rename, and what it replaces leaves by one.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, Mode};

use crate::beneath::{self, Status};
use crate::limits::ENTRY_BYTES;
use crate::measure;
use crate::scan::{Change, Directory};

/// How much of the stored `name` a merge of `directory` would replace or remove, as it counts against the room.
pub fn replaced(directory: &Directory, stored: BorrowedFd<'_>, name: &OsStr) -> u64 {
    let whole = |parent, name| measure::tree(parent, name, measure::charge);
    let Some(opened) = beneath::directory(stored, name).ok().filter(|_| !directory.is_opaque) else {
        return whole(stored, name);
    };
    let each = directory.children.iter().map(|(name, change)| match change {
        Change::Directory(directory) => replaced(directory, opened.as_fd(), name),
        _ => measure::tree(&opened, name, measure::charge),
    });
    each.fold(ENTRY_BYTES, u64::saturating_add)
}

/// Merges `name` in `staging` into `name` in `stored`. What is replaced is left in `staging`.
pub fn merge(root: &Directory, staging: BorrowedFd<'_>, stored: BorrowedFd<'_>, name: &str) -> io::Result<()> {
    Merge { trash: staging, trashed: 0 }.directory(root, staging, stored, name.as_ref())
}

struct Merge<'a> {
    trash: BorrowedFd<'a>,
    trashed: u64,
}

impl Merge<'_> {
    fn directory(
        &mut self,
        directory: &Directory,
        staged: BorrowedFd<'_>,
        stored: BorrowedFd<'_>,
        name: &OsStr,
    ) -> io::Result<()> {
        // Even to move a directory takes the right to write to it.
        let (from, _) = beneath::force_directory(staged, name, Mode::RWXU)?;
        let merged = if !directory.is_opaque && Status::at(stored, name)?.is_some_and(|old| old.is_dir()) {
            let (to, _) = beneath::force_directory(stored, name, Mode::RWXU)?;
            for (name, change) in &directory.children {
                match change {
                    Change::Directory(directory) => self.directory(directory, from.as_fd(), to.as_fd(), name)?,
                    Change::File(_) | Change::Link(_) => self.file(from.as_fd(), to.as_fd(), name)?,
                    Change::Removed => self.remove(to.as_fd(), name)?,
                }
            }
            to
        } else {
            self.remove(stored, name)?;
            fs::renameat(staged, name, stored, name)?;
            from
        };
        directory.status.iter().try_for_each(|status| status.apply_to(&merged))
    }

    fn file(&mut self, staged: BorrowedFd<'_>, stored: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
        if Status::at(stored, name)?.is_some_and(|old| old.is_dir()) {
            self.remove(stored, name)?;
        }
        // It was not staged if it was still changing.
        beneath::if_present(fs::renameat(staged, name, stored, name)).map(drop)
    }

    fn remove(&mut self, stored: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
        let Some(old) = Status::at(stored, name)? else { return Ok(()) };
        if old.is_dir() {
            beneath::force_directory(stored, name, Mode::RWXU)?;
        }
        self.trashed += 1;
        Ok(fs::renameat(stored, name, self.trash, self.trashed.to_string())?)
    }
}
