//! A filesystem of a fixed size for a system's changes: ext4 in a sparse file, on a loop device.
//!
//! The kernel trusts what it mounts, so the caller must never have been able to write to that file. It is root's, in a
//! directory of the caller's, who can delete it. An attribute that only root can set says that it was made here.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, OFlags, XattrFlags};
use rustix::io::Errno;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, ErrorKind, Result};

use super::mount_api::{self, INERT};
use super::rootfs;
use crate::plan::Caller;
use crate::system::DISK;
use crate::{limits, sys};

/// Holds the uid of the user whose changes are on it.
const MARK: &str = "trusted.sandboxd.disk";

const MKFS: [&str; 3] = ["/usr/sbin/mkfs.ext4", "/sbin/mkfs.ext4", "/usr/bin/mkfs.ext4"];

/// A detached mount of the disk in `dir`, which is made if there is none. In the daemon's mount namespace.
///
/// `state_device` is that of the daemon's state directory. Any other filesystem may be the caller's own, and lie.
pub fn mount(dir: BorrowedFd<'_>, bytes: u64, owner: &Caller, state_device: u64) -> Result<OwnedFd> {
    let found = rustix::fs::fstat(dir).step("open the sandbox's disk")?;
    if (found.st_dev, found.st_uid) != (state_device, owner.uid) {
        return Err(Error::denied("a sandbox's disk must be in its user's state directory"));
    }
    let mark = owner.uid.to_string();
    let file = match mount_api::if_present(mount_api::open_path(dir, DISK)).step("open the sandbox's disk")? {
        Some(path) => reopen(&path, &mark, state_device).step("open the sandbox's disk")?,
        None => make(dir, bytes, &mark)?,
    };
    let mount = || {
        // The loop device keeps this lock until its last mount is gone, so the disk is never mounted twice.
        rustix::fs::flock(&file, FlockOperation::LockExclusive)?;
        let (path, _device) = loop_device(&file)?;
        // The file is sparse, so its inode tables are zero already, and `discard` gives freed room back.
        let options = [("source", &*path), ("noinit_itable", ""), ("discard", ""), ("errors", "remount-ro")];
        let disk = mount_api::new_mount("ext4", &options, INERT)?;
        rootfs::give(disk.as_fd(), ".", owner).map(|()| disk)
    };
    mount().step("mount the sandbox's disk").map_err(|error| unsupported(error, "loop devices and ext4"))
}

fn reopen(path: &OwnedFd, mark: &str, state_device: u64) -> io::Result<File> {
    let foreign = || io::Error::other("it is not one that this daemon made for you");
    let found = File::from(path.try_clone()?).metadata()?;
    if (found.dev(), found.uid(), found.mode()) != (state_device, 0, libc::S_IFREG | 0o600) {
        return Err(foreign());
    }
    let mut value = [0; 16];
    match rustix::fs::getxattr(sys::fd_path(path.as_fd()), MARK, &mut value) {
        Ok(length) if value[..length] == *mark.as_bytes() => {
            File::options().read(true).write(true).open(sys::fd_path(path.as_fd()))
        }
        _ => Err(foreign()),
    }
}

/// It gets its name only when it is whole.
fn make(dir: BorrowedFd<'_>, bytes: u64, mark: &str) -> Result<File> {
    const STEP: &str = "make the sandbox's disk";
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat(dir, ".", flags, Mode::from(0o600)).step(STEP)?);
    // A default access control list of the directory's could have changed the mode.
    rustix::fs::fchmod(&file, Mode::from(0o600)).step(STEP)?;
    file.set_len(bytes).step(STEP)?;
    let program = MKFS.iter().find(|path| Path::new(path).exists());
    let program =
        program.ok_or(Errno::NOENT).step("find mkfs.ext4").map_err(|error| unsupported(error, "e2fsprogs"))?;
    let mut command = Command::new(program);
    command.args([
        "-qF",
        "-m0",
        "-b4096",
        "-i8192",
        "-Enodiscard,lazy_itable_init,lazy_journal_init",
        "/proc/self/fd/0",
    ]);
    let made = command.env_clear().stdin(file.try_clone().step(STEP)?).stdout(Stdio::null()).output().step(STEP)?;
    if !made.status.success() {
        return Err(Error::io(STEP, io::Error::other(String::from_utf8_lossy(&made.stderr).trim().to_owned())));
    }
    rustix::fs::fsetxattr(&file, MARK, mark.as_bytes(), XattrFlags::empty()).step(STEP)?;
    rustix::fs::linkat(CWD, sys::fd_path(file.as_fd()), dir, DISK, AtFlags::SYMLINK_FOLLOW).step(STEP)?;
    Ok(file)
}

/// Its path, and a descriptor that keeps it until it is mounted.
fn loop_device(file: &File) -> io::Result<(String, File)> {
    let open = |path: &str| File::options().read(true).write(true).open(path);
    let control = open("/dev/loop-control")?;
    for _ in 0..limits::LOOP_DEVICE_TRIES {
        let path = format!("/dev/loop{}", sys::free_loop_device(control.as_fd())?);
        let device = open(&path)?;
        match sys::bind_loop_device(device.as_fd(), file.as_fd()) {
            // Another process was quicker.
            Err(cause) if cause.raw_os_error() == Some(libc::EBUSY) => {}
            bound => return bound.map(|()| (path, device)),
        }
    }
    Err(Errno::BUSY.into())
}

fn unsupported(error: Error, need: &str) -> Error {
    Error { kind: ErrorKind::Unsupported, ..error }.advise(format!("`--disk` needs {need}; go without it"))
}
