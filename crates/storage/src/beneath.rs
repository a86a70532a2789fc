//! Opens names beneath a directory that commands wrote. Never follows a link, crosses a mount or blocks.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path};
use std::time::{Duration, SystemTime};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags, Timespec, Timestamps};
use rustix::io::Errno;

/// What `lstat` says of one name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Status {
    pub kind: FileType,
    pub mode: Mode,
    pub size: u64,
    pub allocated: u64,
    pub modified: Timespec,
    /// The change time, in seconds and nanoseconds.
    pub changed: (i64, i64),
    pub is_whiteout: bool,
}

impl Status {
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        Ok(Self::at(file, "")?.ok_or(Errno::NOENT)?)
    }

    /// `None` if there is no such. Links before the last part of `name` are followed, so it is a single name wherever
    /// commands wrote the tree.
    pub fn at(parent: impl AsFd, name: impl AsRef<OsStr>) -> io::Result<Option<Self>> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        let stat = match fs::statx(parent, name.as_ref(), flags, StatxFlags::BASIC_STATS) {
            Err(Errno::NOENT) => return Ok(None),
            stat => stat?,
        };
        let kind = FileType::from_raw_mode(stat.stx_mode.into());
        Ok(Some(Self {
            kind,
            mode: Mode::from_raw_mode(stat.stx_mode.into()),
            size: stat.stx_size,
            allocated: stat.stx_blocks.saturating_mul(512),
            modified: Timespec { tv_sec: stat.stx_mtime.tv_sec, tv_nsec: stat.stx_mtime.tv_nsec.into() },
            changed: (stat.stx_ctime.tv_sec, stat.stx_ctime.tv_nsec.into()),
            is_whiteout: kind == FileType::CharacterDevice && (stat.stx_rdev_major, stat.stx_rdev_minor) == (0, 0),
        }))
    }

    pub fn is_dir(&self) -> bool {
        self.kind == FileType::Directory
    }

    pub fn modified_time(&self) -> SystemTime {
        let since = Duration::try_from(self.modified).ok();
        since.and_then(|since| SystemTime::UNIX_EPOCH.checked_add(since)).unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// What sets another file's modification time to this one's.
    pub fn timestamps(&self) -> Timestamps {
        Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT }, last_modification: self.modified }
    }

    /// Gives a file or directory this mode and time. A file gets no set-id bit.
    pub fn apply_to(&self, file: impl AsFd) -> io::Result<()> {
        fs::futimens(&file, &self.timestamps())?;
        Ok(fs::fchmod(&file, if self.is_dir() { self.mode } else { self.mode - Mode::SUID - Mode::SGID })?)
    }
}

pub fn open(parent: impl AsFd, path: impl AsRef<Path>, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    fs::openat2(parent, path.as_ref(), flags | OFlags::CLOEXEC, Mode::empty(), resolve)
}

/// Opens a directory so that it can be listed, locked and synced.
pub fn directory(parent: impl AsFd, path: impl AsRef<Path>) -> rustix::io::Result<OwnedFd> {
    open(parent, path, OFlags::RDONLY | OFlags::DIRECTORY)
}

/// As [`directory`], but first gives its owner the rights in `needed`, which include reading. Also returns the mode
/// that it had.
pub fn force_directory(parent: impl AsFd, name: impl AsRef<Path>, needed: Mode) -> io::Result<(OwnedFd, Mode)> {
    let found = open(parent, name, OFlags::PATH | OFlags::DIRECTORY)?;
    let mode = Status::of(&found)?.mode;
    if !mode.contains(needed) {
        fs::chmod(by_descriptor(&found), mode | needed)?;
    }
    Ok((directory(found, ".")?, mode))
}

/// Opens a regular file for reading.
pub fn file(parent: impl AsFd, name: impl AsRef<Path>) -> io::Result<(File, Status)> {
    let file = File::from(open(parent, name, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?);
    let status = Status::of(&file)?;
    if status.kind == FileType::RegularFile { Ok((file, status)) } else { Err(Errno::STALE.into()) }
}

/// As [`file`], but gives its owner the right to read it if need be.
pub fn force_file(parent: impl AsFd, name: impl AsRef<Path>) -> io::Result<(File, Status)> {
    match file(&parent, &name) {
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            let found = open(&parent, &name, OFlags::PATH)?;
            fs::chmod(by_descriptor(&found), Status::of(&found)?.mode | Mode::RUSR)?;
            file(parent, name)
        }
        opened => opened,
    }
}

/// Makes a file that only we can read.
pub fn create(parent: impl AsFd, name: impl AsRef<OsStr>) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(fs::openat(parent, name.as_ref(), flags, Mode::RUSR | Mode::WUSR)?.into())
}

/// Opens a directory, which is made if it is missing.
pub fn make_directory(parent: impl AsFd, name: impl AsRef<OsStr>) -> rustix::io::Result<OwnedFd> {
    match fs::mkdirat(&parent, name.as_ref(), Mode::RWXU) {
        Ok(()) | Err(Errno::EXIST) => directory(parent, name.as_ref()),
        Err(errno) => Err(errno),
    }
}

/// Up to `limit` of the names in a directory.
pub fn names(directory: impl AsFd, limit: usize) -> io::Result<Vec<std::ffi::OsString>> {
    Ok(sandboxd_layers::names(directory, limit)?.into_iter().map(OsStringExt::from_vec).collect())
}

/// The names in a path, whether or not it is absolute. `None` if it has `..` in it.
pub fn split(path: &Path) -> Option<Vec<&OsStr>> {
    let names = path.components().filter(|part| !matches!(part, Component::RootDir | Component::CurDir));
    names.map(|part| matches!(part, Component::Normal(_)).then(|| part.as_os_str())).collect()
}

/// Whether opening failed because the name is missing, or is not the plain file or directory that was expected.
pub fn is_absent(cause: &io::Error) -> bool {
    use Errno as E;
    matches!(E::from_io_error(cause), Some(E::NOENT | E::NOTDIR | E::LOOP | E::XDEV | E::NXIO | E::STALE))
}

/// Turns a failure for which [`is_absent`] holds into `None`.
pub fn if_present<T>(opened: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match opened.map_err(Into::into) {
        Err(cause) if is_absent(&cause) => Ok(None),
        opened => opened.map(Some),
    }
}

/// Reaches the very file that an `O_PATH` descriptor holds, whatever has happened to its name.
fn by_descriptor(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
