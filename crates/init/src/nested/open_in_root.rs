//! Answers the one form of `openat2` that bubblewrap 0.12 cannot do without: a lookup beneath a root, which creates
//! nothing. Every other form gets `ENOSYS`, as in any sandbox.
//!
//! The call cannot be continued, since its mode could change after it was read. A listener cannot hand over an `O_PATH`
//! descriptor either. So the reaper resolves the path, and has the caller open the result with `openat`. That call
//! passes the caller's filters and Landlock rules like any other, so nothing here is relied on for safety.

use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use super::tracee::Tracee;
use crate::caller::{self, Caller, MagicLinks};
use crate::{limits, sys};

const RESOLVE: ResolveFlags = ResolveFlags::IN_ROOT.union(ResolveFlags::NO_MAGICLINKS);

/// With one of these an open has no side effect, and does not wait for another process.
const LOOKUP: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);
const FLAGS: OFlags = LOOKUP.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC).union(OFlags::LARGEFILE);

/// An `openat` that does what the caller asked for.
struct Open {
    caller: Caller,
    directory: u64,
    /// With its NUL.
    path: Vec<u8>,
    flags: OFlags,
    /// What it must open.
    expected: OwnedFd,
}

pub fn answer(listener: BorrowedFd<'_>, call: &libc::seccomp_notif) {
    // If the caller cannot be traced, as under a debugger, the refusal stands.
    let refuse = |errno| sys::answer_call(listener, call.id, Err(errno)).is_ok();
    match resolve(call) {
        Ok(open) => Tracee::replace_result(open.caller.thread, || refuse(Errno::NOSYS), |tracee| open.perform(tracee)),
        Err(errno) => _ = refuse(errno),
    }
}

fn resolve(call: &libc::seccomp_notif) -> Result<Open> {
    let (caller, [directory, path, how, size, ..]) = (Caller::of(call)?, call.data.args);
    // The kernel's `struct open_how`.
    let mut fields = [[0; 8]; 3];
    let is_read =
        size == size_of_val(&fields) as u64 && caller.read(how, fields.as_flattened_mut()) == Ok(size as usize);
    let [flags, mode, resolve] = fields.map(u64::from_ne_bytes);
    let is_lookup = flags & u64::from(LOOKUP.bits()) != 0 && flags & !u64::from(FLAGS.bits()) == 0;
    if !is_read || !is_lookup || mode != 0 || resolve != RESOLVE.bits() {
        return Err(Errno::NOSYS);
    }
    let (path, flags) = (caller.read_string(path)?, OFlags::from_bits_retain(flags as u32));
    if path.is_empty() {
        return Err(Errno::NOENT);
    }
    let root = caller.directory(directory as i32)?;
    let found = caller.walk(&root, caller::duplicate(&root)?, path.as_bytes(), flags, MagicLinks::Refuse)?;
    let mut path = if found.names.is_empty() { b".".to_vec() } else { found.names.join(&b'/') };
    path.push(0);
    if path.len() > limits::PATH_BYTES {
        return Err(Errno::NAMETOOLONG);
    }
    Ok(Open { caller, directory, path, flags: flags | OFlags::NOFOLLOW, expected: found.file })
}

impl Open {
    fn perform(&self, tracee: &mut Tracee) -> Result<u64> {
        let (length, memory) = (self.path.len() as u64, self.caller.entry("mem", OFlags::WRONLY)?);
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let address = tracee.call(libc::SYS_mmap, [0, length, access as u64, kind as u64, u64::MAX, 0])?;
        let opened = rustix::io::pwrite(memory, &self.path, address)
            .and_then(|_| tracee.call(libc::SYS_openat, [self.directory, address, self.flags.bits().into(), 0, 0, 0]));
        // At worst the page stays mapped.
        let _ = tracee.call(libc::SYS_munmap, [address, length, 0, 0, 0, 0]);
        let number = opened?;
        // A rename may have led the path elsewhere meanwhile. The kernel has the same error for that.
        if self.caller.descriptor(number as i32).and_then(|file| caller::is_same(&file, &self.expected)) != Ok(true) {
            return tracee.call(libc::SYS_close, [number, 0, 0, 0, 0, 0]).and(Err(Errno::AGAIN));
        }
        Ok(number)
    }
}
