//! Mounts a new filesystem for a command, in that command's namespaces, if it is of a harmless type.
//!
//! The kernel would let a user namespace mount others. An overlay writes whiteouts and copies of set-id files to its
//! upper directory, which can be in a grant. In a cgroup filesystem, the user of a rootless daemon owns the limits.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sched::CloneFlags;
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::mount::MountFlags;
use rustix::process::{Signal, WaitOptions};
use rustix::thread::CapabilitySet;
use sandbox_core::sys::{self, SingleThreaded};
use serde::{Deserialize, Serialize};

use crate::caller::Caller;

/// The types that can be mounted, each with the namespace whose content it shows.
const TYPES: [(&CStr, Option<&str>); 4] =
    [(c"tmpfs", None), (c"devpts", None), (c"proc", Some("pid")), (c"mqueue", Some("ipc"))];

/// The arguments of a `mount`. With it come the target, and then the namespaces to enter, in order.
#[derive(Serialize, Deserialize)]
pub struct NewMount {
    source: Option<CString>,
    /// An index of `TYPES`.
    kind: usize,
    flags: u32,
    options: Option<CString>,
}

/// Reads a waiting call, in the reaper.
pub fn read(call: &libc::seccomp_notif) -> Result<(NewMount, Vec<OwnedFd>)> {
    let (caller, [source, target, kind, flags, options, _]) = (Caller::of(call)?, call.data.args);
    // Whoever enters a user namespace has every capability there, but an inner sandbox may have taken the caller's.
    if !rustix::thread::capabilities(Some(caller.thread))?.effective.contains(CapabilitySet::SYS_ADMIN) {
        return Err(Errno::PERM);
    }
    let string = |address| (address != 0).then(|| caller.read_string(address)).transpose();
    let name = string(kind)?.ok_or(Errno::INVAL)?;
    let kind = TYPES.iter().position(|(known, _)| **known == *name).ok_or(Errno::PERM)?;
    let mut fds = vec![caller.open_at(libc::AT_FDCWD, target, 0)?];
    for namespace in ["user", "mnt"].into_iter().chain(TYPES[kind].1) {
        fds.push(caller.entry(&format!("ns/{namespace}"), OFlags::RDONLY)?);
    }
    Ok((NewMount { source: string(source)?, kind, flags: flags as u32, options: string(options)? }, fds))
}

impl NewMount {
    /// Makes the mount, in the setter. The kernel checks it against the setter's rights in the caller's namespaces, so a
    /// Landlock rule that the caller gave itself does not refuse it. No call shows another process's rules.
    pub fn perform(&self, alone: SingleThreaded, fds: &[OwnedFd]) -> Result<()> {
        let ((target, namespaces), (kind, _)) = fds.split_first().zip(TYPES.get(self.kind)).ok_or(Errno::PERM)?;
        let (source, flags) = (self.source.as_deref().unwrap_or(c"none"), MountFlags::from_bits_retain(self.flags));
        // The children stay non-dumpable, which holds against every capability in a namespace that they have entered.
        in_child(alone, &Vec::from_iter(fds.iter().map(AsFd::as_fd)), || {
            namespaces.iter().try_for_each(|it| rustix::thread::move_into_link_name_space(it.as_fd(), None))?;
            rustix::process::fchdir(target)?;
            // Only a child is in the PID namespace that its parent has entered.
            in_child(alone, &[], || rustix::mount::mount(source, ".", *kind, flags, self.options.as_deref()))
        })
    }
}

fn in_child(alone: SingleThreaded, keep: &[BorrowedFd<'_>], body: impl FnOnce() -> Result<()>) -> Result<()> {
    let child = sys::Child { namespaces: CloneFlags::empty(), cgroup: None, keep };
    let pid = sys::fork(alone, &child, || body().map_or_else(Errno::raw_os_error, |()| 0));
    let pid = pid.map_err(|cause| Errno::from_io_error(&cause).unwrap_or(Errno::AGAIN))?;
    loop {
        let (_, status) = rustix::process::waitpid(Some(pid), WaitOptions::UNTRACED)?.ok_or(Errno::CHILD)?;
        match status.exit_status() {
            // A command can stop it, and the reaper is waiting.
            None if status.stopped() => rustix::process::kill_process(pid, Signal::CONT)?,
            None => return Err(Errno::INTR),
            Some(0) => return Ok(()),
            Some(errno) => return Err(Errno::from_raw_os_error(errno)),
        }
    }
}
