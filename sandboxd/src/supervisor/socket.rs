//! The listening socket. It gets its name only once it has its owner and mode and is listening, and gets it back if
//! that is removed.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use rustix::fs::{AtFlags, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use rustix::net::SocketFlags;
use sandbox_core::sys::{SingleThreaded, Untrusted};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use super::own_paths::{is_at, open_dir, remake_dir};
use super::state::State;
use crate::config::Config;

/// The longest path that fits a socket address.
const PATH_BYTES: usize = 107;

pub struct Listener {
    bound: Bound,
    /// It has no link in it.
    pub path: PathBuf,
    /// Who owned its directory at the start.
    dir_owner: u32,
}

struct Bound {
    /// Closing it closes the connections that are queued on it.
    socket: Untrusted,
    dir: File,
    /// The socket's file. Holding it keeps another file from getting its inode number.
    file: OwnedFd,
    /// Its name before it is ready, and while the daemon is deciding to leave.
    unlisted: String,
}

impl Listener {
    pub fn bind(alone: SingleThreaded, config: &Config, state: &State) -> Result<Self> {
        let step = || format!("listen on {}", config.socket.display());
        let parts = config.socket.parent().zip(config.socket.file_name());
        let Some((dir, name)) = parts.filter(|_| config.socket.as_os_str().len() <= PATH_BYTES) else {
            return Err(Error::invalid(format!(
                "{}: a socket needs a file's path of at most {PATH_BYTES} bytes",
                step()
            )));
        };
        rustix::process::umask(Mode::from(0o022));
        DirBuilder::new().recursive(true).mode(dir_mode(config)).create(dir).step_with(step)?;
        let dir = dir.canonicalize().step_with(step)?;
        let path = dir.join(name);
        if path.symlink_metadata().is_ok_and(|metadata| !metadata.file_type().is_socket()) {
            return Err(Error::conflict(format!("{}: that is a file, not a socket; name another path", step())));
        }
        if UnixStream::connect(&config.socket).is_ok() {
            return Err(Error::conflict(format!("{}: a daemon answers there already", step())));
        }

        let dir = open_dir(&dir).step_with(step)?;
        let (dir_owner, bound) =
            (dir.metadata().step_with(step)?.uid(), bind_unlisted(alone, dir, config).step_with(step)?);
        state.link_to(&path);
        rustix::fs::renameat(&bound.dir, &bound.unlisted, &bound.dir, name).step_with(step)?;
        Ok(Self { bound, path, dir_owner })
    }

    /// Whether its path still leads to it.
    pub fn is_in_place(&self) -> bool {
        is_at(&self.bound.file, &self.path)
    }

    /// Listens at its path again, unless something else is there.
    pub fn restore(&mut self, alone: SingleThreaded, config: &Config) -> io::Result<()> {
        let (dir, name) = self.path.parent().zip(self.path.file_name()).ok_or(Errno::INVAL)?;
        if self.path.symlink_metadata().is_ok() {
            return Err(Errno::EXIST.into());
        }
        let dir = remake_dir(dir, dir_mode(config), self.dir_owner)?;
        let bound = bind_unlisted(alone, dir, config)?;
        rustix::fs::renameat_with(&bound.dir, &bound.unlisted, &bound.dir, name, RenameFlags::NOREPLACE)
            .inspect_err(|_| _ = rustix::fs::unlinkat(&bound.dir, &bound.unlisted, AtFlags::empty()))?;
        self.bound = bound;
        Ok(())
    }

    pub fn accept(&self) -> Option<UnixStream> {
        match rustix::io::retry_on_intr(|| rustix::net::accept_with(self, SocketFlags::CLOEXEC)) {
            Ok(client) => Some(client.into()),
            Err(Errno::AGAIN) => None,
            Err(cause) => {
                // Out of descriptors, the connection stays queued and would wake the supervisor again at once.
                tracing::warn!("{}", Error::io("accept a connection", cause));
                std::thread::sleep(super::limits::RETRY * 10);
                None
            }
        }
    }

    /// Takes the socket's name away, unless a client got in first: then that client is returned.
    pub fn close_unless_called(&self) -> Option<UnixStream> {
        let (Bound { dir, unlisted, .. }, name) = (&self.bound, self.path.file_name()?);
        self.is_in_place().then(|| rustix::fs::renameat(dir, name, dir, unlisted).ok())??;
        let client = self.accept()?;
        // If this fails, the socket counts as removed.
        let _ = rustix::fs::renameat(dir, unlisted, dir, name);
        Some(client)
    }

    /// Another daemon's socket at the same path is left alone.
    pub fn withdraw(&self) {
        let name = self.path.file_name().filter(|_| self.is_in_place());
        let _ = rustix::fs::unlinkat(&self.bound.dir, name.unwrap_or(self.bound.unlisted.as_ref()), AtFlags::empty());
    }
}

fn dir_mode(config: &Config) -> u32 {
    if config.socket_mode & 0o077 == 0 { 0o700 } else { 0o755 }
}

/// Binds by a relative name, which fits a socket address however long the directory's path is.
fn bind_unlisted(alone: SingleThreaded, dir: File, config: &Config) -> io::Result<Bound> {
    let unlisted = format!(".sandboxd-{}", uuid::Uuid::new_v4().simple());
    rustix::process::fchdir(&dir)?;
    // The mode comes from the umask, since a later `chmod` would follow a link planted in a shared directory.
    rustix::process::umask(Mode::from(!config.socket_mode & 0o777));
    let socket = UnixListener::bind(&unlisted).map(|socket| Untrusted::new(alone, socket));
    rustix::process::umask(Mode::from(0o022));
    std::env::set_current_dir("/")?;
    let socket = socket?;
    let file = rustix::fs::openat(&dir, &unlisted, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    if let Some(group) = config.socket_group {
        rustix::fs::chownat(&file, "", None, Some(rustix::fs::Gid::from_raw(group)), AtFlags::EMPTY_PATH)?;
    }
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok(Bound { socket, dir, file, unlisted })
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bound.socket.as_fd()
    }
}
