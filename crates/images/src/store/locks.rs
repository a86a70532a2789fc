//! Who is using what in the store. Each lock is one byte of the file `lock`, chosen by a hash of what it is for.
//!
//! They are open file description locks. Unlike `flock`, one descriptor holds any number, they can be taken on what
//! does not exist yet, and they can be tested without being taken.

use std::fs::File;
use std::io;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::Digest;

/// Dropping this releases them all. Two of these exclude each other, also within one process.
#[derive(Debug)]
pub struct Locks(File);

#[derive(Debug, Clone, Copy)]
pub enum Lock<'a> {
    /// For changing the index, and for deciding what is garbage.
    Store,
    /// Shared by the sandboxes that have the image.
    Record(&'a str),
    /// Shared by the additions that build on it.
    Layer(&'a str),
    Staging(&'a str),
    /// For adding the image with this id or source.
    Addition(&'a str),
}

impl Locks {
    /// With none taken yet. It fails with `NotFound` if there is no store.
    pub fn open(store: &Path) -> io::Result<Self> {
        File::options().read(true).write(true).create(true).truncate(false).open(store.join("lock")).map(Self)
    }

    /// Waits for [`Lock::Store`].
    pub fn of_store(store: &Path) -> io::Result<Self> {
        let locks = Self::open(store)?;
        loop {
            match fcntl(&locks.0, FcntlArg::F_OFD_SETLKW(&Lock::Store.range(libc::F_WRLCK))) {
                Err(Errno::EINTR) => {}
                other => return Ok(other.map(|_| locks)?),
            }
        }
    }

    /// False if somebody else has it in any way.
    pub fn try_own(&self, lock: Lock<'_>) -> io::Result<bool> {
        self.try_take(&lock.range(libc::F_WRLCK))
    }

    /// False if somebody else owns it.
    pub fn try_share(&self, lock: Lock<'_>) -> io::Result<bool> {
        self.try_take(&lock.range(libc::F_RDLCK))
    }

    /// Whether somebody else has it.
    pub fn is_taken(&self, lock: Lock<'_>) -> io::Result<bool> {
        let mut range = lock.range(libc::F_WRLCK);
        fcntl(&self.0, FcntlArg::F_OFD_GETLK(&mut range))?;
        Ok(libc::c_int::from(range.l_type) != libc::F_UNLCK)
    }

    fn try_take(&self, range: &libc::flock) -> io::Result<bool> {
        match fcntl(&self.0, FcntlArg::F_OFD_SETLK(range)) {
            Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
            other => Ok(other.map(|_| true)?),
        }
    }
}

impl Lock<'_> {
    fn range(self, kind: libc::c_int) -> libc::flock {
        let (family, name) = match self {
            Self::Store => (0, ""),
            Self::Record(name) => (1, name),
            Self::Layer(name) => (2, name),
            Self::Staging(name) => (3, name),
            Self::Addition(name) => (4, name),
        };
        let l_start = Digest::of(name).0[..7].iter().fold(family, |offset, byte| offset << 8 | i64::from(*byte));
        libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len: 1, l_pid: 0 }
    }
}
