//! Finds or makes what a plan's mounts, links and files go on, without following any symbolic link.
//!
//! It makes things only in the sandbox's own directories. Some of those last, so a command may have put something else
//! at the path. That is renamed, so that it neither stops the sandbox nor is lost. A directory on the way that a command
//! has closed to its owner is opened again.
//!
//! Nothing is renamed in a new [system](crate::system), where a link such as `/lib` is needed as it is.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, RenameFlags};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use super::mount_api::{self, is_dir};
use crate::confine::privileges;
use crate::limits;
use crate::mount_table::mount_id;
use crate::sys::fd_path;

/// What a sandbox's root directory is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Empty,
    NewSystem,
    /// It has started before, so whatever is now in a mount's way, a command put there.
    UsedSystem,
}

impl Origin {
    pub fn is_system(self) -> bool {
        self != Self::Empty
    }
}

pub struct MountPoints<'a> {
    root: BorrowedFd<'a>,
    origin: Origin,
    /// The ids of the mounts in which things may be made.
    own: Vec<u64>,
    /// The id of the root's mount, if that is a system.
    system: Option<u64>,
    /// The path and mount id of the named home, in which another sandbox can rename a mount point at any moment.
    named_home: Option<(&'a Path, u64)>,
    /// The outermost mounts in it. A path in one is opened from here, so that what hides or protects cannot miss it.
    tops: Vec<(PathBuf, OwnedFd)>,
}

impl<'a> MountPoints<'a> {
    pub fn new(root: BorrowedFd<'a>, origin: Origin) -> io::Result<Self> {
        let id = mount_id(root)?;
        let system = origin.is_system().then_some(id);
        Ok(Self { root, origin, own: vec![id], system, named_home: None, tops: Vec::new() })
    }

    fn is_in_system(&self, file: BorrowedFd<'_>) -> io::Result<bool> {
        Ok(self.system.is_some() && self.system == Some(mount_id(file)?))
    }

    /// Runs `body`, which looks up or makes one name in `dir`, as the sandbox's user could.
    ///
    /// The root of a system may do so in any of its directories. The overlay itself works with no more than that user's
    /// rights, so the capabilities reach nothing else.
    fn inside<T>(&self, dir: BorrowedFd<'_>, body: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let more = CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER;
        if self.is_in_system(dir)? { privileges::with_raised(more, body) } else { body() }
    }

    /// To be called for each mount that is attached and can have others in it.
    pub fn attached(&mut self, at: &Path, mount: BorrowedFd<'_>) -> io::Result<()> {
        self.tops.retain(|(top, _)| !top.starts_with(at));
        if self.named_home_around(at).is_some() {
            self.tops.push((at.to_owned(), mount.try_clone_to_owned()?));
        }
        Ok(())
    }

    pub fn set_named_home(&mut self, at: &'a Path, mount: BorrowedFd<'_>) -> io::Result<()> {
        mount_id(mount).map(|id| self.named_home = Some((at, id)))
    }

    /// The named home's mount id, if `path` is in the home and in no mount there.
    fn named_home_around(&self, path: &Path) -> Option<u64> {
        let (home, id) = self.named_home?;
        let is_in_top = self.tops.iter().any(|(top, _)| path.starts_with(top));
        (path.starts_with(home) && path != home && !is_in_top).then_some(id)
    }

    /// Where to attach `mount`. It fails if a rename in the named home has led the path into another mount.
    pub fn point_for(&self, mount: BorrowedFd<'_>, path: &Path) -> io::Result<OwnedFd> {
        let point = if is_dir(mount)? { self.dir(path) } else { self.file(path) }?;
        match self.named_home_around(path) {
            Some(id) if mount_id(point.as_fd())? != id => {
                Err(io::Error::other("another sandbox with this named home has moved its place"))
            }
            _ => Ok(point),
        }
    }

    pub fn add_own(&mut self, mount: BorrowedFd<'_>) -> io::Result<()> {
        mount_id(mount).map(|id| self.own.push(id))
    }

    /// If the path ends in a link, that link is what is opened.
    pub fn open(&self, path: &Path) -> io::Result<OwnedFd> {
        match self.tops.iter().find_map(|(top, mount)| Some((path.strip_prefix(top).ok()?, mount))) {
            Some((rest, mount)) if rest.as_os_str().is_empty() => mount.try_clone(),
            Some((rest, mount)) => mount_api::open_without_links(mount.as_fd(), rest),
            None if self.system.is_some() => self.open_through_system(path),
            None => mount_api::open_without_links(self.root, path),
        }
    }

    fn open_through_system(&self, path: &Path) -> io::Result<OwnedFd> {
        path.iter().skip(1).try_fold(self.root.try_clone_to_owned()?, |dir, name| {
            self.inside(dir.as_fd(), || mount_api::open_path(dir.as_fd(), name))
        })
    }

