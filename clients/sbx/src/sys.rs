//! The calls that `sbx` needs and no safe library offers, one wrapper each.

use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use nix::libc;

/// Whether `number` is open, above the standard streams, and came from this process's parent. All that `sbx` opens
/// itself is close-on-exec.
pub fn is_inherited(number: RawFd) -> bool {
    // SAFETY: it touches no memory, and fails for a number that is not open.
    number > 2 && unsafe { libc::fcntl(number, libc::F_GETFD) } == 0
}

/// Takes an inherited descriptor, which then no longer counts as one. Only for the main thread.
pub fn take_inherited(number: RawFd) -> Option<OwnedFd> {
    // SAFETY: nothing in this process owns an inherited descriptor, and the flag below keeps it from being taken twice.
    let fd = is_inherited(number).then(|| unsafe { OwnedFd::from_raw_fd(number) })?;
    rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::CLOEXEC).ok().map(|()| fd)
}

/// Keeps this thread from preempting another when it wakes, so that more has gathered in its pipe by the time it runs.
/// A scheduling policy that somebody chose is left alone.
pub fn schedule_as_batch() {
    // SAFETY: it touches no memory.
    if unsafe { libc::sched_getscheduler(0) } == libc::SCHED_OTHER {
        // SAFETY: all zeros is a valid `sched_param`, with the only priority that this policy has.
        let parameters: libc::sched_param = unsafe { std::mem::zeroed() };
        // SAFETY: it only reads `parameters`, which outlives the call.
        unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &parameters) };
    }
}
