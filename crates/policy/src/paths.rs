//! Opens host paths: once, learning where each really is and which links led there, or through no link at all.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;
use sandbox_core::plan::{READ_DIR, WRITE_DIR};
use sandbox_core::sys;
use sandboxd_protocol::{Error, Result};

use crate::inputs::{self, Interest, check_errno, checked};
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

/// The inode number, and the birth time that tells a file from an earlier one with that number.
pub type FileId = (u64, i64, u32);

impl Opened {
    pub fn kind(&self) -> Option<FileType> {
        rustix::fs::fstat(&self.fd).ok().map(|status| FileType::from_raw_mode(status.st_mode))
    }

    /// As [`sandbox_core::text_file::read_text`], of this very file.
    #[allow(clippy::disallowed_methods)]
    pub fn read_text(&self) -> io::Result<String> {
        inputs::note(&self.path, Interest::Content);
        checked(sandbox_core::text_file::read_text(Path::new(&sys::fd_path(self.fd.as_fd()))))
    }
}

/// Opens an absolute path. The descriptor is of the very file at the returned path, whatever changes meanwhile.
pub fn open(path: &Path) -> io::Result<Opened> {
    open_noting(path, |_, _| {})
}

/// As [`open`]. If the path has a link or a `..` in it, `note` learns the links and where they lead, even if
/// nothing is there. For a loop of links, it gets `None` as the place.
pub fn open_noting(path: &Path, note: impl FnOnce(Option<&Path>, &[Link])) -> io::Result<Opened> {
    let open = |path: &Path| open_without_links(path, OFlags::PATH);
    if !has_dot_dot(path) {
        match open(path) {
            Err(Errno::LOOP) => {}
            other => return Ok(Opened { fd: other?, path: path.components().collect(), links: Vec::new() }),
        }
    }
    let mut links = Vec::new();
    let path = follow(path, |_| true, &mut links);
    note(path.as_deref().ok(), &links);
    let path = path?;
    Ok(Opened { fd: open(&path)?, path, links })
}

/// As [`open`], but not through a link that a command could have made.
pub fn open_trusted(view: &View, path: &Path) -> io::Result<Opened> {
    let found = open(path)?;
    match untrusted_link(view, &found.links) {
        Some(_) => Err(io::Error::other("it is behind a link that a command could have made")),
        None => Ok(found),
    }
}

/// The first of `links` that a command, now or in an earlier sandbox, could have made.
pub fn untrusted_link<'l>(view: &View, links: &'l [Link]) -> Option<&'l Link> {
    let is_system = |link: &Link| view.grant(&link.at).is_some_and(|grant| grant.is_system);
    links.iter().find(|link| link.at.starts_with(&view.workspace) || (view.can_make(&link.at) && !is_system(link)))
}

fn has_dot_dot(path: &Path) -> bool {
    path.components().any(|part| part == Component::ParentDir)
}

/// Fails with `ELOOP` where it would have to follow a link.
pub fn open_without_links(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    inputs::note(path, Interest::Attributes);
    rustix::fs::openat2(CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
        .inspect_err(check_errno)
}

/// As [`open_without_links`], and never leaves `dir`.
pub fn open_beneath(dir: BorrowedFd<'_>, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat2(
        dir,
        path,
        flags | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH,
    )
}

/// A command can swap a directory for a link at any moment, so none is followed.
pub fn open_dir(dir: &Path) -> rustix::io::Result<OwnedFd> {
    open_without_links(dir, OFlags::RDONLY | OFlags::DIRECTORY)
}

pub fn file_id(path: &Path, how: ResolveFlags) -> rustix::io::Result<FileId> {
    inputs::note(path, Interest::Attributes);
    let file = rustix::fs::openat2(CWD, path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty(), how)
        .inspect_err(check_errno)?;
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let found = rustix::fs::statx(file, "", flags, StatxFlags::INO | StatxFlags::BTIME)?;
    Ok((found.stx_ino, found.stx_btime.tv_sec, found.stx_btime.tv_nsec))
}

/// Opens what an `O_PATH` descriptor is of, if that is a regular file. Opening a device can have effects.
pub fn reopen_to_read(place: OwnedFd) -> io::Result<File> {
    let place = File::from(place);
    if !place.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    checked(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(sys::fd_path(place.as_fd())))
}

/// Reads no more than the file's size: reading one of the kernel's, whose size is 0, can have effects.
pub fn read(place: OwnedFd, limit: usize) -> io::Result<Vec<u8>> {
    let file = reopen_to_read(place)?;
    let size = file.metadata()?.len();
    if size > limit as u64 {
        return Err(io::Error::other(format!("it is larger than {} KiB", limit >> 10)));
    }
    let mut content = Vec::with_capacity(size as usize);
    checked(file.take(size).read_to_end(&mut content))?;
    Ok(content)
}

/// As [`read`], of a file that is reached through no link.
pub fn read_without_links(file: &Path, limit: usize) -> io::Result<Vec<u8>> {
    inputs::note(file, Interest::Content);
    read(open_without_links(file, OFlags::PATH)?, limit)
}

