//! Readies a finished root for commands that make mount namespaces of their own.
//!
//! A mount keeps its mount point from being removed or renamed only in the namespaces that hold that mount. A command
//! could pivot to another root, detach the sandbox's, and then replace a protected file through a descriptor that it
//! had kept, or move a hidden one from beneath its cover. So commands get a copy of the root, stacked on the original.
//! No path leads to the original and `pivot_root` does not move it, so every namespace keeps all of the mounts.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::CWD;
use rustix::mount::{MountAttrFlags, MountPropagationFlags, MoveMountFlags, UnmountFlags, mount_change, unmount};
use rustix::thread::CapabilitySet;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use super::mount_api::{INERT, attach, copy_tree, new_mount, open_path};
use crate::confine::privileges;

pub fn enter_copy_of_root() -> Result<()> {
    privileges::raise_only(CapabilitySet::SYS_ADMIN | CapabilitySet::SYS_CHROOT)?;
    drop_covered_scratch().and_then(|()| stack_and_enter()).step("ready the root for nested sandboxes")
}

/// The whole scratch tmpfs is mounted beneath `/run`. Codex takes that line of the mount table for a second path to
/// `/tmp`, and fails when it cannot cover it.
fn drop_covered_scratch() -> io::Result<()> {
    let run = copy_tree(CWD, "/run")?;
    while unmount("/run", UnmountFlags::DETACH).is_ok() {}
    attach(run.as_fd(), CWD, "/run")
}

fn stack_and_enter() -> io::Result<()> {
    // Each mount and its copy become peers, so what is later mounted in the running sandbox reaches the original too,
    // in every namespace. Nothing propagates back from a user namespace.
    mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?;
    // The two mounts below must not propagate.
    ["/", "/proc"].into_iter().try_for_each(|path| mount_change(path, MountPropagationFlags::PRIVATE))?;
    let (original, copy) = (open_path(CWD, "/")?, copy_tree(CWD, "/")?);
    // In a user namespace, the kernel mounts a new procfs only if one is mounted already with nothing over its files.
    attach(new_mount("proc", &[], INERT | MountAttrFlags::MOUNT_ATTR_NOEXEC)?.as_fd(), CWD, "/proc")?;
    attach(copy.as_fd(), CWD, "/")?;
    // Now the two roots can be peers as well. Until the `chroot`, `/` is still the original.
    mount_change("/", MountPropagationFlags::SHARED)?;
    let by_descriptor = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    rustix::mount::move_mount(original, "", &copy, "", by_descriptor | MoveMountFlags::MOVE_MOUNT_SET_GROUP)?;
    rustix::process::fchdir(&copy)?;
    Ok(rustix::process::chroot(".")?)
}
