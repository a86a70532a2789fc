//! Lets commands give set-id bits to directories and to the files of the sandbox's own system, and to nothing else.
//!
//! A seccomp filter cannot see what a call names, so it sends those with such a bit to the command's reaper. That
//! opens the target, and its setter checks and changes what was opened.

pub mod create;
pub mod rights;
pub mod target;

use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, CWD, FileType, Mode, StatxFlags};
use rustix::io::Errno;

use self::rights::Rights;

/// Changes the mode of an open file. `rights` are the caller's, in a sandbox with its own system.
///
/// `fchmod` refuses `O_PATH`, but this process's link to the descriptor leads to that file and to nothing else.
pub fn set_mode(file: BorrowedFd<'_>, mode: u32, rights: Option<&Rights>) -> Result<(), Errno> {
    let mode = Mode::from_raw_mode(mode & 0o7777);
    let may_be_set_id = || Ok::<_, Errno>(rights.is_some() && is_on_root_mount(file)?);
    match FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode) {
        FileType::Symlink => Err(Errno::OPNOTSUPP),
        kind if kind != FileType::Directory && mode.intersects(Mode::SUID | Mode::SGID) && !may_be_set_id()? => {
            Err(Errno::PERM)
        }
        _ => rustix::fs::chmod(sandbox_core::sys::fd_path(file), mode),
    }
}

/// Every grant is another mount, and no file can be linked or renamed from one mount to another.
fn is_on_root_mount(file: BorrowedFd<'_>) -> Result<bool, Errno> {
    let mount = |dir, path: &str| rustix::fs::statx(dir, path, AtFlags::EMPTY_PATH, StatxFlags::MNT_ID);
    Ok(mount(file, "")?.stx_mnt_id == mount(CWD, "/")?.stx_mnt_id)
}
