//! Builds a plan's [`System`] before any of its mounts, and makes the launcher its root after all of them. So the
//! sandbox's root owns none of its other namespaces, and can change no mount.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::sched::CloneFlags;
use rustix::fs::{AtFlags, CWD, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;
use rustix::process::WaitOptions;
use sandboxd_ipc::Channel;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use super::host::Host;
use super::host_copy::{self, HostRoot};
use super::id_map::IdMap;
use super::mount_api::{self, INERT, attach_on_new_dir, open_path};
use super::mount_points::Origin;
use super::rootfs::Rootfs;
use super::system_overlay::{self, open_layer};
use super::{diagnose, disk, system_files};
use crate::mount_table::mount_id;
use crate::plan::{Caller, InsidePath, Privilege, UPPER};
use crate::system::{Base, InsideIds, System};
use crate::{limits, sys};

/// Where the layers are put together, in the root that the launcher then leaves.
const STAGE: &str = "/system";

const OVERLAY_ADVICE: &str = "a system of its own needs overlayfs, and a state directory on a local filesystem such as \
    ext4, XFS or Btrfs";

pub struct Builder<'a> {
    pub host: &'a Host,
    pub rootfs: &'a Rootfs,
    pub ids: &'a InsideIds,
    /// The device of the daemon's state directory.
    pub state_device: u64,
    pub disk_ceiling: Option<u64>,
    /// The names of its saved layers, and their directory.
    pub saved: Option<(&'a [String], BorrowedFd<'a>)>,
}

pub struct OwnSystem {
    /// A detached mount.
    pub root: OwnedFd,
    pub origin: Origin,
    /// [`crate::plan::Handle::Disk`].
    pub disk: Option<OwnedFd>,
    namespace: IdMap,
    /// The system's own `/run`, which the sandbox's will cover.
    run: Option<OwnedFd>,
}

impl Builder<'_> {
    /// `fds` are the system's descriptors.
    pub fn build(&self, system: &System, mut fds: Vec<OwnedFd>) -> Result<OwnSystem> {
        const STEP: &str = "put the system together";
        let (Self { host, rootfs, ids, .. }, changes) = (self, fds.pop().ok_or(Errno::BADF).step(STEP)?);
        let owner = Caller { uid: ids.root.0, gid: ids.root.1, groups: Vec::new() };
        let namespace = IdMap::inside(host.alone, rootfs.proc.as_fd(), ids, host.namespace_owner(ids))
            .map_err(|cause| diagnose::namespaces("make a user namespace", cause))?;
        let stage = mount_api::new_mount("tmpfs", &[("size", "1m"), ("mode", "755")], INERT).step(STEP)?;
        attach_on_new_dir(stage.as_fd(), rootfs.root.as_fd(), &STAGE[1..]).step(STEP)?;
        let copy = |dir: BorrowedFd<'_>| mount_api::copy_mount(dir, "", INERT).step(STEP);
        if let Some((_, dir)) = self.saved {
            attach_on_new_dir(rootfs.on_host(|| copy(dir))??.as_fd(), stage.as_fd(), "saved").step(STEP)?;
        }

        let mut hidden = system.hidden.clone();
        match &system.base {
            Base::Image(_) => {
                let layers = rootfs.on_host(|| copy(fds.pop().ok_or(Errno::BADF).step(STEP)?.as_fd()))??;
                attach_on_new_dir(layers.as_fd(), stage.as_fd(), "layers").step(STEP)?;
            }
            Base::Host(_) if host.privilege == Privilege::Rootless || ids.range.is_none() => {
                return Err(Error::denied("only a privileged daemon with a range of ids can copy the host's system"));
            }
            Base::Host(shown) => {
                let root = rootfs.on_host(|| HostRoot::copy(shown, &namespace))??;
                root.stage(stage.as_fd(), shown, &owner).step(STEP)?;
                hidden.extend(root.covered);
            }
        }
        let changes = rootfs.on_host(|| match (system.disk, host.privilege) {
            (None, _) => copy(changes.as_fd()),
            (Some(bytes), _) if self.disk_ceiling.is_some_and(|most| bytes > most) => Err(Error::limit(format!(
                "this daemon's configuration allows a `disk` of at most {} MiB; ask for less",
                self.disk_ceiling.unwrap_or_default() >> 20
            ))),
            (Some(bytes), Privilege::Privileged) => disk::mount(changes.as_fd(), bytes, &owner, self.state_device),
            (Some(_), Privilege::Rootless) => Err(Error::denied("only a privileged daemon can make a disk")),
        })??;
        let is_used = self.saved.is_some() || open_path(changes.as_fd(), UPPER).is_ok();
        let origin = if is_used { Origin::UsedSystem } else { Origin::NewSystem };
        attach_on_new_dir(changes.as_fd(), stage.as_fd(), "changes").step(STEP)?;
        mount_api::make_dirs(stage.as_fd(), "generated").step(STEP)?;

        let root = self.in_child(namespace.as_fd(), || self.mount_root(system, &hidden, &namespace))?;
        let run = open_path(root.as_fd(), "run").ok();
        Ok(OwnSystem { root, origin, disk: system.disk.map(|_| changes), namespace, run })
    }

    /// In a child, which this leaves as root inside.
    fn mount_root(&self, system: &System, hidden: &[InsidePath], namespace: &IdMap) -> Result<OwnedFd> {
        if self.host.privilege == Privilege::Privileged {
            rustix::thread::set_thread_groups(&[]).step("leave the daemon's groups")?;
        }
        if let Base::Host(_) = system.base {
            host_copy::mount(open_path(CWD, STAGE).step("open the layers")?.as_fd(), self.ids)?;
        }
        namespace.become_root()?;
        nix::sched::unshare(CloneFlags::CLONE_NEWNS).step("make a mount namespace")?;
        let open = |name: &str| open_path(CWD, format!("{STAGE}/{name}"));
        let generate = || {
            let size = limits::ROOTFS_BYTES.to_string();
            let tmpfs = mount_api::new_mount("tmpfs", &[("size", &size), ("nr_inodes", "16384")], INERT)?;
            mount_api::attach(tmpfs.as_fd(), open("generated")?.as_fd(), "")?;
            system_files::write_layers(tmpfs.as_fd(), &system.generated, hidden)
        };
        // Commands can change generated files, so their earlier changes lie above those.
        let saved =
            self.saved.iter().flat_map(|(names, _)| *names).map(|name| open_layer(open("saved")?.as_fd(), name));
        let mut lowers = saved.collect::<io::Result<Vec<_>>>().step("open a snapshot's layer")?;
        lowers.extend(generate().step("generate the system's files")?);
        match &system.base {
            Base::Host(_) => lowers.push(open(host_copy::VIEW).step("open the host's system")?),
            Base::Image(layers) => {
                let dir = open("layers").step("open the image")?;
                for path in layers {
                    let layer = open_layer(dir.as_fd(), path).step("open a layer of the image");
                    lowers.push(layer.map_err(|error| error.advise("remove the image, and pull or import it again"))?);
                }
            }
        }
        let mount = || {
            system_overlay::mount(&lowers, open("changes")?.as_fd(), system.durability)?;
            mount_api::copy_tree(open("changes")?.as_fd(), "")
        };
        let root = mount().step("mount the system").map_err(|error| error.advise(OVERLAY_ADVICE))?;
        if system.needs_tmp {
            let _ = rustix::fs::mkdirat(&root, "tmp", Mode::from(0o1777));
        }
        Ok(root)
    }

    /// Returns the descriptor that `body` makes in a child, which keeps only `keep`.
    fn in_child(&self, keep: BorrowedFd<'_>, body: impl FnOnce() -> Result<OwnedFd>) -> Result<OwnedFd> {
        const STEP: &str = "mount the system";
        let (near, far) = Channel::<(), Result<()>>::pair().step(STEP)?;
        let child = sys::Child { namespaces: CloneFlags::empty(), cgroup: None, keep: &[far.as_fd(), keep] };
        let send = || match body() {
            Ok(fd) => far.send(&Ok(()), &[fd.as_fd()]),
            Err(error) => far.send(&Err(error), &[]),
        };
        let pid = sys::fork(self.host.alone, &child, || send().map_or(1, |()| 0)).step(STEP)?;
        drop(far);
        let answer = near.receive();
        rustix::process::waitpid(Some(pid), WaitOptions::empty()).step(STEP)?;
        let (result, mut fds) = answer.step(STEP)?.ok_or(Errno::NOMEM).step(STEP)?;
        result.and_then(|()| fds.pop().ok_or(Errno::MFILE).step(STEP))
    }
}

