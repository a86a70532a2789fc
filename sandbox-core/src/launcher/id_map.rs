//! User namespaces, which serve as ID maps for mounts and as the homes of sandboxes' own systems.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::sched::CloneFlags;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Uid, WaitOptions};
use rustix::thread::CapabilitySet;
use sandboxd_protocol::error::Context;

use crate::confine::privileges;
use crate::plan::Caller;
use crate::sys::{self, SingleThreaded};
use crate::system::InsideIds;

/// A uid and a gid.
type Ids = (u32, u32);

/// The kernel takes a map of at most one page.
const MAPPED_GROUPS: usize = 128;

pub struct IdMap {
    namespace: OwnedFd,
    /// The ids on the disk, and those that they are shown as.
    pub(super) mapping: (Ids, Ids),
}

impl IdMap {
    /// Shows `owner`'s files as `user`'s, and stores `user`'s as `owner`'s. `proc` is a procfs of this process's PID
    /// namespace.
    pub fn between(alone: SingleThreaded, proc: BorrowedFd<'_>, owner: Ids, user: Ids) -> io::Result<Self> {
        // In a container that has only some ids, the rest cannot be mapped.
        let choices = |from, to| vec![full_map(from, to), format!("{from} {to} 1\n")];
        let namespace = make_namespace(alone, proc, choices(owner.0, user.0), choices(owner.1, user.1), None)?;
        Ok(Self { namespace, mapping: (owner, user) })
    }

    /// The namespace of a system's users. As a map, it shows each file as that of the user with its owner's number.
    pub fn inside(
        alone: SingleThreaded,
        proc: BorrowedFd<'_>,
        ids: &InsideIds,
        owner: Option<Caller>,
    ) -> io::Result<Self> {
        let [uids, gids] = ids.maps();
        Ok(Self { namespace: make_namespace(alone, proc, vec![uids], vec![gids], owner)?, mapping: ((0, 0), ids.root) })
    }

    /// Moves this process into one that is [`Self::inside`], as its root with every capability there and none outside.
    pub(crate) fn become_root(&self) -> sandboxd_protocol::Result<()> {
        let enter = || -> io::Result<()> {
            nix::sched::setns(&self.namespace, CloneFlags::CLONE_NEWUSER)?;
            rustix::thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
            Ok(rustix::thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?)
        };
        enter().step("become root inside")?;
        privileges::forbid_tracing()
    }

    /// Leaves the caller's own ids as they are, and maps no other.
    pub fn only(alone: SingleThreaded, proc: BorrowedFd<'_>, caller: &Caller) -> io::Result<Self> {
        let line = |id: &u32| format!("{id} {id} 1\n");
        let others = caller.groups.iter().filter(|group| **group != caller.gid).take(MAPPED_GROUPS);
        let groups = [&caller.gid].into_iter().chain(others).map(line).collect();
        let own = (caller.uid, caller.gid);
        Ok(Self {
            namespace: make_namespace(alone, proc, vec![line(&caller.uid)], vec![groups], None)?,
            mapping: (own, own),
        })
    }
}

/// A user namespace with the first of `uid_maps` and of `gid_maps` that the kernel takes.
fn make_namespace(
    alone: SingleThreaded,
    proc: BorrowedFd<'_>,
    uid_maps: Vec<String>,
    gid_maps: Vec<String>,
    owner: Option<Caller>,
) -> io::Result<OwnedFd> {
    // Only a process can make a namespace. This one lives until its socket closes.
    let ((near, far), is_root) = (UnixStream::pair()?, rustix::process::geteuid().is_root());
    let child = sys::Child { namespaces: CloneFlags::empty(), cgroup: None, keep: &[far.as_fd()] };
    let enter = || {
        if let Some(owner) = &owner {
            let changed =
                privileges::become_user(owner).and_then(|()| privileges::raise_only(CapabilitySet::SYS_ADMIN));
            changed.map_err(|_| Errno::PERM)?;
        }
        nix::sched::unshare(CloneFlags::CLONE_NEWUSER).map_err(|cause| Errno::from_raw_os_error(cause as i32))?;
        // Unless the child is dumpable, its map files belong to the host's root, and a rootless daemon cannot write them.
        // That exposes nothing, since the child has no right that the daemon's user lacks.
        (!is_root).then(|| rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)).transpose()
    };
    let hold = || {
        let errno = enter().map_or_else(|errno| errno.raw_os_error() as u8, |_| 0);
        (&far).write_all(&[errno]).and_then(|()| (&far).read(&mut [0]))
    };
    let pid = sys::fork(alone, &child, || hold().map_or(1, |_| 0))?;
    drop(far);
    let mut errno = [libc::ESRCH as u8];
    let _ = (&near).read(&mut errno);
    let open = |name: &str, access: OFlags| {
        rustix::fs::openat(proc, format!("{}/{name}", pid.as_raw_nonzero()), access | OFlags::CLOEXEC, Mode::empty())
    };
    let write = |name: &str, maps: Vec<String>| {
        let file = open(name, OFlags::WRONLY)?;
        let mut result = Err(Errno::INVAL);
        for map in maps {
            result = result.or_else(|_| rustix::io::write(&file, map.as_bytes()));
        }
        result
    };
    let namespace = match errno {
        [0] => write("uid_map", uid_maps).and(write("gid_map", gid_maps)).and(open("ns/user", OFlags::RDONLY)),
        [errno] => Err(Errno::from_raw_os_error(errno.into())),
    };
    drop(near);
    rustix::process::waitpid(Some(pid), WaitOptions::empty())?;
    Ok(namespace?)
}

impl AsFd for IdMap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }
}

/// Maps `owner` to `shown`, and each other id to itself. A file with an unmapped owner could not be changed or removed,
/// whatever its mode.
fn full_map(owner: u32, shown: u32) -> String {
    let (low, high) = (owner.min(shown), owner.max(shown));
    let rest = [(0, low), (low.saturating_add(1), high), (high.saturating_add(1), u32::MAX)];
    let rest = rest.iter().filter(|(start, end)| start < end);
    rest.fold(format!("{owner} {shown} 1\n"), |map, (start, end)| format!("{map}{start} {start} {}\n", end - start))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_owner_changes() {
        assert_eq!(super::full_map(0, 9), "0 9 1\n1 1 8\n10 10 4294967285\n");
        assert_eq!(super::full_map(9, 9), "9 9 1\n0 0 9\n10 10 4294967285\n");
        assert_eq!(super::full_map(12, 9), "12 9 1\n0 0 9\n10 10 2\n13 13 4294967282\n");
    }
}
