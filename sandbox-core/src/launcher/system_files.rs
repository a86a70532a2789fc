//! Writes a system's generated files and its whiteouts, as two layers of its overlay. It follows no link.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{FileType, Mode};

use super::mount_api::{create_file, make_parents, open_path};
use crate::plan::InsidePath;
use crate::system::{Generated, GeneratedKind};

/// Makes them in `dir`, and returns them with the upper one first.
pub fn write_layers(dir: BorrowedFd<'_>, generated: &[Generated], hidden: &[InsidePath]) -> io::Result<[OwnedFd; 2]> {
    let layer = |name| {
        rustix::fs::mkdirat(dir, name, Mode::from(0o755)).map_err(Into::into).and_then(|()| open_path(dir, name))
    };
    let (files, whiteouts) = (layer("generated")?, layer("hidden")?);
    let plain = |mode: &u32| mode & 0o1777;
    for Generated { at, kind } in generated {
        let (parent, name) = make_parents(files.as_fd(), at.as_path())?;
        match kind {
            GeneratedKind::Directory { mode } => rustix::fs::mkdirat(parent, name, Mode::from(plain(mode)))?,
            GeneratedKind::File { mode, content } => create_file(parent.as_fd(), name, plain(mode), content)?,
            GeneratedKind::Link { target } => rustix::fs::symlinkat(OsStr::from_bytes(target), parent, name)?,
        }
    }
    // A directory comes before what is in it.
    let mut hidden = Vec::from_iter(hidden.iter().map(InsidePath::as_path));
    hidden.sort();
    hidden.dedup_by(|inner, outer| inner.starts_with(outer));
    for path in hidden {
        let (parent, name) = make_parents(whiteouts.as_fd(), path)?;
        rustix::fs::mknodat(parent, name, FileType::CharacterDevice, Mode::empty(), 0)?;
    }
    Ok([files, whiteouts])
}
