//! The listening socket. It gets its name only once it has its owner and mode and is listening.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result, places};

use super::startup::State;
use crate::config::Config;

/// The longest path that fits a socket address.
const PATH_BYTES: usize = 107;

pub struct Listener {
    socket: UnixListener,
    pub path: PathBuf,
    /// Its name before it is ready, and while the daemon is deciding to leave.
    unlisted: PathBuf,
    is_listed: bool,
}

impl Listener {
    pub fn bind(config: &Config, state: &State) -> Result<Self> {
        let step = || format!("listen on {}", config.socket.display());
        let parts = config.socket.parent().zip(config.socket.file_name());
        let Some((dir, name)) = parts.filter(|_| config.socket.as_os_str().len() <= PATH_BYTES) else {
            return Err(Error::invalid(format!(
                "{}: a socket needs a file's path of at most {PATH_BYTES} bytes",
                step()
            )));
        };
        rustix::process::umask(Mode::from(0o022));
        let dir_mode = if config.socket_mode & 0o077 == 0 { 0o700 } else { 0o755 };
        DirBuilder::new().recursive(true).mode(dir_mode).create(dir).step_with(step)?;
        let dir = dir.canonicalize().step_with(step)?;
        let path = dir.join(name);
        if path.symlink_metadata().is_ok_and(|metadata| !metadata.file_type().is_socket()) {
            return Err(Error::conflict(format!("{}: that is a file, not a socket; name another path", step())));
        }
        if UnixStream::connect(&config.socket).is_ok() {
            return Err(Error::conflict(format!("{}: a daemon answers there already", step())));
        }

        let unlisted = format!(".sandboxd-{}", uuid::Uuid::new_v4().simple());
        let socket = bind_unlisted(&dir, &unlisted, config).step_with(step)?;
        let listener = Self { socket, path, unlisted: dir.join(unlisted), is_listed: true };
        let link = state.path.join(places::SOCKET_LINK);
        // Only a help to clients whose XDG_RUNTIME_DIR differs, so a full disk does not stop the daemon here.
        let _ = fs::remove_file(&link);
        let _ = std::os::unix::fs::symlink(&listener.path, link);
        fs::rename(&listener.unlisted, &listener.path).step_with(step)?;
        Ok(listener)
    }

    pub fn accept(&self) -> Option<UnixStream> {
        match self.socket.accept() {
            Ok((client, _)) => Some(client),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => None,
            Err(cause) => {
                // Out of descriptors, the connection stays queued and would wake the supervisor again at once.
                tracing::warn!("{}", Error::io("accept a connection", cause));
                std::thread::sleep(super::RETRY * 10);
                None
            }
        }
    }

    /// Takes the socket's name away, unless a client got in first: then that client is returned.
    pub fn close_unless_called(&mut self) -> Option<UnixStream> {
        self.is_listed = false;
        fs::rename(&self.path, &self.unlisted).ok()?;
        let client = self.accept()?;
        self.is_listed = fs::rename(&self.unlisted, &self.path).is_ok();
        Some(client)
    }

    pub fn withdraw(&self) {
        let _ = fs::remove_file(if self.is_listed { &self.path } else { &self.unlisted });
    }
}

/// Binds by a relative name, which fits a socket address however long `dir` is.
fn bind_unlisted(dir: &Path, name: &str, config: &Config) -> io::Result<UnixListener> {
    std::env::set_current_dir(dir)?;
    // The mode comes from the umask, since a later `chmod` would follow a link planted in a shared directory.
    rustix::process::umask(Mode::from(!config.socket_mode & 0o777));
    let socket = UnixListener::bind(name);
    rustix::process::umask(Mode::from(0o022));
    let socket = socket?;
    if config.socket_group.is_some() {
        std::os::unix::fs::lchown(name, None, config.socket_group)?;
    }
    std::env::set_current_dir("/")?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
