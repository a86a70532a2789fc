//! The part of a sandbox's file tree that no plan changes: a fresh root with `/proc`, `/dev` and `/sys`.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::sched::CloneFlags;
use rustix::fs::{CWD, Gid, Mode, OFlags, Uid};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags,
    UnmountFlags,
};
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use super::{NetworkKind, trouble};
use crate::cgroup::Cgroup;
use crate::confine::landlock::Rights;
use crate::plan::Caller;
use crate::{bounds, sys};

pub const INERT: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
pub const READ_ONLY: MountAttrFlags = INERT.union(MountAttrFlags::MOUNT_ATTR_RDONLY);

const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("dev/fd", "/proc/self/fd"),
    ("dev/stdin", "/proc/self/fd/0"),
    ("dev/stdout", "/proc/self/fd/1"),
    ("dev/stderr", "/proc/self/fd/2"),
    ("dev/ptmx", "pts/ptmx"),
];

/// What anyone may read in `/proc` that tells of the host, or of the user's keys.
const PROC_HIDDEN: [&str; 7] = ["acpi", "asound", "cmdline", "dynamic_debug", "keys", "latency_stats", "scsi"];

/// What only uid 0 may open there. For any other user, the modes keep these shut.
const PROC_ROOT_ONLY: [&str; 9] = [
    "kcore",
    "kmsg",
    "kpagecgroup",
    "kpagecount",
    "kpageflags",
    "slabinfo",
    "sysrq-trigger",
    "timer_list",
    "vmallocinfo",
];

/// What runtimes read to count CPUs and size their heaps.
const SYS_SHOWN: [&str; 3] =
    ["sys/devices/system/cpu", "sys/devices/system/node", "sys/kernel/mm/transparent_hugepage"];

/// A launcher's new root, which it has already entered.
pub struct Frame {
    pub root: OwnedFd,
    pub proc: OwnedFd,
    /// Holds what later mounts are copied from. It is `/run`, so the sandbox's own `/run` will cover it.
    stage: OwnedFd,
    /// The one tmpfs behind all private directories, so that one size bounds them together.
    pub scratch: OwnedFd,
    host_namespace: File,
    own_namespace: File,
}

impl Frame {
    /// Makes a mount namespace with a new root, and lets go of the host's tree.
    pub fn build(cgroup: &Cgroup, network: NetworkKind) -> Result<Self> {
        let host_namespace = File::open("/proc/self/ns/mnt").step("open the mount namespace")?;
        // A descriptor can be mounted from only in the namespace where it was opened.
        let cgroups = cgroup.dirs().map(|(dir, name)| Ok((copy_mount(dir, "", READ_ONLY)?, name)));
        let cgroups = cgroups.collect::<io::Result<Vec<_>>>().step("copy the cgroup's mount")?;
        nix::sched::unshare(CloneFlags::CLONE_NEWNS)
            .map_err(|cause| trouble::namespaces("make a mount namespace", cause.into()))?;
        rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .map_err(|cause| trouble::namespaces("make the mounts private", cause.into()))?;
        let own_namespace = File::open("/proc/self/ns/mnt").step("open the mount namespace")?;

        let size = bounds::FRAME_BYTES.to_string();
        let root = new_mount("tmpfs", &[("size", &size), ("nr_inodes", "16384"), ("mode", "755")], INERT)
            .and_then(|root| attach(root.as_fd(), CWD, "/").map(|()| root))
            .step("make the sandbox's root")?;
        let (stage, scratch) = build_stage(root.as_fd()).step("make the private directories")?;
        let proc = new_mount("proc", &[], INERT | MountAttrFlags::MOUNT_ATTR_NOEXEC).map_err(trouble::proc)?;
        let frame = Self { root, proc, stage, scratch, host_namespace, own_namespace };
        frame.build_proc(network).step("mask /proc")?;
        frame.build_dev().step("make /dev")?;
        frame.build_sys(cgroups).step("make /sys")?;
        frame.enter().step("enter the sandbox's root").map_err(|error| {
            error.advise("the daemon's root must be a mount point, so not a plain chroot or an initramfs")
        })?;
        Ok(frame)
    }

