//! Keeps the copies of the user's settings in a named home up to date, but never overwrites what a command changed.
//!
//! Commands can change the home at any moment. Whatever they put in the way is left, and is no error.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, OFlags};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use crate::beneath::{self, Status};
use crate::limits::MAX_SETTINGS_BYTES;
use crate::slot::{Slot, Writer};

/// The SHA-256 of each file as we last wrote it, by its path from the top of the home.
pub type Hashes = BTreeMap<String, String>;

/// Returns the hashes to pass next time.
pub fn update(
    slot: &Slot,
    writer: &Writer,
    home: BorrowedFd<'_>,
    settings: &[(PathBuf, String)],
    last: &Hashes,
) -> io::Result<Hashes> {
    let mut hashes = Hashes::new();
    for (path, hash) in last {
        if !settings.iter().any(|(wanted, _)| wanted == Path::new(path))
            && let Ok((parent, name)) = parent(home, Path::new(path), find)
            && hash_of_file(&parent, name).as_ref() == Some(hash)
        {
            ignore_obstacle(fs::unlinkat(&parent, name, AtFlags::empty()).map_err(Into::into))?;
        }
    }
    for (path, content) in settings {
        let key = path.to_string_lossy().into_owned();
        let (wanted, last) = (hash(content.as_bytes()), last.get(&key));
        let write = || {
            let (parent, name) = parent(home, path, make)?;
            let found = hash_of_file(&parent, name);
            if found.as_ref() == Some(&wanted) {
                return Ok(true);
            }
            let is_ours = found.is_some() && found.as_ref() == last || Status::at(&parent, name)?.is_none();
            if is_ours {
                fs::renameat(slot, slot.draft(writer, content.as_bytes())?, &parent, name)?;
            }
            Ok(is_ours)
        };
        let hash = if ignore_obstacle(write())? == Some(true) { Some(&wanted) } else { last };
        hashes.extend(hash.map(|hash| (key, hash.clone())));
    }
    Ok(hashes)
}

/// The directory that holds `path`, reached with `enter`, and the last name.
fn parent<'a>(
    home: BorrowedFd<'_>,
    path: &'a Path,
    enter: fn(OwnedFd, &OsStr) -> rustix::io::Result<OwnedFd>,
) -> io::Result<(OwnedFd, &'a OsStr)> {
    let mut names = beneath::split(path).ok_or(Errno::INVAL)?;
    let name = names.pop().ok_or(Errno::INVAL)?;
    Ok((names.into_iter().try_fold(home.try_clone_to_owned()?, enter)?, name))
}

fn find(parent: OwnedFd, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    beneath::open(parent, name, OFlags::PATH | OFlags::DIRECTORY)
}

fn make(parent: OwnedFd, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    beneath::make_directory(parent, name)
}

/// `None` if there is no regular file there that could be ours.
fn hash_of_file(parent: &OwnedFd, name: &OsStr) -> Option<String> {
    let (file, status) = beneath::file(parent, name).ok().filter(|(_, status)| status.size <= MAX_SETTINGS_BYTES)?;
    let mut content = Vec::new();
    file.take(status.size).read_to_end(&mut content).ok()?;
    Some(hash(&content))
}

fn hash(content: &[u8]) -> String {
    format!("{:x}", Sha256::digest(content))
}

/// Turns a failure that a command can cause into `None`.
fn ignore_obstacle<T>(done: io::Result<T>) -> io::Result<Option<T>> {
    use io::ErrorKind::{IsADirectory, PermissionDenied, TooManyLinks};
    match done {
        Err(cause) if matches!(cause.kind(), PermissionDenied | IsADirectory | TooManyLinks) => Ok(None),
        done => beneath::if_present(done),
    }
}
