//! The calls that `sbx` needs and no safe library offers, one wrapper each.

use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use nix::libc;

/// Makes `$run`, which returns the exit code, the program's `main`.
///
/// Rust's own start-up reads `/proc/self/maps` to be able to name a stack overflow, which takes a twentieth of an
/// `sbx exec`. This does the rest of it.
macro_rules! entry_point {
    ($run:path) => {
        #[allow(unsafe_code)]
        #[cfg_attr(not(test), unsafe(export_name = "main"))]
        #[cfg_attr(test, allow(dead_code))]
        extern "C" fn entry_point() -> std::ffi::c_int {
            sys::start_up();
            // Unlike a return, this flushes standard output.
            std::process::exit(std::panic::catch_unwind($run).map_or(101, i32::from))
        }
    };
}
pub(crate) use entry_point;

/// Ignores `SIGPIPE`, and opens `/dev/null` for each standard stream that is closed, so that no other file becomes one.
pub fn start_up() {
    // SAFETY: it installs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    for number in 0..3 {
        // SAFETY: it touches no memory, and fails for a number that is not open.
        if unsafe { libc::fcntl(number, libc::F_GETFD) } == -1 {
            // It gets the lowest number that is free.
            let null = rustix::fs::open("/dev/null", rustix::fs::OFlags::RDWR, rustix::fs::Mode::empty());
            std::mem::forget(null.unwrap_or_else(|_| std::process::abort()));
        }
    }
}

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
