//! The read-only `/dev` and `/sys` that are the same in every sandbox.
//!
//! They are built once, in a mount namespace that holds nothing else, and each launcher starts from a copy of that.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::sched::CloneFlags;
use rustix::fs::CWD;
use rustix::mount::{MountAttrFlags, MountPropagationFlags};
use rustix::process::WaitOptions;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use super::diagnose;
use super::mount_api::{self, INERT, READ_ONLY, attach, attach_on_new_dir, copy_mount, make_dirs};
use crate::sys::{self, SingleThreaded};

const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("dev/fd", "/proc/self/fd"),
    ("dev/stdin", "/proc/self/fd/0"),
    ("dev/stdout", "/proc/self/fd/1"),
    ("dev/stderr", "/proc/self/fd/2"),
    ("dev/ptmx", "pts/ptmx"),
];

/// What runtimes read to count CPUs and size their heaps.
const SYS_SHOWN: [&str; 3] =
    ["sys/devices/system/cpu", "sys/devices/system/node", "sys/kernel/mm/transparent_hugepage"];

/// Where sysfs describes the loopback interface.
pub const LOOPBACK_DIR: &str = "devices/virtual/net/lo";

/// The mount points on which each launcher mounts its sandbox's own filesystems.
const DEV_DIRS: [&str; 3] = ["shm", "pts", "mqueue"];
const CGROUP_DIRS: [&str; 4] = ["memory", "pids", "cpu", "unified"];

/// Builds the template and returns its mount namespace, or `None` if it cannot be made. The caller must be dumpable, to
/// open the child's `/proc/PID/ns/mnt`.
pub fn make(alone: SingleThreaded) -> Option<File> {
    let (near, far) = UnixStream::pair().ok()?;
    let child = sys::Child { namespaces: CloneFlags::empty(), cgroup: None, keep: &[far.as_fd()] };
    let hold = || build().is_ok() && (&far).write_all(&[0]).and_then(|()| (&far).read(&mut [0])).is_ok();
    let pid = sys::fork(alone, &child, || i32::from(!hold())).ok()?;
    drop(far);
    let namespace =
        (&near).read_exact(&mut [0]).and_then(|()| File::open(format!("/proc/{}/ns/mnt", pid.as_raw_pid())));
    drop(near);
    rustix::process::waitpid(Some(pid), WaitOptions::empty()).ok().and(namespace.ok())
}

/// Moves this process into a copy of `template`. Without a template it builds the same mounts itself, which reports the
/// step that fails.
pub fn copy(template: Option<&File>) -> Result<()> {
    let Some(template) = template else { return build() };
    nix::sched::setns(template, CloneFlags::CLONE_NEWNS).step("enter the mount template")?;
    unshare()
}

fn unshare() -> Result<()> {
    nix::sched::unshare(CloneFlags::CLONE_NEWNS)
        .map_err(|cause| diagnose::namespaces("make a mount namespace", cause.into()))
}

fn build() -> Result<()> {
    unshare()?;
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .map_err(|cause| diagnose::namespaces("make the mounts private", cause.into()))?;
    let top = mount_api::new_mount("tmpfs", &[("size", "1m"), ("mode", "755")], INERT)
        .and_then(|top| attach(top.as_fd(), CWD, "/").map(|()| top))
        .step("make the mount template")?;
    rustix::process::umask(rustix::fs::Mode::empty());
    build_dev(top.as_fd()).step("make /dev")?;
    build_sys(top.as_fd()).step("make /sys")?;
    // In a user namespace, the kernel mounts a new procfs only if a fully visible one is mounted already.
    let proc = mount_api::copy_tree(CWD, "/proc").and_then(|proc| attach_on_new_dir(proc.as_fd(), top.as_fd(), "proc"));
    proc.step("copy /proc")?;
    mount_api::enter(top.as_fd())
        .step("enter a new root")
        .map_err(|error| error.advise("the daemon's root must be a mount point, so not a plain chroot or an initramfs"))
}

fn build_dev(top: BorrowedFd<'_>) -> io::Result<()> {
    DEV_DIRS.iter().try_for_each(|name| make_dirs(top, &format!("dev/{name}")))?;
    // Read-only stops a change of the host node's mode or times, and does not stop writes to the device.
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_RDONLY;
    for path in DEVICES.map(|name| format!("dev/{name}")) {
        mount_api::create_file(top, &path, 0, b"")?;
        attach(copy_mount(CWD, format!("/{path}"), attributes)?.as_fd(), top, &path)?;
    }
    Ok(DEVICE_LINKS.iter().try_for_each(|(path, target)| rustix::fs::symlinkat(*target, top, *path))?)
}

fn build_sys(top: BorrowedFd<'_>) -> io::Result<()> {
    CGROUP_DIRS.iter().try_for_each(|name| make_dirs(top, &format!("sys/fs/cgroup/{name}")))?;
    make_dirs(top, &format!("sys/{LOOPBACK_DIR}"))?;
    make_dirs(top, "sys/class/net")?;
    rustix::fs::symlinkat(format!("../../{LOOPBACK_DIR}"), top, "sys/class/net/lo")?;
    for path in SYS_SHOWN {
        if let Some(copy) = mount_api::if_present(copy_mount(CWD, format!("/{path}"), READ_ONLY))? {
            attach_on_new_dir(copy.as_fd(), top, path)?;
        }
    }
    Ok(())
}
