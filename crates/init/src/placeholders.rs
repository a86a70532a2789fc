//! Empty directories in a sandbox's own tmpfs, at the paths of git worktrees that it cannot see.
//!
//! Git takes a worktree whose `.git` is missing for deleted, and prunes its index and HEAD from the repository. A
//! placeholder is a read-only directory with an empty `.git` in it. That is enough for git to keep the worktree, and too
//! little for it to move, repair or remove it. No link is followed here.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;
use sandbox_core::plan::InsidePath;
use serde::{Deserialize, Serialize};

const READ_ONLY: u32 = 0o555;
const WRITABLE: u32 = 0o755;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Changes {
    pub add: Vec<InsidePath>,
    pub remove: Vec<InsidePath>,
}

/// For each of [`Changes::add`], the errno if it could not be made.
pub type Errors = Vec<Option<i32>>;

/// Removes and adds placeholders. Their paths are resolved from `root`.
pub fn change(root: BorrowedFd<'_>, changes: &Changes) -> Errors {
    // A placeholder that cannot be removed does no harm. The reverse order removes a nested one before its parent.
    changes.remove.iter().rev().for_each(|path| _ = remove(root, path.as_path()));
    changes.add.iter().map(|path| add(root, path.as_path()).err().map(Errno::raw_os_error)).collect()
}

fn add(root: BorrowedFd<'_>, path: &Path) -> rustix::io::Result<()> {
    let mut dir = open(root, ".")?;
    let mut names = path.iter().skip(1).peekable();
    while let Some(name) = names.next() {
        dir = open_or_make(dir.as_fd(), name.as_ref(), if names.peek().is_some() { WRITABLE } else { READ_ONLY })?;
    }
    match open_or_make(dir.as_fd(), Path::new(".git"), READ_ONLY) {
        // Git only checks that `.git` exists, so a file or a link of that name will do.
        Ok(_) | Err(Errno::NOTDIR | Errno::LOOP) => Ok(()),
        Err(cause) => Err(cause),
    }
}

fn remove(root: BorrowedFd<'_>, path: &Path) -> rustix::io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    let parent = parent.iter().skip(1).try_fold(open(root, ".")?, |dir, name| open(dir.as_fd(), name))?;
    let dir = open(parent.as_fd(), name)?;
    edit(dir.as_fd(), || rustix::fs::unlinkat(&dir, ".git", AtFlags::REMOVEDIR))?;
    edit(parent.as_fd(), || rustix::fs::unlinkat(&parent, name, AtFlags::REMOVEDIR))
}

/// A directory that is made gets `mode`, whatever the umask.
pub fn open_or_make(parent: BorrowedFd<'_>, name: &Path, mode: u32) -> rustix::io::Result<OwnedFd> {
    match open(parent, name) {
        Err(Errno::NOENT) => {
            edit(parent, || rustix::fs::mkdirat(parent, name, Mode::RWXU))?;
            let made = open(parent, name)?;
            rustix::fs::fchmod(&made, Mode::from(mode)).map(|()| made)
        }
        other => other,
    }
}

/// Runs `change`, which adds or removes an entry of `dir`. If `dir` is a read-only placeholder, it is writable
/// meanwhile.
pub fn edit(dir: BorrowedFd<'_>, change: impl Fn() -> rustix::io::Result<()>) -> rustix::io::Result<()> {
    match change() {
        Err(Errno::ACCESS) if rustix::fs::fstat(dir)?.st_mode & 0o7777 == READ_ONLY => {
            rustix::fs::fchmod(dir, Mode::from(WRITABLE))?;
            let changed = change();
            rustix::fs::fchmod(dir, Mode::from(READ_ONLY)).and(changed)
        }
        other => other,
    }
}

fn open(parent: BorrowedFd<'_>, name: impl AsRef<Path>) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat(parent, name.as_ref(), OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}
