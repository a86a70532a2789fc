//! The thread whose system call waits for a listener: its memory, and what its paths name.
//!
//! Paths are followed as the kernel would for that thread, from its root and through its mounts, but with this process's
//! rights. Nothing here is relied on for safety: whatever is opened is checked by its descriptor.

use std::ffi::{CStr, CString};
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, StatxFlags};
use rustix::io::{Errno, Result};
use rustix::process::Pid;
use sandbox_core::sys::fd_path;

use crate::limits;
use crate::path_walk::{locate, names_in_reverse};

const PROC_ROOT_INODE: u64 = 1;

#[derive(Clone, Copy)]
pub struct Caller {
    pub thread: Pid,
}

/// What to do at a link of `/proc` that leads to an open file, such as `fd/3`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MagicLinks {
    Follow,
    Refuse,
}

/// The end of a path.
pub struct Found {
    /// Open with `O_PATH`.
    pub file: OwnedFd,
    /// The names that lead there from the root, if the walk began there and followed no magic link. None is `.` or
    /// `..`, and only the last can be a link.
    pub names: Vec<Vec<u8>>,
}

impl Caller {
    pub fn of(call: &libc::seccomp_notif) -> Result<Self> {
        Ok(Self { thread: Pid::from_raw(call.pid.cast_signed()).ok_or(Errno::SRCH)? })
    }

    /// Opens with `O_PATH` what these arguments of a call such as `fchmodat2` name.
    pub fn open_at(self, directory: i32, path_address: u64, flags: i32) -> Result<OwnedFd> {
        if flags & !(libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH) != 0 {
            return Err(Errno::INVAL);
        }
        let (path, root) = (self.read_string(path_address)?.into_bytes(), self.entry("root", OFlags::PATH)?);
        let start = match path.first() {
            None if flags & libc::AT_EMPTY_PATH == 0 => Err(Errno::NOENT),
            Some(b'/') => duplicate(&root),
            _ => self.directory(directory),
        };
        let last = if flags & libc::AT_SYMLINK_NOFOLLOW == 0 { OFlags::empty() } else { OFlags::NOFOLLOW };
        Ok(self.walk(&root, start?, &path, last, MagicLinks::Follow)?.file)
    }

