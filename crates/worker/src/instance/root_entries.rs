//! Makes mount points and links on a running sandbox's root, through [`sandbox_core::plan::Handle::Root`].
//!
//! No command can write there, and no link is followed.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};
use sandbox_core::plan::GRANTED_DIR;
use sandboxd_init::placeholders::{edit, open_or_make};
use sandboxd_policy::widen::RootEntry;

const DIRECTORY_MODE: u32 = 0o755;

/// In [`GRANTED_DIR`]: what links have taken the place of. A command may still be in there.
const REPLACED: &str = "replaced";

pub fn make_point(root: BorrowedFd<'_>, path: &Path, entry: RootEntry) -> Result<()> {
    let (dir, name) = parent(root, path)?;
    let make_file = || rustix::fs::mknodat(&dir, name, FileType::RegularFile, Mode::RUSR, 0);
    match entry {
        RootEntry::Directory => open_or_make(dir.as_fd(), name.as_ref(), DIRECTORY_MODE).map(drop),
        RootEntry::File => {
            edit(dir.as_fd(), make_file).or_else(|cause| if cause == Errno::EXIST { Ok(()) } else { Err(cause) })
        }
    }
}

/// Whatever is at `path` is moved away in the same step, with all that is mounted on it.
pub fn put_link(root: BorrowedFd<'_>, path: &Path, target: &Path) -> Result<()> {
    let (dir, name) = parent(root, path)?;
    if rustix::fs::readlinkat(&dir, name, Vec::new())
        .is_ok_and(|known| known.as_bytes() == target.as_os_str().as_encoded_bytes())
    {
        return Ok(());
    }
    match edit(dir.as_fd(), || rustix::fs::symlinkat(target, &dir, name)) {
        Err(Errno::EXIST) => {}
        other => return other,
    }
    let aside = Path::new(GRANTED_DIR).join(REPLACED).join(uuid::Uuid::new_v4().simple().to_string());
    let (aside_dir, aside_name) = parent(root, &aside)?;
    rustix::fs::symlinkat(target, &aside_dir, aside_name)?;
    // A directory must be writable to get another parent, and a worktree's placeholder is not.
    match rustix::fs::openat(&dir, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NOTDIR | Errno::LOOP) => {}
        opened => rustix::fs::fchmod(opened?, Mode::from(DIRECTORY_MODE))?,
    }
    edit(dir.as_fd(), || rustix::fs::renameat_with(&aside_dir, aside_name, &dir, name, RenameFlags::EXCHANGE))
}

/// Makes the directories above `path`. Returns the last of them, and the name in it.
fn parent<'p>(root: BorrowedFd<'_>, path: &'p Path) -> Result<(OwnedFd, &'p OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    let top = open_or_make(root, Path::new("."), DIRECTORY_MODE)?;
    let dir =
        parent.iter().skip(1).try_fold(top, |dir, part| open_or_make(dir.as_fd(), part.as_ref(), DIRECTORY_MODE))?;
    Ok((dir, name))
}