    fn build_proc(&self, network: NetworkKind) -> io::Result<()> {
        self.mount_on_new_dir(self.proc.as_fd(), "proc")?;
        if network == NetworkKind::Own {
            // Any port can be served, as the network is the sandbox's own.
            let name = "sys/net/ipv4/ip_unprivileged_port_start";
            rustix::io::write(
                rustix::fs::openat(&self.proc, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?,
                b"0",
            )?;
        }
        // A rootless sandbox's user owns the settings of its own namespaces.
        attach(copy_mount(self.proc.as_fd(), "sys", READ_ONLY)?.as_fd(), self.proc.as_fd(), "sys")?;
        self.hide_in_proc(&PROC_HIDDEN)
    }

    fn hide_in_proc(&self, names: &[&str]) -> io::Result<()> {
        for name in names {
            if let Some(target) = if_present(open_path(self.proc.as_fd(), name))? {
                self.hide(target.as_fd())?;
            }
        }
        Ok(())
    }

    /// For commands that run as uid 0. They own the files of `/proc`, whose modes are the whole machine's.
    pub fn guard_proc(&self, network: NetworkKind) -> io::Result<()> {
        self.hide_in_proc(&PROC_ROOT_ONLY)?;
        if network == NetworkKind::Host {
            // The host's network has files beneath each process, where no mount could cover them.
            return sys::make_read_only(self.proc.as_fd());
        }
        for entry in std::fs::read_dir("/proc")? {
            let (name, kind) = entry.and_then(|entry| Ok((entry.file_name(), entry.file_type()?)))?;
            if let Some(name) = name.to_str().filter(|name| !kind.is_symlink() && name.parse::<u32>().is_err()) {
                attach(copy_mount(self.proc.as_fd(), name, READ_ONLY)?.as_fd(), self.proc.as_fd(), name)?;
            }
        }
        Ok(())
    }

    fn build_dev(&self) -> io::Result<()> {
        make_dirs(self.root.as_fd(), "dev/shm")?;
        // Read-only stops a change of the host node's mode or times, and does not stop writes to the device.
        let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_RDONLY;
        for name in DEVICES {
            let path = format!("dev/{name}");
            create_file(self.root.as_fd(), &path, 0, b"")?;
            attach(copy_mount(CWD, format!("/{path}"), attributes)?.as_fd(), self.root.as_fd(), &path)?;
        }
        for (path, target) in DEVICE_LINKS {
            rustix::fs::symlinkat(target, &self.root, path)?;
        }
        let options = [("ptmxmode", "666"), ("mode", "600"), ("max", &bounds::TERMINALS.to_string())];
        let terminals = new_mount("devpts", &options, MountAttrFlags::MOUNT_ATTR_NOSUID)?;
        self.mount_on_new_dir(terminals.as_fd(), "dev/pts")?;
        // Landlock allows message queues only through a rule on their filesystem.
        match new_mount("mqueue", &[], INERT) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => make_dirs(self.root.as_fd(), "dev/mqueue"),
            queues => self.mount_on_new_dir(queues?.as_fd(), "dev/mqueue"),
        }
    }

    fn build_sys(&self, cgroups: Vec<(OwnedFd, &str)>) -> io::Result<()> {
        make_dirs(self.root.as_fd(), "sys")?;
        for path in SYS_SHOWN {
            if let Some(copy) = if_present(copy_mount(CWD, format!("/{path}"), READ_ONLY))? {
                self.mount_on_new_dir(copy.as_fd(), path)?;
            }
        }
        cgroups
            .iter()
            .try_for_each(|(tree, name)| self.mount_on_new_dir(tree.as_fd(), &format!("sys/fs/cgroup/{name}")))
    }

    fn mount_on_new_dir(&self, mount: BorrowedFd<'_>, path: &str) -> io::Result<()> {
        make_dirs(self.root.as_fd(), path)?;
        attach(mount, self.root.as_fd(), path)
    }

    fn enter(&self) -> io::Result<()> {
        // This stacks the old root on the new one, from where it can be unmounted.
        rustix::process::fchdir(&self.root)?;
        rustix::process::pivot_root(".", ".")?;
        rustix::mount::unmount(".", UnmountFlags::DETACH)?;
        Ok(rustix::process::chdir("/")?)
    }

    /// Runs `body` in the daemon's mount namespace, where the worker's descriptors can be mounted from.
    pub fn on_host<T>(&self, body: impl FnOnce() -> T) -> Result<T> {
        nix::sched::setns(&self.host_namespace, CloneFlags::CLONE_NEWNS).step("visit the daemon's mounts")?;
        let result = body();
        nix::sched::setns(&self.own_namespace, CloneFlags::CLONE_NEWNS).step("return to the sandbox's mounts")?;
        Ok(result)
    }

    /// Bounds the private directories, below the memory limit that they count against, and returns their size.
    pub fn size_scratch(&self, asked: Option<u64>, memory: Option<u64>) -> Result<u64> {
        let memory = memory.unwrap_or_else(crate::policy::total_memory);
        // To tmpfs, 0 means no limit.
        let bytes = asked.map_or(memory / 2, |asked| asked.min(memory)).max(1);
        let files = (bytes / bounds::TMP_BYTES_PER_FILE).max(1024);
        let resize = || {
            let flags = FsPickFlags::FSPICK_CLOEXEC | FsPickFlags::FSPICK_EMPTY_PATH;
            let settings = rustix::mount::fspick(&self.scratch, "", flags)?;
            rustix::mount::fsconfig_set_string(&settings, "size", bytes.to_string())?;
            rustix::mount::fsconfig_set_string(&settings, "nr_inodes", files.to_string())?;
            rustix::mount::fsconfig_reconfigure(&settings)
        };
        resize().step("size the private directories").map(|()| bytes)
    }

    /// Lets `user` make mount points and private directories.
    pub fn hand_to(&self, user: &Caller) -> Result<()> {
        give(self.root.as_fd(), ".", user)
            .and(give(self.scratch.as_fd(), ".", user))
            .step("hand over the sandbox's root")
    }

