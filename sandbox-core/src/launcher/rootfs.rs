//! The part of a sandbox's file tree that no plan changes: a fresh root with `/proc`, `/dev` and `/sys`.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::sched::CloneFlags;
use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, Uid};
use rustix::mount::{FsPickFlags, MountAttrFlags, OpenTreeFlags};
use rustix::thread::CapabilitySet;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use super::diagnose;
use super::mount_api::{
    self, INERT, READ_ONLY, attach, attach_on_new_dir, copy_mount, create_file, if_present, is_dir, make_dirs,
    new_mount, open_path,
};
use super::mount_points::Origin;
use super::mount_template::{self, LOOPBACK_DIR};
use crate::cgroup::Cgroup;
use crate::confine::landlock::Rights;
use crate::confine::privileges;
use crate::plan::{Caller, NetworkKind, SHARED_SOURCE};
use crate::{limits, sys};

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

/// A launcher's new root, which it has already entered.
pub struct Rootfs {
    pub root: OwnedFd,
    pub proc: OwnedFd,
    /// Holds what later mounts are copied from. It is `/run`, so the sandbox's own `/run` will cover it.
    ///
    /// A mount that is only copied from is stacked beneath one that stays, never put in a covered directory. So every
    /// mount point in `/proc/self/mounts` can be reached.
    stage: OwnedFd,
    /// The one tmpfs behind all private directories, so that one size bounds them together.
    pub scratch: OwnedFd,
    host_namespace: File,
    pub own_namespace: File,
    pub origin: Origin,
}

impl Rootfs {
    /// Makes a mount namespace with a new root. `template` is from [`mount_template::make`].
    pub fn build(template: Option<&File>, cgroup: &Cgroup, network: NetworkKind) -> Result<Self> {
        let host_namespace = File::open("/proc/self/ns/mnt").step("open the mount namespace")?;
        // A descriptor can be mounted from only in the namespace where it was opened.
        let cgroups = cgroup.dirs().map(|(dir, name)| Ok((copy_mount(dir, "", READ_ONLY)?, name)));
        let cgroups = cgroups.collect::<io::Result<Vec<_>>>().step("copy the cgroup's mount")?;
        // It shows this process's network. A container that masks `/sys` gets none, and the interface is not described.
        let sysfs = match network {
            NetworkKind::Own => new_mount("sysfs", &[], READ_ONLY | MountAttrFlags::MOUNT_ATTR_NOEXEC),
            NetworkKind::Host => copy_mount(CWD, format!("/sys/{LOOPBACK_DIR}"), READ_ONLY),
        };
        mount_template::copy(template)?;
        let own_namespace = File::open("/proc/self/ns/mnt").step("open the mount namespace")?;

        let size = limits::ROOTFS_BYTES.to_string();
        let root = new_mount("tmpfs", &[("size", &size), ("nr_inodes", "16384"), ("mode", "755")], INERT)
            .and_then(|root| attach(root.as_fd(), CWD, "/").map(|()| root))
            .step("make the sandbox's root")?;
        let (stage, scratch) = build_stage(root.as_fd()).step("make the private directories")?;
        let proc = new_mount("proc", &[], INERT | MountAttrFlags::MOUNT_ATTR_NOEXEC).map_err(diagnose::proc)?;
        let rootfs = Self { root, proc, stage, scratch, host_namespace, own_namespace, origin: Origin::Empty };
        rootfs.build_proc(network).step("mask /proc")?;
        rootfs.build_dev().step("make /dev")?;
        rootfs.build_sys(cgroups, sysfs.ok(), network).step("make /sys")?;
        mount_api::enter(rootfs.root.as_fd()).step("enter the sandbox's root")?;
        Ok(rootfs)
    }

