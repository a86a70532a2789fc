//! Reads this process's mount table.

use std::ffi::OsString;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::fs::{AtFlags, StatxFlags};

/// The id of the mount that a descriptor is on.
pub fn mount_id(fd: BorrowedFd<'_>) -> io::Result<u64> {
    Ok(rustix::fs::statx(fd, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID)?.stx_mnt_id)
}

/// The mount points that are directly on the mount of `file`.
pub fn submounts(file: BorrowedFd<'_>) -> io::Result<Vec<PathBuf>> {
    let (id, table) = (mount_id(file)?.to_string(), std::fs::read("/proc/self/mountinfo")?);
    let point = |line: &[u8]| match Vec::from_iter(line.splitn(6, |byte| *byte == b' '))[..] {
        [own, parent, _, _, point, _] if parent == id.as_bytes() && own != parent => Some(unescape(point)),
        _ => None,
    };
    Ok(table.split(|byte| *byte == b'\n').filter_map(point).collect())
}

/// The kernel writes a space, a tab, a line break and a backslash as a backslash and three octal digits.
pub fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_are_undone() {
        assert_eq!(super::unescape(br"/a\040b\134040\012"), std::path::Path::new("/a b\\040\n"));
    }
}