    /// A writable mount of the shared directory, for the worker. Nothing else can be reached from it.
    pub fn share_with(&self, caller: &Caller) -> Result<OwnedFd> {
        let shared = give(self.stage.as_fd(), "shared", caller).and_then(|()| self.staged("shared", INERT));
        shared.step("make the shared directory")
    }

    /// A mount of something on the stage.
    pub fn staged(&self, name: &str, attributes: MountAttrFlags) -> io::Result<OwnedFd> {
        copy_mount(self.stage.as_fd(), name, attributes)
    }

    /// A read-only mount of a new file with this content.
    pub fn generate(&self, name: &str, content: &[u8]) -> io::Result<OwnedFd> {
        create_file(self.stage.as_fd(), name, 0o644, content)?;
        self.staged(name, READ_ONLY)
    }

    /// Covers a file or directory with an empty one that nobody may open.
    pub fn hide(&self, target: BorrowedFd<'_>) -> io::Result<()> {
        let cover = if is_dir(target)? { "no-dir" } else { "no-file" };
        attach(self.staged(cover, READ_ONLY)?.as_fd(), target, "")
    }

    /// Makes the root read-only, and returns the Landlock rules for the frame.
    pub fn seal(self) -> io::Result<Vec<(OwnedFd, Rights)>> {
        sys::make_read_only(self.root.as_fd())?;
        let open = |path| open_path(self.root.as_fd(), path);
        let (dev, queues, sys) = (open("dev")?, open("dev/mqueue")?, open("sys")?);
        // Programs write to /proc/self to name their threads and set their OOM score.
        let used = [(self.proc, Rights::Use), (dev, Rights::Use), (queues, Rights::Data)];
        Ok([(self.root, Rights::List), (sys, Rights::Read)].into_iter().chain(used).collect())
    }
}

fn build_stage(root: BorrowedFd<'_>) -> io::Result<(OwnedFd, OwnedFd)> {
    make_dirs(root, "run/shared")?;
    let stage = open_path(root, "run")?;
    create_file(stage.as_fd(), "no-file", 0, b"")?;
    rustix::fs::mkdirat(&stage, "no-dir", Mode::empty())?;
    make_dirs(stage.as_fd(), "scratch")?;
    let scratch = new_mount("tmpfs", &[("size", "1m"), ("nr_inodes", "1024"), ("mode", "700")], INERT)?;
    attach(scratch.as_fd(), stage.as_fd(), "scratch")?;
    Ok((stage, scratch))
}

/// A new filesystem, attached nowhere yet. An option with an empty value is a flag.
pub fn new_mount(kind: &str, options: &[(&str, &str)], attributes: MountAttrFlags) -> io::Result<OwnedFd> {
    let settings = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_set_string(&settings, "source", kind)?;
    for &(key, value) in options {
        match value {
            "" => rustix::mount::fsconfig_set_flag(&settings, key)?,
            value => rustix::mount::fsconfig_set_string(&settings, key, value)?,
        }
    }
    rustix::mount::fsconfig_create(&settings)?;
    Ok(rustix::mount::fsmount(&settings, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

/// A bind mount of a path and all mounts below it, attached nowhere yet. Leaving those out would uncover files.
pub fn copy_tree(dir: BorrowedFd<'_>, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH;
    Ok(rustix::mount::open_tree(dir, path.as_ref(), flags)?)
}

/// As [`copy_tree`], private and with `attributes` added. It never removes one that the original has.
pub fn copy_mount(dir: BorrowedFd<'_>, path: impl AsRef<Path>, attributes: MountAttrFlags) -> io::Result<OwnedFd> {
    let tree = copy_tree(dir, path)?;
    sys::restrict_tree(tree.as_fd(), attributes, None)?;
    Ok(tree)
}

pub fn attach(mount: BorrowedFd<'_>, dir: BorrowedFd<'_>, path: &str) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(mount, "", dir, path, flags)?)
}

pub fn open_path(dir: BorrowedFd<'_>, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat(dir, path.as_ref(), OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
}

pub fn create_file(dir: BorrowedFd<'_>, path: impl AsRef<Path>, mode: u32, content: &[u8]) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    File::from(rustix::fs::openat(dir, path.as_ref(), flags, Mode::from(mode))?).write_all(content)
}

pub fn is_dir(fd: BorrowedFd<'_>) -> io::Result<bool> {
    Ok(rustix::fs::fstat(fd)?.st_mode & libc::S_IFMT == libc::S_IFDIR)
}

fn make_dirs(dir: BorrowedFd<'_>, path: &str) -> io::Result<()> {
    for end in path.match_indices('/').map(|(index, _)| index).chain([path.len()]) {
        match rustix::fs::mkdirat(dir, &path[..end], Mode::from(0o755)) {
            Err(rustix::io::Errno::EXIST) => {}
            other => other?,
        }
    }
    Ok(())
}

fn give(dir: BorrowedFd<'_>, path: &str, user: &Caller) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    Ok(rustix::fs::chownat(dir, path, Some(uid), Some(gid), rustix::fs::AtFlags::empty())?)
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