    /// Whether a system has a file of its own at or above `path`, which a link or a seed is not to replace.
    fn is_taken(&self, path: &Path) -> io::Result<bool> {
        let Some((nearest, found)) =
            self.system.and_then(|_| path.ancestors().find_map(|it| Some((it, self.open(it).ok()?))))
        else {
            return Ok(false);
        };
        Ok(self.is_in_system(found.as_fd())? && (nearest == path || !is_dir(found.as_fd())?))
    }

    pub fn dir(&self, path: &Path) -> io::Result<OwnedFd> {
        self.open_or_make(path, &is_dir, &|dir, name| Ok(rustix::fs::mkdirat(dir, name, Mode::from(0o755))?))
    }

    /// Anything but a directory will do to mount a file on.
    fn file(&self, path: &Path) -> io::Result<OwnedFd> {
        self.open_or_make(path, &|found| Ok(!is_dir(found)?), &|dir, name| {
            mount_api::create_file(dir, name, 0o644, b"")
        })
    }

    pub fn link(&self, path: &Path, target: &[u8]) -> io::Result<()> {
        if self.is_taken(path)? {
            return Ok(());
        }
        let leads_there = |found: BorrowedFd<'_>| {
            Ok(rustix::fs::readlinkat(found, "", Vec::new()).is_ok_and(|known| known.as_bytes() == target))
        };
        let make = |dir: BorrowedFd<'_>, name: &OsStr| Ok(rustix::fs::symlinkat(OsStr::from_bytes(target), dir, name)?);
        self.open_or_make(path, &leads_there, &make).map(drop)
    }

    pub fn seed(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        if self.is_taken(path)? {
            return Ok(());
        }
        let (dir, name) = self.own_parent(path)?.ok_or(Errno::NOENT)?;
        match self.inside(dir.as_fd(), || mount_api::create_file(dir.as_fd(), name, 0o644, content)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                move_aside(dir.as_fd(), name)?;
                mount_api::create_file(dir.as_fd(), name, 0o644, content)
            }
            other => other,
        }
    }

    fn open_or_make(
        &self,
        path: &Path,
        fits: &dyn Fn(BorrowedFd<'_>) -> io::Result<bool>,
        make: &dyn Fn(BorrowedFd<'_>, &OsStr) -> io::Result<()>,
    ) -> io::Result<OwnedFd> {
        let can_be_mended = |error: &io::Error| {
            matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS))
        };
        let missing = match self.open(path) {
            Ok(found) if fits(found.as_fd())? => return Ok(found),
            Ok(_) => Errno::NOENT.into(),
            Err(error) if can_be_mended(&error) => error,
            Err(error) => return Err(error),
        };
        // Another sandbox with the same named home may be doing the same.
        let (dir, name) = self.own_parent(path)?.ok_or(missing)?;
        for _ in 0..2 {
            match self.inside(dir.as_fd(), || make(dir.as_fd(), name)) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
            let found = self.inside(dir.as_fd(), || mount_api::open_path(dir.as_fd(), name))?;
            if fits(found.as_fd())? {
                return Ok(found);
            }
            if self.origin == Origin::NewSystem && self.is_in_system(dir.as_fd())? {
                let advice = "in the sandbox's system is a link or of another type; choose a path with no link in it";
                return Err(io::Error::other(format!("{} {advice}", path.display())));
            }
            self.inside(dir.as_fd(), || move_aside(dir.as_fd(), name))?;
        }
        Err(Errno::EXIST.into())
    }

    /// The parent directory of `path` and its last name. `None` unless that directory is the sandbox's own.
    fn own_parent<'p>(&self, path: &'p Path) -> io::Result<Option<(OwnedFd, &'p OsStr)>> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let dir = self.dir(parent)?;
        if !self.own.contains(&mount_id(dir.as_fd())?) {
            return Ok(None);
        }
        let mode = Mode::from_raw_mode(rustix::fs::fstat(&dir)?.st_mode);
        if !mode.contains(Mode::WUSR | Mode::XUSR) && !self.is_in_system(dir.as_fd())? {
            // The first way needs the right to search it. The second needs `/proc/self`, which a remounter lacks.
            rustix::fs::chmodat(&dir, ".", mode | Mode::RWXU, AtFlags::empty())
                .or_else(|cause| rustix::fs::chmod(fd_path(dir.as_fd()), mode | Mode::RWXU).map_err(|_| cause))?;
        }
        Ok(Some((dir, name)))
    }
}

/// Renames to `NAME.~N~`, as `mv --backup=numbered` does. If a command has taken the small numbers, N is the time.
fn move_aside(dir: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
    let rename = |number| {
        let mut backup = name.to_owned();
        backup.push(format!(".~{number}~"));
        rustix::fs::renameat_with(dir, name, dir, backup, RenameFlags::NOREPLACE)
    };
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let numbers = (1..=limits::BACKUPS as u128).chain([now]);
    Ok(numbers.map(rename).find(|result| *result != Err(Errno::EXIST)).unwrap_or(Err(Errno::EXIST))?)
}
