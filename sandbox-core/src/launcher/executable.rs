//! Moves the daemon onto a read-only mount of its own executable, so that no sandbox can change that file.
//!
//! A command is started by a fork of the supervisor, so `/proc/self/exe` in a `#!` line or an ELF header runs the host's
//! `sandboxd` as a command. Only Landlock's file rules refuse that. Another command could then open its `/proc/PID/exe`,
//! which is on whatever mount the supervisor was run from, as in runc's CVE-2019-5736.
//!
//! The mount that is made here is attached nowhere, so it cannot be remounted or copied.

use std::convert::Infallible;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use nix::sched::CloneFlags;
use rustix::fs::{AtFlags, CWD, StatVfsMountFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::process::WaitOptions;
use rustix::thread::CapabilitySet;
use sandboxd_ipc::Channel;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use super::mount_api::{READ_ONLY, copy_mount};
use crate::confine::privileges;
use crate::sys::{self, SingleThreaded};

const OWN: &str = "/proc/self/exe";

/// Starts this program over from such a mount, with the same pid, arguments and environment. So call it before anything
/// that cannot be done twice. It returns `Ok` if the executable is on a read-only mount.
pub fn restart_read_only() -> Result<()> {
    let is_read_only = rustix::fs::statvfs(OWN).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY));
    // The host can remount a whole filesystem, as some do for an upgrade, so a mount of the file alone is preferred.
    let is_own_mount = rustix::fs::statx(CWD, OWN, AtFlags::empty(), StatxFlags::empty())
        .map(|file| file.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
    if is_read_only && is_own_mount != Ok(false) {
        return Ok(());
    }
    let Err(cause) = read_only_mount().and_then(|mount| execute(&mount));
    if is_read_only { Ok(()) } else { Err(cause).step("run sandboxd from a read-only mount of its file") }
}

fn read_only_mount() -> io::Result<OwnedFd> {
    let mount = if privileges::holds(CapabilitySet::SYS_ADMIN) {
        copy_mount(CWD, OWN, READ_ONLY)?
    } else {
        // `OWN` leads to a mount of this namespace, which no other can copy.
        copy_in_user_namespace(&std::fs::read_link(OWN)?)?
    };
    let (found, own) = (rustix::fs::fstat(&mount)?, rustix::fs::stat(OWN)?);
    let is_own = (found.st_dev, found.st_ino) == (own.st_dev, own.st_ino);
    if is_own { Ok(mount) } else { Err(io::Error::other("the file has been replaced")) }
}

/// A child does it, since this process would lose its capabilities in that namespace when it starts over.
fn copy_in_user_namespace(path: &Path) -> io::Result<OwnedFd> {
    let (near, far) = Channel::<(), Option<i32>>::pair()?;
    let namespaces = CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS;
    let send = || match copy_mount(CWD, path, READ_ONLY) {
        Ok(mount) => far.send(&None, &[mount.as_fd()]),
        Err(cause) => far.send(&cause.raw_os_error(), &[]),
    };
    let child = sys::Child { namespaces, cgroup: None, keep: &[far.as_fd()] };
    let pid = sys::fork(SingleThreaded::check()?, &child, || send().map_or(1, |()| 0))?;
    drop(far);
    let answer = near.receive();
    // It fails if the daemon's parent left SIGCHLD ignored, and then there is nothing to reap.
    let _ = rustix::process::waitpid(Some(pid), WaitOptions::empty());
    let (errno, mut fds) = answer?.ok_or(Errno::PIPE)?;
    fds.pop().ok_or_else(|| errno.map_or(Errno::MFILE, Errno::from_raw_os_error).into())
}

fn execute(mount: &OwnedFd) -> io::Result<Infallible> {
    let arguments = std::env::args_os().map(|argument| CString::new(argument.into_vec()));
    let arguments = arguments.collect::<std::result::Result<Vec<_>, _>>()?;
    Ok(nix::unistd::execv(&CString::new(sys::fd_path(mount.as_fd()))?, &arguments)?)
}
