//! Finds the host ids that are the users 1 to 65535 of a caller's own systems.
//!
//! A privileged daemon allots a range to each caller, and records it: stored files belong to those ids. A rootless one
//! has its user's range from `/etc/subuid` and `/etc/subgid`, if `newuidmap` and `newgidmap` let it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sched::CloneFlags;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions};
use sandbox_core::sys::{self, SingleThreaded};
use sandbox_core::system::{END_OF_RANGES, IDS_IN_A_RANGE};

/// Each range has one more id after it, which no sandbox gets.
const STRIDE: u32 = IDS_IN_A_RANGE + 1;

/// In the directory of all users: a line with the version, and then one with each uid and the first id of its range.
const RECORD: &str = "id-ranges";
const DRAFT: &str = "id-ranges.new";
const HEADER: &str = "1\n";

/// Only the system's own. A directory on `PATH` can be one that a sandbox writes.
const PROGRAM_DIRS: [&str; 3] = ["/usr/bin", "/bin", "/run/wrappers/bin"];

/// Each caller's uid, with the first id of their range.
pub struct Allotted(Vec<(u32, u32)>);

impl Allotted {
    pub fn load(users: BorrowedFd<'_>) -> io::Result<Self> {
        let text = match rustix::fs::openat(users, RECORD, OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::NOENT) => HEADER.to_owned(),
            file => io::read_to_string(File::from(file?))?,
        };
        let entry = |line: &str| line.split_once(' ').and_then(|(uid, first)| uid.parse().ok().zip(first.parse().ok()));
        let known: Option<Vec<_>> = text.strip_prefix(HEADER).and_then(|rest| rest.lines().map(entry).collect());
        let known = known.filter(|known| known.iter().all(|(_, first)| (1..END_OF_RANGES).contains(first)));
        known.map(Self).ok_or_else(|| io::Error::other(format!("users/{RECORD} is damaged or from a newer sandboxd")))
    }

    pub fn save(&self, users: BorrowedFd<'_>) -> io::Result<()> {
        let text = self.0.iter().fold(HEADER.to_owned(), |text, (uid, first)| format!("{text}{uid} {first}\n"));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
        let mut draft = File::from(rustix::fs::openat(users, DRAFT, flags, Mode::from(0o600))?);
        draft.write_all(text.as_bytes()).and_then(|()| draft.sync_data())?;
        rustix::fs::renameat(users, DRAFT, users, RECORD)?;
        Ok(rustix::fs::fsync(users)?)
    }

    /// The caller in whose range `id` is.
    pub fn owner(&self, id: u32) -> Option<u32> {
        self.0.iter().find(|(_, first)| (*first..first + STRIDE).contains(&id)).map(|(owner, _)| *owner)
    }

    /// The first id of `uid`'s range. A new one is the first from `pool` on that is nobody's. `None` if this daemon does
    /// not have those ids, as in a container with few.
    pub fn allot(&mut self, users: BorrowedFd<'_>, uid: u32, pool: u32) -> io::Result<Option<u32>> {
        if let Some((_, first)) = self.0.iter().find(|(owner, _)| *owner == uid) {
            return Ok(Some(*first).filter(|first| is_ours(*first)));
        }
        let delegated = ["/etc/subuid", "/etc/subgid"].map(read);
        let delegated = delegated.iter().flat_map(|table| subordinate(table)).map(|(_, first, count)| (first, count));
        let known = self.0.iter().flat_map(|(owner, first)| [(*owner, 1), (*first, STRIDE)]);
        let taken = Vec::from_iter(known.chain(delegated).chain([(uid, 1)]));
        let first = first_free(pool, &taken).ok_or_else(|| io::Error::other("none is left; lower `first_range_id`"))?;
        if !is_ours(first) {
            return Ok(None);
        }
        self.0.push((uid, first));
        self.save(users).inspect_err(|_| _ = self.0.pop()).map(|()| Some(first))
    }
}