    /// The directory that a path's last name is in, and that name.
    pub fn open_parent(self, directory: i32, path_address: u64) -> Result<(OwnedFd, Vec<u8>)> {
        let (mut path, root) = (self.read_string(path_address)?.into_bytes(), self.entry("root", OFlags::PATH)?);
        let name = path.split_off(path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1));
        let start = if path.starts_with(b"/") { duplicate(&root) } else { self.directory(directory) };
        Ok((self.walk(&root, start?, &path, OFlags::empty(), MagicLinks::Follow)?.file, name))
    }

    /// A descriptor, or `AT_FDCWD`.
    pub fn directory(self, number: i32) -> Result<OwnedFd> {
        if number == libc::AT_FDCWD { self.entry("cwd", OFlags::PATH) } else { self.descriptor(number) }
    }

    pub fn descriptor(self, number: i32) -> Result<OwnedFd> {
        let file = self.entry(&format!("fd/{number}"), OFlags::PATH);
        file.map_err(|cause| if cause == Errno::NOENT { Errno::BADF } else { cause })
    }

    /// An entry of its directory in `/proc`. A caller that cannot be traced is refused as if there were no listener.
    pub fn entry(self, name: &str, flags: OFlags) -> Result<OwnedFd> {
        let path = format!("/proc/{}/{name}", self.thread.as_raw_pid());
        let file = fs::open(path, flags | OFlags::CLOEXEC, Mode::empty());
        file.map_err(|cause| if cause == Errno::ACCESS { Errno::PERM } else { cause })
    }

    /// Returns how much it read, which is less if the mapping ends.
    pub fn read(self, address: u64, bytes: &mut [u8]) -> Result<usize> {
        rustix::io::pread(self.entry("mem", OFlags::RDONLY)?, bytes, address).map_err(|_| Errno::FAULT)
    }

    pub fn read_string(self, address: u64) -> Result<CString> {
        let mut bytes = [0; limits::PATH_BYTES];
        let count = self.read(address, &mut bytes)?;
        let unended = if count == bytes.len() { Errno::NAMETOOLONG } else { Errno::FAULT };
        Ok(CStr::from_bytes_until_nul(&bytes[..count]).map_err(|_| unended)?.to_owned())
    }

    /// Follows `path` from `file`, and never above `root`. With `O_NOFOLLOW` in `flags`, it stops at a last link.
    ///
    /// It goes one name at a time, because any link can lead through `/proc/self`, as `/dev/fd` does. A closing slash
    /// is not looked up as `.`, which would need the permission that a `chmod` may be about to give.
    pub fn walk(
        self,
        root: &OwnedFd,
        mut file: OwnedFd,
        path: &[u8],
        flags: OFlags,
        magic: MagicLinks,
    ) -> Result<Found> {
        let (mut ahead, mut names, mut links) = (Vec::from_iter(names_in_reverse(path)), Vec::new(), 0);
        while let Some(name) = ahead.pop() {
            if name == b".." && is_same(&file, root)? {
                continue;
            }
            let next = OwnedFd::from(locate(&file, &name)?);
            let is_link = FileType::from_raw_mode(fs::fstat(&next)?.st_mode) == FileType::Symlink;
            if !is_link || (ahead.is_empty() && flags.contains(OFlags::NOFOLLOW) && !path.ends_with(b"/")) {
                match &name[..] {
                    b"." => {}
                    b".." => drop(names.pop()),
                    _ => names.push(name),
                }
                file = next;
                continue;
            }
            links += 1;
            let is_in_proc = fs::fstatfs(&file)?.f_type == fs::PROC_SUPER_MAGIC;
            let is_magic = is_in_proc && fs::fstat(&file)?.st_ino != PROC_ROOT_INODE;
            if links > limits::LINKS || (is_magic && magic == MagicLinks::Refuse) {
                return Err(Errno::LOOP);
            }
            if is_magic {
                file = fs::openat(&file, &name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            } else if is_in_proc && matches!(&name[..], b"self" | b"thread-self") {
                ahead.push(self.id_in(&file)?.into_bytes());
            } else {
                let target = fs::readlinkat(&next, "", Vec::new())?.into_bytes();
                if target.starts_with(b"/") {
                    (file, names) = (duplicate(root)?, Vec::new());
                }
                ahead.extend(names_in_reverse(&target));
            }
        }
        let is_directory = FileType::from_raw_mode(fs::fstat(&file)?.st_mode) == FileType::Directory;
        if path.ends_with(b"/") && !is_directory { Err(Errno::NOTDIR) } else { Ok(Found { file, names }) }
    }

    /// The name of its directory in a procfs, which may be that of a nested PID namespace.
    fn id_in(self, proc: &OwnedFd) -> Result<String> {
        // Its id in each PID namespace, from that of the procfs which is read, down to its own.
        let ids = |status: OwnedFd| {
            let mut bytes = Vec::new();
            std::fs::File::from(status).take(limits::STATUS_BYTES).read_to_end(&mut bytes).ok()?;
            let status = String::from_utf8_lossy(&bytes);
            let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"))?;
            Some(Vec::from_iter(ids.split_whitespace().map(str::to_owned)))
        };
        let device = fs::fstat(proc)?.st_dev;
        if device == fs::stat("/proc")?.st_dev {
            return Ok(self.thread.as_raw_pid().to_string());
        }
        let all = ids(self.entry("status", OFlags::RDONLY)?).ok_or(Errno::NOENT)?;
        let is_own = |depth: &usize| {
            // A command can mount anything there, so only a file of that procfs is read.
            let status = locate(proc, format!("{}/status", all[*depth]).as_bytes()).ok();
            let status = status.filter(|it| fs::fstat(it).is_ok_and(|found| found.st_dev == device));
            let status = status.and_then(|it| fs::open(fd_path(it.as_fd()), OFlags::CLOEXEC, Mode::empty()).ok());
            status.and_then(ids).is_some_and(|found| found == all[*depth..])
        };
        (0..all.len()).find(is_own).map(|depth| all[depth].clone()).ok_or(Errno::NOENT)
    }
}

/// Whether two descriptors are of one file on one mount.
pub fn is_same(one: &OwnedFd, other: &OwnedFd) -> Result<bool> {
    let identify = |file| {
        let found = fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::INO | StatxFlags::MNT_ID)?;
        Result::Ok((found.stx_mnt_id, found.stx_dev_major, found.stx_dev_minor, found.stx_ino))
    };
    Ok(identify(one)? == identify(other)?)
}

pub fn duplicate(file: &OwnedFd) -> Result<OwnedFd> {
    rustix::io::fcntl_dupfd_cloexec(file, 0)
}
