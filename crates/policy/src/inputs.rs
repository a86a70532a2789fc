//! Records what of the host's files a policy depends on, so that a change to any of it can be noticed.
//!
//! Each input is watched before it is looked at. So a change either shows in the policy, or comes as an event after it.
//! [`crate::paths`] and [`crate::host_files`] report here, and `clippy.toml` keeps the rest of the crate from going
//! round them.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags};
use rustix::io::Errno;

use crate::{host_mounts, limits};

/// The filesystems on which every change passes through this kernel, and so makes an event: ext2 to ext4, XFS, Btrfs,
/// F2FS, ZFS, bcachefs, tmpfs, ramfs and overlayfs, and the read-only SquashFS and EROFS.
const LOCAL_FILESYSTEMS: [u32; 11] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0xf2f5_2010,
    0x2fc1_2fc1,
    0xca45_1a4e,
    0x0102_1994,
    0x8584_58f6,
    0x794c_7630,
    0x7371_7368,
    0xe0f5_e1e2,
];

/// What matters about a file or directory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interest<'a> {
    /// Its owner, mode and other attributes.
    Attributes,
    /// Which file has this name in it, if any, and that file's attributes.
    Name(&'a OsStr),
    /// Which directories are in it.
    Subdirectories,
    /// Which names are in it.
    Entries,
    /// What a file holds. Of a directory, that is its `Entries`.
    Content,
}

/// Starts to watch a path that has no link in it.
pub type Watcher = Box<dyn FnMut(&Path, Interest<'_>) -> io::Result<()>>;

struct Recorder {
    watcher: Watcher,
    /// What is at each path that is watched. `None` if nothing is, or it cannot be reached.
    found: HashMap<PathBuf, Option<FileType>>,
    /// The devices that are known to have one of the [`LOCAL_FILESYSTEMS`].
    local: HashSet<(u32, u32)>,
    remote: Vec<PathBuf>,
}

thread_local! {
    static RECORDER: RefCell<Option<Recorder>> = const { RefCell::new(None) };
}

/// Runs `work`, and also returns whether `watcher` now watches all that the result depends on.
pub(crate) fn record<T>(watcher: Watcher, work: impl FnOnce() -> T) -> (T, bool) {
    /// After a panic, the thread's next work must not be recorded.
    struct Stop;
    impl Drop for Stop {
        fn drop(&mut self) {
            give_up();
        }
    }
    let (found, local, _stop) = (HashMap::new(), HashSet::new(), Stop);
    RECORDER.set(Some(Recorder { watcher, found, local, remote: host_mounts::remote() }));
    (work(), RECORDER.with_borrow(Option::is_some))
}

pub(crate) fn is_recording() -> bool {
    RECORDER.with_borrow(Option::is_some)
}

/// For an input that cannot be watched.
pub(crate) fn give_up() {
    RECORDER.take();
}

/// Call this with the result of a look. A failure that can pass with no event, as for want of descriptors, must not
/// last in a policy that is kept.
pub(crate) fn checked<T>(result: io::Result<T>) -> io::Result<T> {
    result.inspect_err(|cause| Errno::from_io_error(cause).iter().for_each(check_errno))
}

/// As [`checked`].
pub(crate) fn check_errno(cause: &Errno) {
    // `readlink` gives `EINVAL` for what is no link.
    if !matches!(*cause, Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS | Errno::INVAL | Errno::NAMETOOLONG)
    {
        give_up();
    }
}

/// Call this before looking at `path` through no link. A relative one is in the state directory.
pub(crate) fn note(path: &Path, interest: Interest<'_>) {
    RECORDER.with_borrow_mut(|slot| _ = slot.take_if(|recorder| recorder.note(path, interest).is_err()));
}

impl Recorder {
    fn note(&mut self, path: &Path, interest: Interest<'_>) -> io::Result<()> {
        match self.find(path)? {
            Some(_) if interest == Interest::Attributes => Ok(()),
            Some(FileType::Symlink) if path.is_relative() => Err(Errno::LOOP.into()),
            None | Some(FileType::Symlink) => Ok(()),
            Some(FileType::Directory) if interest == Interest::Content => {
                self.watch_if_readable(path, Interest::Entries)
            }
            Some(_) => self.watch_if_readable(path, interest),
        }
    }

    /// Watches each name on the way to `path`, and the attributes of what is there.
    fn find(&mut self, path: &Path) -> io::Result<Option<FileType>> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        if let Some(known) = self.found.get(path) {
            return Ok(*known);
        }
        if self.found.len() >= limits::WATCHED_PATHS || self.remote.iter().any(|mount| path.starts_with(mount)) {
            return Err(Errno::NOTSUP.into());
        }
        let kind = match path.parent().zip(path.file_name()) {
            Some((dir, name)) if self.find(dir)? == Some(FileType::Directory) => {
                let dir = if dir.as_os_str().is_empty() { Path::new(".") } else { dir };
                let watched = (self.watcher)(dir, Interest::Name(name));
                match self.look(path) {
                    // Only the directory's own attributes can change that.
                    Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => None,
                    kind => watched.and(kind)?,
                }
            }
            Some(_) => None,
            None if path.ends_with("..") => return Err(Errno::NOTSUP.into()),
            None => self.look(path)?,
        };
        // Its directory hears nothing of a change through another hard link, or to the top of a mount.
        if kind.is_some_and(|kind| kind != FileType::Symlink) {
            self.watch_if_readable(path, Interest::Attributes)?;
        }
        self.found.insert(path.to_owned(), kind);
        Ok(kind)
    }

    /// Only what can be read can be watched. The rest cannot be read by the policy either.
    fn watch_if_readable(&mut self, path: &Path, interest: Interest<'_>) -> io::Result<()> {
        (self.watcher)(path, interest)
            .or_else(|cause| if cause.kind() == io::ErrorKind::PermissionDenied { Ok(()) } else { Err(cause) })
    }

    fn look(&mut self, path: &Path) -> io::Result<Option<FileType>> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        let file = match rustix::fs::statx(CWD, path, flags, StatxFlags::TYPE) {
            Err(Errno::NOENT) => return Ok(None),
            file => file?,
        };
        let kind = FileType::from_raw_mode(file.stx_mode.into());
        if kind != FileType::Symlink
            && self.local.insert((file.stx_dev_major, file.stx_dev_minor))
            && !LOCAL_FILESYSTEMS.contains(&(rustix::fs::statfs(path)?.f_type as u32))
        {
            return Err(Errno::NOTSUP.into());
        }
        Ok(Some(kind))
    }
}
