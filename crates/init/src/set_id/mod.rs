//! Lets commands give set-id bits to directories, and to nothing else.
//!
//! A seccomp filter cannot see what a `chmod` names, so it sends those with such a bit to the command's reaper. That
//! opens the target, and its setter checks and changes what was opened.

pub mod target;

use std::os::fd::BorrowedFd;

use rustix::fs::{FileType, Mode};
use rustix::io::Errno;

/// Changes the mode of an open file. Only a directory can get a set-id bit.
///
/// `fchmod` refuses `O_PATH`, but this process's link to the descriptor leads to that file and to nothing else.
pub fn set_mode(file: BorrowedFd<'_>, mode: u32) -> Result<(), Errno> {
    let mode = Mode::from_raw_mode(mode & 0o7777);
    match FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode) {
        FileType::Symlink => Err(Errno::OPNOTSUPP),
        kind if kind != FileType::Directory && mode.intersects(Mode::SUID | Mode::SGID) => Err(Errno::PERM),
        _ => rustix::fs::chmod(sandbox_core::sys::fd_path(file), mode),
    }
}
