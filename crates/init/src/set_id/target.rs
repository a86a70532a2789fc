//! Opens what another process's `chmod` names, as the kernel would have for that process.
//!
//! Both have the same root, user and mounts, so they differ only in their directories, their descriptors and the
//! meaning of `/proc/self`. Nothing here is relied on for safety: whatever is opened is checked by its descriptor.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, CWD, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use crate::limits;

/// It has this number on every architecture.
const SYS_FCHMODAT2: libc::c_long = 452;
const PROC_ROOT_INODE: u64 = 1;

/// The target, open with `O_PATH`, and the mode that it is to get.
pub fn open(call: &libc::seccomp_notif) -> Result<(OwnedFd, u32)> {
    let (caller, [first, second, third, fourth, ..]) = (Caller(call.pid), call.data.args);
    let (file, mode) = match libc::c_long::from(call.data.nr) {
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chmod => (caller.open_at(libc::AT_FDCWD, first, 0), second),
        libc::SYS_fchmod => (caller.descriptor(first as i32), second),
        libc::SYS_fchmodat => (caller.open_at(first as i32, second, 0), third),
        SYS_FCHMODAT2 => (caller.open_at(first as i32, second, fourth as i32), third),
        _ => return Err(Errno::PERM),
    };
    Ok((file?, mode as u32))
}

/// The id of the thread that made the call.
struct Caller(u32);

impl Caller {
    fn open_at(&self, directory: i32, path_address: u64, flags: i32) -> Result<OwnedFd> {
        if flags & !(libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH) != 0 {
            return Err(Errno::INVAL);
        }
        let path = self.read_path(path_address)?;
        let start = match (path.first(), directory) {
            (None, _) if flags & libc::AT_EMPTY_PATH == 0 => Err(Errno::NOENT),
            (Some(b'/'), _) => locate(CWD, b"/", OFlags::empty()),
            (_, libc::AT_FDCWD) => self.entry("cwd", OFlags::PATH),
            _ => self.descriptor(directory),
        };
        self.walk(start?, &path, flags)
    }

    fn descriptor(&self, number: i32) -> Result<OwnedFd> {
        let file = self.entry(&format!("fd/{number}"), OFlags::PATH);
        file.map_err(|cause| if cause == Errno::NOENT { Errno::BADF } else { cause })
    }

    /// A caller that cannot be traced is refused as if there were no listener.
    fn entry(&self, name: &str, flags: OFlags) -> Result<OwnedFd> {
        let file = fs::open(format!("/proc/{}/{name}", self.0), flags | OFlags::CLOEXEC, Mode::empty());
        file.map_err(|cause| if cause == Errno::ACCESS { Errno::PERM } else { cause })
    }

    fn read_path(&self, address: u64) -> Result<Vec<u8>> {
        let (memory, mut bytes) = (self.entry("mem", OFlags::RDONLY)?, [0; limits::PATH_BYTES]);
        // The read is short if the mapping ends.
        let count = rustix::io::pread(memory, &mut bytes, address).map_err(|_| Errno::FAULT)?;
        match bytes[..count].iter().position(|byte| *byte == 0) {
            Some(end) => Ok(bytes[..end].to_vec()),
            None if count == bytes.len() => Err(Errno::NAMETOOLONG),
            None => Err(Errno::FAULT),
        }
    }

    /// Goes one name at a time, because any link can lead through `/proc/self`, as `/dev/fd` does.
    fn walk(&self, mut file: OwnedFd, path: &[u8], flags: i32) -> Result<OwnedFd> {
        let (mut ahead, mut links) = (Vec::from_iter(names_in_reverse(path)), 0);
        while let Some(name) = ahead.pop() {
            let next = locate(&file, &name, OFlags::NOFOLLOW)?;
            let is_link = FileType::from_raw_mode(fs::fstat(&next)?.st_mode) == FileType::Symlink;
            if !is_link || (ahead.is_empty() && flags & libc::AT_SYMLINK_NOFOLLOW != 0 && !path.ends_with(b"/")) {
                file = next;
                continue;
            }
            links += 1;
            if links > limits::LINKS {
                return Err(Errno::LOOP);
            }
            let is_in_proc = fs::fstatfs(&file)?.f_type == fs::PROC_SUPER_MAGIC;
            if is_in_proc && fs::fstat(&file)?.st_ino != PROC_ROOT_INODE {
                // A link such as `fd/3` leads to an open file, whatever its text says.
                file = locate(&file, &name, OFlags::empty())?;
            } else if is_in_proc && matches!(&name[..], b"self" | b"thread-self") {
                ahead.push(self.0.to_string().into_bytes());
            } else {
                let target = fs::readlinkat(&next, "", Vec::new())?.into_bytes();
                if target.starts_with(b"/") {
                    file = locate(CWD, b"/", OFlags::empty())?;
                }
                ahead.extend(names_in_reverse(&target));
            }
        }
        let is_directory = FileType::from_raw_mode(fs::fstat(&file)?.st_mode) == FileType::Directory;
        if path.ends_with(b"/") && !is_directory { Err(Errno::NOTDIR) } else { Ok(file) }
    }
}

fn locate(directory: impl AsFd, name: &[u8], flags: OFlags) -> Result<OwnedFd> {
    fs::openat(directory, name, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
}

/// A closing slash is no name: looking up `.` would need the permission that the `chmod` may be about to give.
fn names_in_reverse(path: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    path.rsplit(|byte| *byte == b'/').filter(|name| !name.is_empty()).map(Vec::from)
}
