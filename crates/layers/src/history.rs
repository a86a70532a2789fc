//! Passes on what a copy knows of the host's past, by hard links: a file that has several is only ever replaced.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::layer::BASELINE;
use crate::originals::ORIGINALS;
use crate::tree;

/// All but the baseline may be absent.
const FILES: &[&str] = &[BASELINE, ORIGINALS];
const DRAFT: &str = "history.draft";

/// Gives `to` the history in `from`, in place of any that it has. It may be interrupted and run again.
pub fn link(from: BorrowedFd<'_>, to: BorrowedFd<'_>) -> io::Result<()> {
    for name in FILES {
        match link_file(from, name, to, name) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                tree::remove_all(to, DRAFT)?;
                link_file(from, name, to, DRAFT)?;
                fs::renameat(to, DRAFT, to, *name)?;
                // A rename onto another name of the same file leaves both.
                tree::remove_all(to, DRAFT)?;
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && *name != BASELINE => tree::remove_all(to, name)?,
            linked => linked?,
        }
    }
    Ok(())
}

fn link_file(from: BorrowedFd<'_>, old: &str, to: BorrowedFd<'_>, new: &str) -> io::Result<()> {
    match fs::linkat(from, old, to, new, AtFlags::empty()) {
        Err(Errno::MLINK) => {
            let file = File::from(fs::openat(from, old, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?);
            tree::copy(&file, &tree::create(to, new)?)
        }
        linked => Ok(linked?),
    }
}
