//! Copies what a scan found from the sandbox's tmpfs to a directory on the state's disk that no sandbox sees.
//!
//! It copies no more than the scan counted: a file that has changed since is left out.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags};
use rustix::io::Errno;

use crate::beneath::{self, Status};
use crate::limits::MAX_SINGLE_SYNCS;
use crate::scan::{Change, Directory, LIST};

/// Makes `name` in `staging` a copy of `root`. The copy is on disk when this returns: were it renamed into place
/// before, a power cut could leave empty files there, which tools would take for good ones.
pub fn stage(root: &Directory, staging: BorrowedFd<'_>, stored: BorrowedFd<'_>, name: &str) -> io::Result<()> {
    let mut copier = Copier { unsynced: Some(Vec::new()) };
    copier.directory(root, None, staging, Some(stored), name.as_ref())?;
    match copier.unsynced {
        Some(few) => Ok(few.iter().try_for_each(fs::fsync)?),
        None => Ok(fs::syncfs(staging)?),
    }
}

struct Copier {
    /// What has been made, or `None` once that is too much to sync one by one.
    unsynced: Option<Vec<OwnedFd>>,
}

impl Copier {
    /// `from` is the parent in the sandbox's tmpfs, and `stored` the one that it will be merged into, if there are any.
    fn directory(
        &mut self,
        directory: &Directory,
        from: Option<BorrowedFd<'_>>,
        to: BorrowedFd<'_>,
        stored: Option<BorrowedFd<'_>>,
        name: &OsStr,
    ) -> io::Result<()> {
        let opened = match from.filter(|_| directory.upper.is_none()) {
            Some(from) => beneath::if_present(beneath::force_directory(from, name, LIST))?.map(|(opened, _)| opened),
            None => None,
        };
        let from = directory.upper.as_ref().or(opened.as_ref()).map(AsFd::as_fd);
        let made = beneath::make_directory(to, name)?;
        let stored = stored.filter(|_| !directory.is_opaque).and_then(|stored| beneath::directory(stored, name).ok());
        let stored = stored.as_ref().map(AsFd::as_fd);
        for (name, change) in &directory.children {
            match (change, from) {
                (Change::Directory(directory), _) => self.directory(directory, from, made.as_fd(), stored, name)?,
                (Change::File(status), Some(from)) => self.file(status, from, made.as_fd(), name)?,
                (Change::Link(status), Some(from)) => link(status, from, made.as_fd(), name)?,
                (Change::Removed, _) | (_, None) => {}
            }
        }
        directory.status.iter().try_for_each(|status| status.apply_to(&made))?;
        // Only a new directory is itself renamed into place.
        if stored.is_none() {
            self.sync_later(made);
        }
        Ok(())
    }

    fn file(&mut self, status: &Status, from: BorrowedFd<'_>, to: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
        let Some((source, _)) = beneath::if_present(beneath::force_file(from, name))? else { return Ok(()) };
        let mut made = beneath::create(to, name)?;
        let copied = io::copy(&mut (&source).take(status.size), &mut made)?;
        let now = Status::of(&source)?;
        if (copied, now.size, now.modified) != (status.size, status.size, status.modified) {
            return Ok(fs::unlinkat(to, name, AtFlags::empty())?);
        }
        status.apply_to(&made)?;
        self.sync_later(made.into());
        Ok(())
    }

    fn sync_later(&mut self, made: OwnedFd) {
        match &mut self.unsynced {
            Some(few) if few.len() < MAX_SINGLE_SYNCS => few.push(made),
            _ => self.unsynced = None,
        }
    }
}

fn link(status: &Status, from: BorrowedFd<'_>, to: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
    let target = match fs::readlinkat(from, name, Vec::new()) {
        Err(Errno::NOENT | Errno::INVAL) => return Ok(()),
        target => target?,
    };
    fs::symlinkat(target, to, name)?;
    Ok(fs::utimensat(to, name, &status.timestamps(), AtFlags::SYMLINK_NOFOLLOW)?)
}
