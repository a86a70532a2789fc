//! Turns the names in a tar into directories beneath the helper's root, and follows links as the image's commands would.
//!
//! A path here has no slash at either end, and no `.` or `..`. The root's is empty.

use std::os::fd::OwnedFd;

use rustix::fs::{self, CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result, text};

use super::budget::{Budget, DISK_BLOCK};
use super::walk::open_directory;
use crate::limits;

const STEP: &str = "open its directory";

pub struct Directory {
    pub fd: OwnedFd,
    /// It leads through no link.
    pub path: Vec<u8>,
}

/// What to do about directories that are missing on the way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parents {
    Make,
    Require,
}

/// Why a path leads to no directory.
pub enum Missing {
    Directory,
    /// This part of it is something else.
    NotDirectory(Vec<u8>),
    /// This link has no target.
    LinkTarget(Vec<u8>),
}

pub fn normalize(name: &[u8]) -> Result<Vec<u8>> {
    let parts = Vec::from_iter(components(name));
    if parts.contains(&&b".."[..]) {
        return Err(Error::invalid("a name with `..` could lead out of the image"));
    }
    if name.contains(&0) {
        return Err(Error::invalid("a name has a null character"));
    }
    let path = parts.join(&b'/');
    check_size(&path).map(|()| path)
}

/// A path's directory and its last name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter().rposition(|byte| *byte == b'/').map_or((&[], path), |slash| (&path[..slash], &path[slash + 1..]))
}

pub fn join(directory: &[u8], name: &[u8]) -> Vec<u8> {
    if directory.is_empty() { name.to_vec() } else { [directory, name].join(&b'/') }
}

pub fn show(path: &[u8]) -> String {
    text::shorten(&text::escape(path), 200).into_owned()
}

pub fn blame(path: &[u8], error: Error) -> Error {
    Error { message: format!("`{}`: {error}", show(path)), ..error }
}

/// Opens a directory.
pub fn resolve(path: &[u8], parents: Parents, budget: &mut Budget) -> Result<Result<Directory, Missing>> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    if let Ok(fd) = fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        return Ok(Ok(Directory { fd, path: path.to_vec() }));
    }
    let root = || open_directory(CWD, "/").map(|fd| Directory { fd, path: Vec::new() }).step(STEP);
    let (mut at, mut links) = (root()?, Vec::new());
    // The next name is last. Each has the number of the link that it is from.
    let mut waiting = Vec::from_iter(components(path).rev().map(|name| (name.to_vec(), None::<usize>)));
    while let Some((name, link)) = waiting.pop() {
        let path = if name == b".." { split(&at.path).0.to_vec() } else { join(&at.path, &name) };
        check_size(&path)?;
        budget.count_step()?;
        match (open_directory(&at.fd, &name[..]), link) {
            (Ok(fd), _) => at = Directory { fd, path },
            (Err(Errno::NOENT), Some(link)) => return Ok(Err(Missing::LinkTarget(links.swap_remove(link)))),
            (Err(Errno::NOENT), None) if parents == Parents::Make => {
                budget.count_entry()?;
                budget.charge(DISK_BLOCK)?;
                fs::mkdirat(&at.fd, &name[..], Mode::from(0o755)).step("make its directory")?;
                waiting.push((name, None));
            }
            (Err(Errno::NOENT), None) => return Ok(Err(Missing::Directory)),
            (Err(Errno::NOTDIR | Errno::LOOP), _) => {
                let target = match fs::readlinkat(&at.fd, &name[..], Vec::new()) {
                    Err(Errno::INVAL) => return Ok(Err(Missing::NotDirectory(path))),
                    target => target.step(STEP)?.into_bytes(),
                };
                if links.len() == limits::LINKS_IN_A_PATH {
                    return Err(Error::limit(format!("its path has more than the limit of {} links", links.len())));
                }
                waiting.extend(components(&target).rev().map(|name| (name.to_vec(), Some(links.len()))));
                links.push(path);
                if target.starts_with(b"/") {
                    at = root()?;
                }
            }
            (Err(errno), _) => return Err(Error::io(STEP, errno)),
        }
    }
    Ok(Ok(at))
}

impl Missing {
    pub fn into_error(self) -> Error {
        Error::invalid(match self {
            Self::Directory => "its directory is missing".to_owned(),
            Self::NotDirectory(path) => format!("`{}` is not a directory", show(&path)),
            Self::LinkTarget(path) => format!("the link `{}` leads nowhere in the image", show(&path)),
        })
    }
}

pub fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !matches!(name, [] | [b'.']))
}

fn check_size(path: &[u8]) -> Result<()> {
    let (bytes, depth) = (limits::PATH_BYTES, limits::PATH_DEPTH);
    if path.len() <= bytes && (path.len() < 2 * depth || components(path).count() <= depth) {
        return Ok(());
    }
    Err(Error::limit(format!("its path is longer than the limit of {depth} names or {bytes} bytes")))
}