impl OwnSystem {
    /// Becomes its root, and enters `start`, which is made if it is missing.
    pub fn enter(self, start: &Path) -> Result<()> {
        self.namespace.become_root()?;
        let run = open_path(CWD, "/run").step("open /run")?;
        // Commands and images choose all of these. None may keep a sandbox from starting, since only a command could
        // then mend it.
        let mut room = limits::RUN_DIRECTORIES;
        self.run.iter().for_each(|covered| _ = copy_directories(covered, &run, &mut room));
        let _ = rustix::fs::mkdirat(&run, "lock", Mode::from(0o1777));
        rustix::process::fchdir(make_directory(start).unwrap_or(self.root)).step("enter the system")
    }
}

/// As `mkdir -p`, but it makes nothing in a grant. A link such as `/proc/self/fd/7` would lead to one of the launcher's descriptors, and so to the host.
fn make_directory(path: &Path) -> io::Result<OwnedFd> {
    let root = open_path(CWD, "/")?;
    let system = mount_id(root.as_fd())?;
    path.iter().skip(1).try_fold(root, |dir, name| {
        if mount_id(dir.as_fd())? == system {
            let _ = rustix::fs::mkdirat(&dir, name, Mode::from(0o755));
        }
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(rustix::fs::openat2(&dir, name, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)?)
    })
}

/// Services expect the directories that their packages made in `/run`, with their owners. It looks at `room` entries.
fn copy_directories(from: &OwnedFd, to: &OwnedFd, room: &mut usize) -> io::Result<()> {
    for entry in Dir::new(rustix::fs::openat(from, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)? {
        let (entry, Some(left)) = (entry?, room.checked_sub(1)) else { break };
        *room = left;
        let name = entry.file_name();
        // It fails for `.` and `..`, and for what the sandbox has made.
        if entry.file_type() == FileType::Directory && rustix::fs::mkdirat(to, name, Mode::RWXU).is_ok() {
            let path = Path::new(name.to_str().map_err(io::Error::other)?);
            let (original, copy) = (open_path(from.as_fd(), path)?, open_path(to.as_fd(), path)?);
            let found = rustix::fs::fstat(&original)?;
            rustix::fs::chmodat(to, name, Mode::from(found.st_mode & 0o7777), AtFlags::empty())?;
            let (uid, gid) = (Uid::from_raw(found.st_uid), Gid::from_raw(found.st_gid));
            rustix::fs::chownat(to, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
            copy_directories(&original, &copy, room)?;
        }
    }
    Ok(())
}
