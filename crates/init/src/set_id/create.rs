//! Opens a file for another process whose `open` has a set-id mode, as `apk` and BusyBox's `tar` make such files.
//!
//! The file is made without those bits, and gets them as by `chmod`.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::rights::Rights;
use crate::caller::Caller;

const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;

/// A name in the directory that comes with this.
#[derive(Serialize, Deserialize)]
pub struct Create {
    name: Vec<u8>,
    flags: u32,
    mode: u32,
}

impl Create {
    /// `None` for a call that is no `open`.
    pub fn read(call: &libc::seccomp_notif) -> Option<Result<(Self, OwnedFd)>> {
        let [first, second, third, fourth, ..] = call.data.args;
        let (directory, path, flags, mode) = match libc::c_long::from(call.data.nr) {
            #[cfg(target_arch = "x86_64")]
            libc::SYS_creat => (libc::AT_FDCWD, first, (libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC) as u64, second),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_open => (libc::AT_FDCWD, first, second, third),
            libc::SYS_openat => (first as i32, second, third, fourth),
            _ => return None,
        };
        let parent = Caller::of(call).and_then(|caller| caller.open_parent(directory, path));
        Some(parent.map(|(parent, name)| (Self { name, flags: flags as u32, mode: mode as u32 }, parent)))
    }

    /// The flags of the caller's descriptor.
    pub fn descriptor_flags(&self) -> u32 {
        self.flags & libc::O_CLOEXEC as u32
    }

    /// It opens nothing that exists, since this process can reach more than the caller: in `/proc`, and past any Landlock
    /// rules that the caller has given itself.
    pub fn perform(&self, parent: BorrowedFd<'_>, rights: &Rights) -> Result<OwnedFd> {
        let flags = OFlags::from_bits_retain(self.flags) | OFlags::NOFOLLOW | OFlags::NOCTTY | OFlags::CLOEXEC;
        if !super::is_on_root_mount(parent)? || !flags.contains(OFlags::CREATE) {
            return Err(Errno::PERM);
        }
        let mode = Mode::from(self.mode & 0o7777 & !SET_ID);
        let file = match rustix::fs::openat(parent, &self.name, flags | OFlags::EXCL, mode) {
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => return Err(Errno::PERM),
            made => made?,
        };
        let mode = rustix::fs::fstat(&file)?.st_mode | self.mode & SET_ID;
        super::set_mode(file.as_fd(), mode, Some(rights)).map(|()| file)
    }
}
