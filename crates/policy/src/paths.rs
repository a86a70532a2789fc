//! Opening a host path once, and learning where it really is and which links led there.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use sandboxd_protocol::{Error, Result};

use crate::limits;
use crate::view::View;

#[derive(Debug)]
pub struct Opened {
    /// Where the file really is: a path with no link in it.
    pub path: PathBuf,
    pub fd: OwnedFd,
    pub links: Vec<Link>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub at: PathBuf,
    pub target: PathBuf,
}

/// Opens an absolute path. The descriptor is of the very file at the returned path, whatever changes meanwhile.
pub fn open(path: &Path) -> io::Result<Opened> {
    let open = |path: &Path| open_without_links(path, OFlags::PATH);
    if !path.components().any(|part| part == Component::ParentDir) {
        match open(path) {
            Err(Errno::LOOP) => {}
            other => return Ok(Opened { fd: other?, path: path.components().collect(), links: Vec::new() }),
        }
    }
    let (path, links) = walk(path)?;
    Ok(Opened { fd: open(&path)?, path, links })
}

/// Fails with `ELOOP` where it would have to follow a link.
pub fn open_without_links(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat2(CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// An absolute path with its links resolved. Parts that cannot be looked at are taken as they are written.
pub fn resolve_existing_part(path: &Path) -> PathBuf {
    walk(path).map_or_else(|_| path.to_owned(), |(path, _)| path)
}

/// Resolves links part by part, as the kernel would, and lists them.
pub fn walk(path: &Path) -> io::Result<(PathBuf, Vec<Link>)> {
    walk_trusting(path, |_| true)
}

/// As [`walk`], but a part at a path that is not trusted is taken as it is written, and is not looked at.
pub fn walk_trusting(path: &Path, is_trusted: impl Fn(&Path) -> bool) -> io::Result<(PathBuf, Vec<Link>)> {
    let parts =
        |path: &Path| path.components().rev().map(|part| part.as_os_str().to_owned()).collect::<Vec<OsString>>();
    let mut pending = parts(path);
    let mut resolved = PathBuf::from("/");
    let mut links = Vec::new();
    while let Some(part) = pending.pop() {
        if part == ".." {
            resolved.pop();
        } else if part != "." {
            resolved.push(part);
            if is_trusted(&resolved)
                && let Ok(target) = resolved.read_link()
            {
                if links.len() == limits::LINKS {
                    return Err(Errno::LOOP.into());
                }
                pending.extend(parts(&target));
                links.push(Link { at: resolved.clone(), target });
                resolved.pop();
            }
        }
    }
    Ok((resolved, links))
}

/// The path that a command in `cwd` means by `written`, with the host's links resolved as far as it exists.
pub fn locate(written: &Path, cwd: &Path) -> PathBuf {
    resolve_existing_part(&cwd.join(written))
}

/// Opens a new or empty file on the host for the worker to write, where no command could have redirected it.
pub fn open_for_output(view: &View, path: &Path) -> Result<std::fs::File> {
    let failed = |cause: std::io::Error| Error::io(format!("create {}", path.display()), cause);
    let (resolved, links) = walk(path).map_err(failed)?;
    if let Some(link) = links.iter().find(|link| view.has_writable_parent(&link.at)) {
        return Err(Error::denied(format!(
            "{} is a link that a command could have made; name the real path",
            link.at.display()
        )));
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = rustix::fs::openat2(CWD, &resolved, flags, Mode::from(0o600), ResolveFlags::NO_SYMLINKS);
    let file = std::fs::File::from(file.map_err(|cause| failed(cause.into()))?);
    match file.metadata().map_err(failed)? {
        metadata if metadata.is_file() && metadata.len() == 0 => Ok(file),
        _ => Err(Error::conflict(format!(
            "{} exists and is not an empty file; remove it or name another",
            path.display()
        ))),
    }
}
