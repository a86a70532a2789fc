//! Where daemons listen and keep their state, which clients and daemons must agree on.

use std::path::PathBuf;

pub const SYSTEM_SOCKET: &str = "/run/sandboxd/api.sock";
pub const SYSTEM_STATE_DIR: &str = "/var/lib/sandboxd";

/// In a state directory, a link to the socket of the daemon that uses it.
pub const SOCKET_LINK: &str = "socket";

/// The socket of a user's own daemon. Its directory must be that user's alone.
pub fn user_socket(uid: u32) -> PathBuf {
    user_runtime_dir(uid).join("api.sock")
}

/// The state of a user's own daemon.
pub fn user_state_dir(uid: u32) -> PathBuf {
    let in_home = || Some(own_dir("HOME", uid)?.join(".local/state"));
    let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    chosen.or_else(in_home).map_or_else(|| user_runtime_dir(uid).join("state"), |dir| dir.join("sandboxd"))
}

fn user_runtime_dir(uid: u32) -> PathBuf {
    own_dir("XDG_RUNTIME_DIR", uid).map_or_else(|| format!("/tmp/sandboxd-{uid}").into(), |dir| dir.join("sandboxd"))
}

/// After `su` or `sudo -E`, a variable can still name another user's directory.
fn own_dir(variable: &str, uid: u32) -> Option<PathBuf> {
    use std::os::unix::fs::MetadataExt;
    let dir = PathBuf::from(std::env::var_os(variable)?);
    (dir.is_absolute() && dir.metadata().ok()?.uid() == uid).then_some(dir)
}