/// Each of `taken` is a first id and a count.
fn first_free(pool: u32, taken: &[(u32, u32)]) -> Option<u32> {
    let overlaps =
        |first: u32, &(other, count): &(u32, u32)| other < first + STRIDE && first < other.saturating_add(count);
    (pool..=END_OF_RANGES - STRIDE)
        .step_by(STRIDE as usize)
        .find(|first| !taken.iter().any(|range| overlaps(*first, range)))
}

/// Whether this process's user namespace has a range and the id after it.
fn is_ours(first: u32) -> bool {
    let has_it = |line: &str| match Vec::from_iter(line.split_whitespace().flat_map(str::parse::<u64>))[..] {
        [start, _, count] => start <= first.into() && u64::from(first + STRIDE) <= start + count,
        _ => false,
    };
    ["/proc/self/uid_map", "/proc/self/gid_map"].map(read).iter().all(|map| map.lines().any(has_it))
}

/// Runs `unshare`, which makes a user namespace, and has the user's own ids and range mapped in it as they are outside.
/// Returns the first uid and gid of that range. With `None`, nothing is mapped yet.
pub fn unshare_with_range(
    alone: SingleThreaded,
    (uid, gid): (u32, u32),
    unshare: impl FnOnce() -> io::Result<()>,
) -> io::Result<Option<(u32, u32)>> {
    let Some(range) = own_range("/etc/subuid", uid).zip(own_range("/etc/subgid", uid)) else {
        return unshare().map(|()| None);
    };
    // Only a process outside the namespace gets those programs' privilege. It waits for this pipe to close.
    let ((reader, writer), pid) = (io::pipe()?, std::process::id());
    let map = |program: &str, own: u32, first: u32| {
        let numbers = [pid, own, own, 1, first, first, IDS_IN_A_RANGE].map(|number| number.to_string());
        let found = PROGRAM_DIRS.iter().map(|dir| Path::new(dir).join(program)).find(|path| path.exists());
        let run = |path| Command::new(path).args(numbers).env_clear().stdin(Stdio::null()).status().ok();
        found.and_then(run).is_some_and(|status| status.success())
    };
    let both = || (&reader).read(&mut [0]).is_ok() && map("newuidmap", uid, range.0) && map("newgidmap", gid, range.1);
    let child = sys::Child { namespaces: CloneFlags::empty(), cgroup: None, keep: &[reader.as_fd()] };
    let mapper: Pid = sys::fork(alone, &child, || i32::from(!both()))?;
    let unshared = unshare();
    drop(writer);
    let ended = rustix::process::waitpid(Some(mapper), WaitOptions::empty())?;
    unshared.map(|()| Some(range).filter(|_| ended.is_some_and(|(_, status)| status.exit_status() == Some(0))))
}

fn own_range(path: &str, uid: u32) -> Option<u32> {
    let table = read(path);
    let mut large = subordinate(&table).filter(|(_, first, count)| *first > 0 && *count >= IDS_IN_A_RANGE).peekable();
    // The name service may ask a server.
    large.peek()?;
    let name = nix::unistd::User::from_uid(uid.into()).ok().flatten().map(|user| user.name);
    large.find(|(owner, ..)| *owner == uid.to_string() || Some(*owner) == name.as_deref()).map(|(_, first, _)| first)
}

/// Each line's owner, first id and count.
fn subordinate(table: &str) -> impl Iterator<Item = (&str, u32, u32)> {
    table.lines().filter_map(|line| match Vec::from_iter(line.trim().split(':'))[..] {
        [owner, first, count] => Some((owner, first.parse().ok()?, count.parse().ok()?)),
        _ => None,
    })
}

fn read(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_range_overlaps_nothing() {
        let pool = 10 * STRIDE;
        assert_eq!(first_free(pool, &[(pool - 5, 5), (pool + STRIDE, 9)]), Some(pool));
        assert_eq!(first_free(pool, &[(pool - 5, 6), (pool + 2 * STRIDE - 1, 1)]), Some(pool + 2 * STRIDE));
        assert_eq!(first_free(pool, &[(1, u32::MAX)]), None);
    }
}
