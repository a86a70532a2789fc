//! User namespaces that serve only as ID maps for mounts.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sched::CloneFlags;
use rustix::fs::{Mode, OFlags};
use rustix::process::WaitOptions;

use crate::sys::{self, SingleThreaded};

/// Shows one owner's files as the reserved id's, and stores the reserved id's files as that owner's.
pub struct IdMap {
    namespace: OwnedFd,
    pub(super) owner: (u32, u32),
}

impl IdMap {
    /// `proc` is a `/proc` of this process's PID namespace.
    pub fn new(alone: SingleThreaded, proc: BorrowedFd<'_>, owner: (u32, u32), reserved: u32) -> io::Result<Self> {
        // Only a process can make a namespace. This one lives until its pipe closes.
        let (reader, writer) = io::pipe()?;
        let child = sys::Child { namespaces: CloneFlags::CLONE_NEWUSER, cgroup: None, keep: &[reader.as_fd()] };
        let pid = sys::fork(alone, &child, || (&reader).read(&mut [0]).map_or(1, |_| 0))?;
        let open = |name: &str, access: OFlags| {
            rustix::fs::openat(
                proc,
                format!("{}/{name}", pid.as_raw_nonzero()),
                access | OFlags::CLOEXEC,
                Mode::empty(),
            )
        };
        let write_map = |name: &str, id: u32| {
            let file = open(name, OFlags::WRONLY)?;
            // In a container that has only some ids, the rest cannot be mapped.
            rustix::io::write(&file, full_map(id, reserved).as_bytes())
                .or_else(|_| rustix::io::write(&file, format!("{id} {reserved} 1\n").as_bytes()))
        };
        let namespace =
            write_map("uid_map", owner.0).and(write_map("gid_map", owner.1)).and(open("ns/user", OFlags::RDONLY));
        drop(writer);
        rustix::process::waitpid(Some(pid), WaitOptions::empty())?;
        Ok(Self { namespace: namespace?, owner })
    }
}

impl AsFd for IdMap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }
}

/// Other owners keep their ids. Unmapped, their files could not be changed or removed whatever their mode.
fn full_map(owner: u32, reserved: u32) -> String {
    let (low, high) = (owner.min(reserved), owner.max(reserved));
    let rest = [(0, low), (low.saturating_add(1), high), (high.saturating_add(1), u32::MAX)];
    let rest = rest.iter().filter(|(start, end)| start < end);
    rest.fold(format!("{owner} {reserved} 1\n"), |map, (start, end)| format!("{map}{start} {start} {}\n", end - start))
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
