//! Notices when one of the daemon's own paths has been removed, and makes a directory again without being led elsewhere.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// Whether `path` names `file`. In doubt it does: only a path that is missing, or has another file, does not.
pub fn is_at(file: impl AsFd, path: &Path) -> bool {
    match (rustix::fs::fstat(file), rustix::fs::lstat(path)) {
        (Ok(own), Ok(found)) => (own.st_dev, own.st_ino) == (found.st_dev, found.st_ino),
        (_, found) => !matches!(found, Err(Errno::NOENT | Errno::NOTDIR)),
    }
}

/// `path` must have no link in it.
pub fn open_dir(path: &Path) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?.into())
}

/// Opens a directory that belonged to `owner`, and makes it if only its last part is missing.
pub fn remake_dir(path: &Path, mode: u32, owner: u32) -> io::Result<File> {
    if let Some((above, name)) = path.parent().zip(path.file_name()) {
        // If this fails, the directory is there, or opening it fails too.
        let _ = rustix::fs::mkdirat(open_dir(above)?, name, Mode::from(mode));
    }
    let dir = open_dir(path)?;
    if ![owner, rustix::process::geteuid().as_raw()].contains(&dir.metadata()?.uid()) {
        return Err(io::Error::other("its directory now belongs to another user"));
    }
    Ok(dir)
}
