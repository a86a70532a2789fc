//! Opens what another process's `chmod` names.

use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};

use crate::caller::Caller;

/// It has this number on every architecture.
const SYS_FCHMODAT2: libc::c_long = 452;

/// The target, open with `O_PATH`, and the mode that it is to get.
pub fn open(call: &libc::seccomp_notif) -> Result<(OwnedFd, u32)> {
    let (caller, [first, second, third, fourth, ..]) = (Caller::of(call)?, call.data.args);
    let (file, mode) = match libc::c_long::from(call.data.nr) {
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chmod => (caller.open_at(libc::AT_FDCWD, first, 0), second),
        libc::SYS_fchmod => (caller.descriptor(first as i32), second),
        libc::SYS_fchmodat => (caller.open_at(first as i32, second, 0), third),
        SYS_FCHMODAT2 => (caller.open_at(first as i32, second, fourth as i32), third),
        _ => return Err(Errno::PERM),
    };
    Ok((file?, mode as u32))
}
