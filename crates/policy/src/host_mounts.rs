//! What the mount table tells about the host's filesystems, without touching any of them.

#![allow(clippy::disallowed_methods)]

use std::fs::File;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec};
use sandbox_core::mount_table::unescape;

/// Polling it for priority data tells of a change.
pub const TABLE: &str = "/proc/self/mountinfo";

/// How the names start of the filesystems that wait for a server.
const REMOTE: [&str; 10] = ["nfs", "cifs", "smb", "fuse", "9p", "virtiofs", "ceph", "afs", "lustre", "autofs"];

/// A count that has risen if anything was mounted or unmounted since the last call.
pub fn changes() -> Option<u64> {
    static MOUNTS: LazyLock<Mutex<Option<(File, u64)>>> =
        LazyLock::new(|| Mutex::new(File::open(TABLE).ok().map(|file| (file, 0))));
    let mut mounts = MOUNTS.lock().unwrap_or_else(PoisonError::into_inner);
    let (file, count) = mounts.as_mut()?;
    *count += rustix::event::poll(&mut [PollFd::new(file, PollFlags::PRI)], Some(&Timespec::default())).ok()? as u64;
    Some(*count)
}

/// The mount points of the filesystems that can hang, but for those of the kernel's own directories.
pub(crate) fn remote() -> Vec<PathBuf> {
    static KNOWN: Mutex<(Option<u64>, Vec<PathBuf>)> = Mutex::new((None, Vec::new()));
    let (now, mut known) = (changes(), KNOWN.lock().unwrap_or_else(PoisonError::into_inner));
    if now.is_none() || known.0 != now {
        *known = (now, remote_in(&std::fs::read(TABLE).unwrap_or_default()));
    }
    known.1.clone()
}

fn remote_in(table: &[u8]) -> Vec<PathBuf> {
    let mount = |line: &[u8]| {
        let mut fields = line.split(|byte| *byte == b' ');
        let (point, kind) = (fields.nth(4)?, fields.skip_while(|field| field != b"-").nth(1)?);
        REMOTE.iter().any(|name| kind.starts_with(name.as_bytes())).then(|| unescape(point))
    };
    let mounts = table.split(|byte| *byte == b'\n').filter_map(mount);
    mounts.filter(|point| !point.starts_with("/proc") && !point.starts_with("/sys")).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn remote_mounts_are_found_by_their_type() {
        let table = b"1 0 8:1 / / rw shared:1 - ext4 nfs rw\n2 1 0:5 / /mnt/a\\040b rw - fuse.sshfs a: rw\n\
            3 1 0:6 / /sys/fs/fuse/connections rw - fusectl fusectl rw\n";
        assert_eq!(super::remote_in(table), [std::path::Path::new("/mnt/a b")]);
    }
}