    fn build_proc(&self, network: NetworkKind) -> io::Result<()> {
        attach_on_new_dir(self.proc.as_fd(), self.root.as_fd(), "proc")?;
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
        self.take_from_template("dev")?;
        let options = [("ptmxmode", "666"), ("mode", "600"), ("max", &limits::TERMINALS.to_string())];
        let terminals = new_mount("devpts", &options, MountAttrFlags::MOUNT_ATTR_NOSUID)?;
        attach(terminals.as_fd(), self.root.as_fd(), "dev/pts")?;
        // Landlock allows message queues only through a rule on their filesystem.
        match new_mount("mqueue", &[], INERT) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
            queues => attach(queues?.as_fd(), self.root.as_fd(), "dev/mqueue"),
        }
    }

    /// `sysfs` is all of it for a network of the sandbox's own, and else only the host's loopback interface.
    fn build_sys(&self, cgroups: Vec<(OwnedFd, &str)>, sysfs: Option<OwnedFd>, network: NetworkKind) -> io::Result<()> {
        let loopback = match (sysfs, network) {
            (Some(whole), NetworkKind::Own) => {
                attach_on_new_dir(whole.as_fd(), self.root.as_fd(), "sys")?;
                Some(copy_mount(whole.as_fd(), LOOPBACK_DIR, READ_ONLY)?)
            }
            (part, _) => part,
        };
        self.take_from_template("sys")?;
        loopback.iter().try_for_each(|tree| attach(tree.as_fd(), self.root.as_fd(), &format!("sys/{LOOPBACK_DIR}")))?;
        cgroups
            .iter()
            .try_for_each(|(tree, name)| attach(tree.as_fd(), self.root.as_fd(), &format!("sys/fs/cgroup/{name}")))
    }

    /// Every sandbox has the same files there, so none may write to them.
    fn take_from_template(&self, name: &str) -> io::Result<()> {
        let tree = copy_mount(CWD, format!("/{name}"), MountAttrFlags::MOUNT_ATTR_RDONLY)?;
        attach_on_new_dir(tree.as_fd(), self.root.as_fd(), name)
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
        let memory = memory.unwrap_or_else(sys::total_memory);
        // To tmpfs, 0 means no limit.
        let bytes = asked.map_or(memory / 2, |asked| asked.min(memory)).max(1);
        let files = (bytes / limits::TMP_BYTES_PER_FILE).max(1024);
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

    /// A mount of the root's tmpfs alone, which stays writable for the worker. It leads to no file of the host's.
    /// `helper` is the user who gets the shared directory in it.
    pub fn share_with(&self, helper: &Caller) -> Result<OwnedFd> {
        give(self.stage.as_fd(), "shared", helper).step("make the shared directory")?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
        rustix::mount::open_tree(&self.root, "", flags).step("share the sandbox's root")
    }

    /// Moves all that is mounted in this root into `system`, and enters that. This process is its root user.
    pub fn move_into(self, system: OwnedFd, origin: Origin) -> io::Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
        let stage = rustix::mount::open_tree(&self.stage, "", flags)?;
        let [dev, sys] = ["dev", "sys"].map(|name| open_path(self.root.as_fd(), name));
        attach(system.as_fd(), CWD, "/")?;
        // The overlay itself works with no more than the rights of the system's root.
        privileges::with_raised(CapabilitySet::DAC_OVERRIDE, || {
            for (name, mount) in [("proc", &self.proc), ("dev", &dev?), ("sys", &sys?), ("run", &stage)] {
                // It fails for a directory. An image can have a link there.
                let _ = rustix::fs::unlinkat(&system, name, AtFlags::empty());
                attach_on_new_dir(mount.as_fd(), system.as_fd(), name)?;
            }
            attach(self.scratch.as_fd(), stage.as_fd(), "")?;
            mount_api::enter(system.as_fd())
        })?;
        Ok(Self { root: system, stage, origin, ..self })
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

    /// A mount of a new symbolic link.
    pub fn generate_link(&self, name: &str, target: &Path) -> io::Result<OwnedFd> {
        mount_api::new_link_mount(self.stage.as_fd(), name, target)
    }

    /// Covers a file or directory with an empty one that nobody may open.
    pub fn hide(&self, target: BorrowedFd<'_>) -> io::Result<()> {
        let cover = if is_dir(target)? { "no-dir" } else { "no-file" };
        attach(self.staged(cover, READ_ONLY)?.as_fd(), target, "")
    }

    /// Makes the root read-only unless it is a system, and returns the Landlock rules for the rootfs.
    pub fn seal(self) -> io::Result<Vec<(OwnedFd, Rights)>> {
        let rights = if self.origin.is_system() { Rights::Private } else { Rights::List };
        (!self.origin.is_system()).then(|| sys::make_read_only(self.root.as_fd())).transpose()?;
        let open = |path| open_path(self.root.as_fd(), path);
        // A command can have closed a system's `/` to its root. These three are the launcher's own mounts.
        let open_all = || Ok((open("dev")?, open("dev/mqueue")?, open("sys")?));
        let (dev, queues, sys) = privileges::with_raised(CapabilitySet::DAC_OVERRIDE, open_all)?;
        // Programs write to /proc/self to name their threads and set their OOM score.
        let used = [(self.proc, Rights::Use), (dev, Rights::Use), (queues, Rights::Data)];
        Ok([(self.root, rights), (sys, Rights::Read)].into_iter().chain(used).collect())
    }
}

fn build_stage(root: BorrowedFd<'_>) -> io::Result<(OwnedFd, OwnedFd)> {
    make_dirs(root, SHARED_SOURCE)?;
    let stage = open_path(root, "run")?;
    create_file(stage.as_fd(), "no-file", 0, b"")?;
    rustix::fs::mkdirat(&stage, "no-dir", Mode::empty())?;
    let scratch = new_mount("tmpfs", &[("size", "1m"), ("nr_inodes", "1024"), ("mode", "700")], INERT)?;
    attach(scratch.as_fd(), stage.as_fd(), "")?;
    Ok((stage, scratch))
}

pub fn give(dir: BorrowedFd<'_>, path: impl AsRef<Path>, user: &Caller) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    Ok(rustix::fs::chownat(dir, path.as_ref(), Some(uid), Some(gid), AtFlags::empty())?)
}
