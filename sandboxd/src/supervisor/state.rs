//! The state directory, locked for as long as this daemon runs, with a directory in it for each user.

use std::cell::RefCell;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, FlockOperation, Gid, Mode, OFlags, Uid};
use rustix::process::{Flock, FlockType};
use sandbox_core::plan::Caller;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result, places};

use super::id_ranges::Allotted;
use super::own_paths::{is_at, open_dir, remake_dir};

/// How long to wait for a daemon that is just leaving.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

pub struct State {
    pub path: PathBuf,
    /// Holds a directory for each uid. Only the daemon's own user can change it.
    users: File,
    dir: File,
    /// Of `dir`, at the start.
    owner: u32,
    /// With a record that cannot be read, only plain sandboxes start.
    ranges: Result<RefCell<Allotted>>,
}

impl State {
    pub fn open(named: &Path) -> Result<Self> {
        let step = || step(named);
        DirBuilder::new().recursive(true).mode(0o700).create(named.join("users")).step_with(step)?;
        let path = named.canonicalize().step_with(step)?;
        let dir = open_dir(&path).step_with(step)?;
        Self::lock(path, dir, LOCK_PATIENCE)
    }

    /// Waits up to `patience` for another daemon to let go of it.
    fn lock(path: PathBuf, dir: File, patience: Duration) -> Result<Self> {
        let step = || step(&path);
        let users = File::from(rustix::fs::openat(&dir, "users", DIRECTORY, Mode::empty()).step_with(step)?);
        let metadata = users.metadata().step_with(step)?;
        if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o022 != 0 {
            return Err(Error::denied(format!(
                "{}: another user can change its `users`; name another with --state-dir",
                step()
            )));
        }
        let deadline = Instant::now() + patience;
        while let Err(cause) = users.try_lock() {
            match cause {
                fs::TryLockError::Error(cause) => return Err(Error::io(step(), cause)),
                _ if Instant::now() < deadline => std::thread::sleep(super::limits::RETRY),
                _ => return Err(Error::busy(format!("{}: {}", step(), in_use(&users)))),
            }
        }
        // Only for `in_use`: the kernel names the holder of a lock of this kind, and not of the other.
        let _ = rustix::fs::fcntl_lock(&users, FlockOperation::NonBlockingLockShared);
        let ranges = Allotted::load(users.as_fd()).map(RefCell::new).step("read the callers' ranges of ids");
        Ok(Self { owner: dir.metadata().step_with(step)?.uid(), path, dir, users, ranges })
    }

    /// Whether its path still leads to it.
    pub fn is_in_place(&self) -> bool {
        is_at(&self.users, &self.path.join("users"))
    }

    /// Makes it anew. It takes up nothing that it finds there, since a sandbox may have been able to write that.
    pub fn restore(&mut self) -> Result<()> {
        let make = || {
            let dir = remake_dir(&self.path, 0o700, self.owner)?;
            rustix::fs::mkdirat(&dir, "users", Mode::from(0o700))?;
            io::Result::Ok(dir)
        };
        let dir = make().step_with(|| format!("make the removed state directory {} again", self.path.display()))?;
        let new = Self::lock(self.path.clone(), dir, Duration::ZERO)?;
        self.ranges = std::mem::replace(self, new).ranges;
        // Files in grants can still belong to these ids.
        if let Ok(ranges) = &self.ranges {
            ranges.borrow().save(self.users.as_fd()).step("record the callers' ranges of ids")?;
        }
        tracing::warn!("the state directory {} was removed, and has been made again", self.path.display());
        Ok(())
    }

    /// Only a help to clients whose `XDG_RUNTIME_DIR` differs, so a full disk does not stop the daemon here.
    pub fn link_to(&self, socket: &Path) {
        let _ = rustix::fs::unlinkat(&self.dir, places::SOCKET_LINK, AtFlags::empty());
        let _ = rustix::fs::symlinkat(socket, &self.dir, places::SOCKET_LINK);
    }

    /// The caller's own directory, which the caller owns and can reach only through this descriptor.
    pub fn user_dir(&self, caller: &Caller) -> Result<OwnedFd> {
        let name = caller.uid.to_string();
        let open = || {
            match rustix::fs::mkdirat(&self.users, &name, Mode::from(0o700)) {
                Err(rustix::io::Errno::EXIST) => {}
                other => other?,
            }
            let dir = rustix::fs::openat(&self.users, &name, DIRECTORY, Mode::empty())?;
            if rustix::fs::fstat(&dir)?.st_uid != caller.uid {
                rustix::fs::fchown(&dir, Some(Uid::from_raw(caller.uid)), Some(Gid::from_raw(caller.gid)))?;
            }
            rustix::io::Result::Ok(dir)
        };
        open().step_with(|| format!("make the state directory of uid {}", caller.uid))
    }

    /// The first id of a user's range, as [`Allotted::allot`] gives it.
    pub fn id_range(&self, uid: u32, pool: u32) -> Result<Option<u32>> {
        let mut ranges = self.ranges.as_ref().map_err(Error::clone)?.borrow_mut();
        ranges.allot(self.users.as_fd(), uid, pool).step_with(|| format!("allot a range of ids to uid {uid}"))
    }

    /// A caller can become the ids of their range, and so could pass for that many callers.
    pub fn check_caller(&self, uid: u32) -> Result<()> {
        match self.ranges.as_ref().ok().and_then(|ranges| ranges.borrow().owner(uid)) {
            Some(owner) => Err(Error::denied(format!("uid {uid} is reserved for the sandboxes of uid {owner}"))),
            None => Ok(()),
        }
    }

    /// Whether `dir`, from [`Self::user_dir`], is still in its place.
    pub fn holds(&self, caller: &Caller, dir: &OwnedFd) -> bool {
        is_at(dir, &self.path.join(format!("users/{}", caller.uid)))
    }
}

fn step(path: &Path) -> String {
    format!("use the state directory {}", path.display())
}

fn in_use(users: &File) -> String {
    let holder = rustix::process::fcntl_getlk(users, &Flock::from(FlockType::WriteLock));
    match holder.ok().flatten().and_then(|lock| lock.pid) {
        Some(pid) => format!("another daemon uses it; stop that with `kill {pid}`, or name another with --state-dir"),
        None => "another daemon uses it; name another with --state-dir".to_owned(),
    }
}