/// The one line of a regular file, reached through no link.
pub fn read_line(file: &Path) -> Option<Vec<u8>> {
    let line = read_without_links(file, libc::PATH_MAX as usize).ok()?;
    Some(line.trim_ascii_end().to_vec()).filter(|line| !line.is_empty())
}

/// Only the last part of `path` may be a link.
pub fn kind(path: &Path) -> rustix::io::Result<FileType> {
    let path_fd = open_without_links(path, OFlags::PATH | OFlags::NOFOLLOW)?;
    Ok(FileType::from_raw_mode(rustix::fs::fstat(path_fd)?.st_mode))
}

/// Links are left out.
pub fn subdirectories(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    inputs::note(dir, Interest::Subdirectories);
    let entries = open_dir(dir)
        .and_then(Dir::new)
        .inspect_err(check_errno)
        .into_iter()
        .flatten()
        .map_while(|entry| entry.inspect_err(check_errno).ok());
    let dir = dir.to_owned();
    entries.take(limits::WORKTREE_DIRECTORIES).filter_map(move |entry| {
        let name =
            Some(OsStr::from_bytes(entry.file_name().to_bytes())).filter(|name| *name != "." && *name != "..")?;
        match entry.file_type() {
            FileType::Directory => Some(dir.join(name)),
            FileType::Unknown => Some(dir.join(name)).filter(|path| is_dir(path)),
            _ => None,
        }
    })
}

pub fn is_dir(path: &Path) -> bool {
    kind(path) == Ok(FileType::Directory)
}

/// Takes out each `..` with the name before it. That is right only where that name is not a link.
pub fn normalise(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir { _ = plain.pop() } else { plain.push(part) }
    }
    plain
}

/// An absolute path with its links resolved. Parts that cannot be looked at are taken as they are written.
pub fn resolve_existing_part(path: &Path) -> PathBuf {
    walk(path).map_or_else(|_| path.to_owned(), |(path, _)| path)
}

/// Resolves links part by part, as the kernel would, and lists them.
pub fn walk(path: &Path) -> io::Result<(PathBuf, Vec<Link>)> {
    // Most paths have no link, and one call shows that.
    if path.is_absolute()
        && !has_dot_dot(path)
        && matches!(open_without_links(path, OFlags::PATH), Ok(_) | Err(Errno::NOENT))
    {
        return Ok((path.components().collect(), Vec::new()));
    }
    walk_trusting(path, |_| true)
}

/// As [`walk`], but a part at a path that is not trusted is taken as it is written, and is not looked at.
pub fn walk_trusting(path: &Path, is_trusted: impl Fn(&Path) -> bool) -> io::Result<(PathBuf, Vec<Link>)> {
    let mut links = Vec::new();
    Ok((follow(path, is_trusted, &mut links)?, links))
}

/// Resolves `path` and adds each link on the way to `links`, where the caller also finds them after a failure.
fn follow(path: &Path, is_trusted: impl Fn(&Path) -> bool, links: &mut Vec<Link>) -> io::Result<PathBuf> {
    let parts =
        |path: &Path| path.components().rev().map(|part| part.as_os_str().to_owned()).collect::<Vec<OsString>>();
    let mut pending = parts(path);
    let mut resolved = PathBuf::from("/");
    while let Some(part) = pending.pop() {
        if part == ".." {
            resolved.pop();
        } else if part != "." {
            resolved.push(part);
            if is_trusted(&resolved)
                && let Ok(target) = read_link(&resolved)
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
    Ok(resolved)
}

/// Only the last part of `path` may be a link.
#[allow(clippy::disallowed_methods)]
pub fn read_link(path: &Path) -> io::Result<PathBuf> {
    inputs::note(path, Interest::Attributes);
    checked(path.read_link())
}

/// The path that a command in `cwd` means by `written`, with the host's links resolved as far as it exists.
pub fn locate(written: &Path, cwd: &Path) -> PathBuf {
    let path = cwd.join(written);
    let granted = [READ_DIR, WRITE_DIR].iter().find_map(|dir| Some(Path::new("/").join(path.strip_prefix(dir).ok()?)));
    resolve_existing_part(&granted.unwrap_or(path))
}

/// Opens a new or empty file on the host for the worker to write, where no command could have redirected it.
pub fn open_for_output(view: &View, path: &Path) -> Result<File> {
    let failed = |cause: std::io::Error| Error::io(format!("create {}", path.display()), cause);
    let (resolved, links) = walk(path).map_err(failed)?;
    if let Some(link) = links.iter().find(|link| view.can_make(&link.at)) {
        return Err(Error::denied(format!(
            "{} is a link that a command could have made; name the real path",
            link.at.display()
        )));
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = rustix::fs::openat2(CWD, &resolved, flags, Mode::from(0o600), ResolveFlags::NO_SYMLINKS);
    let file = File::from(file.map_err(|cause| failed(cause.into()))?);
    match file.metadata().map_err(failed)? {
        metadata if metadata.is_file() && metadata.len() == 0 => Ok(file),
        _ => Err(Error::conflict(format!(
            "{} exists and is not an empty file; remove it or name another",
            path.display()
        ))),
    }
}
