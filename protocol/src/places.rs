//! Where daemons listen and keep their state, which clients and daemons must agree on.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub const SYSTEM_SOCKET: &str = "/run/sandboxd/api.sock";
pub const SYSTEM_STATE_DIR: &str = "/var/lib/sandboxd";

/// In a state directory, a link to the socket of the daemon that uses it.
pub const SOCKET_LINK: &str = "socket";

/// Where a login's `XDG_RUNTIME_DIR` usually is, under its uid.
const LOGIN_RUNTIME_DIRS: &str = "/run/user";
const SOCKET: &str = "api.sock";

/// The socket of a user's own daemon. Its directory must be that user's alone.
pub fn user_socket(uid: u32) -> PathBuf {
    user_runtime_dir(uid).join(SOCKET)
}

/// Where a client looks for a user's own daemon, in order.
pub fn user_sockets(uid: u32) -> Vec<PathBuf> {
    let earlier = earlier_runtime_dir(uid).map(|dir| dir.join(SOCKET));
    [user_socket(uid)].into_iter().chain(earlier).chain([user_state_dir(uid).join(SOCKET_LINK)]).collect()
}

/// The state of a user's own daemon.
pub fn user_state_dir(uid: u32) -> PathBuf {
    let in_home = || Some(own_dir("HOME", uid)?.join(".local/state"));
    let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let without_home = || earlier_runtime_dir(uid).unwrap_or_else(|| user_runtime_dir(uid)).join("state");
    chosen.or_else(in_home).map_or_else(without_home, |dir| dir.join("sandboxd"))
}

/// `XDG_RUNTIME_DIR`, or what it is in the user's logins. MCP clients and cron do not pass the variable on.
pub fn xdg_runtime_dir(uid: u32) -> Option<PathBuf> {
    let usual = || Some(Path::new(LOGIN_RUNTIME_DIRS).join(uid.to_string())).filter(|dir| is_own(dir.metadata(), uid));
    own_dir("XDG_RUNTIME_DIR", uid).or_else(usual)
}

fn user_runtime_dir(uid: u32) -> PathBuf {
    xdg_runtime_dir(uid).map_or_else(|| in_tmp(uid), |dir| dir.join("sandboxd"))
}

/// That of a daemon which was started without the variable while the user had no login. Anyone could have made it.
fn earlier_runtime_dir(uid: u32) -> Option<PathBuf> {
    let is_closed = |dir: &Path| dir.symlink_metadata().is_ok_and(|it| it.mode() & 0o022 == 0 && is_own(Ok(it), uid));
    Some(in_tmp(uid)).filter(|dir| own_dir("XDG_RUNTIME_DIR", uid).is_none() && is_closed(dir))
}

fn in_tmp(uid: u32) -> PathBuf {
    format!("/tmp/sandboxd-{uid}").into()
}

/// After `su` or `sudo -E`, a variable can still name another user's directory.
fn own_dir(variable: &str, uid: u32) -> Option<PathBuf> {
    Some(PathBuf::from(std::env::var_os(variable)?)).filter(|dir| dir.is_absolute() && is_own(dir.metadata(), uid))
}

fn is_own(metadata: io::Result<Metadata>, uid: u32) -> bool {
    metadata.is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == uid)
}
