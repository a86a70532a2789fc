//! Adds up the size of a tree. It changes nothing, so it leaves out what it may not read.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};

use crate::beneath::{self, Status};
use crate::limits::{ENTRY_BYTES, MAX_MEASURED_DEPTH, MAX_MEASURED_ENTRIES};

/// What one name counts for against a cache's room. Holes count, and so does each hard link, as a copy has neither.
pub fn charge(status: &Status) -> u64 {
    ENTRY_BYTES.saturating_add(if status.is_dir() { 0 } else { status.size })
}

/// What one name takes on disk.
pub fn allocated(status: &Status) -> u64 {
    status.allocated
}

/// The sum of `size` over `name` and all that is beneath it.
pub fn tree(parent: impl AsFd, name: impl AsRef<OsStr>, size: fn(&Status) -> u64) -> u64 {
    Walk { size, entries_left: MAX_MEASURED_ENTRIES, unseen: 0 }.visit(parent.as_fd(), name.as_ref(), 0)
}

/// What it takes on disk, to hold against a limit: `u64::MAX` if it is too deep to tell.
pub fn at_most(parent: impl AsFd, name: &OsStr) -> u64 {
    Walk { size: allocated, entries_left: MAX_MEASURED_ENTRIES, unseen: u64::MAX }.visit(parent.as_fd(), name, 0)
}

struct Walk {
    size: fn(&Status) -> u64,
    entries_left: usize,
    /// What the content of a directory that is too deep counts for.
    unseen: u64,
}

impl Walk {
    fn visit(&mut self, parent: BorrowedFd<'_>, name: &OsStr, depth: usize) -> u64 {
        let Ok(Some(status)) = Status::at(parent, name) else { return 0 };
        let own = (self.size)(&status);
        if !status.is_dir() {
            return own;
        } else if depth == MAX_MEASURED_DEPTH {
            return own.saturating_add(self.unseen);
        }
        let Ok(directory) = beneath::directory(parent, name) else { return own };
        let names = beneath::names(&directory, self.entries_left).unwrap_or_default();
        self.entries_left -= names.len();
        names.iter().fold(own, |sum, name| sum.saturating_add(self.visit(directory.as_fd(), name, depth + 1)))
    }
}
