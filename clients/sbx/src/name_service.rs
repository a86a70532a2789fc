//! Looks up users and hosts as other programs do, through the system's `getent`.
//!
//! The C library is linked into `sbx`. Its own functions for this would load the system's modules, which fit only the
//! system's version of it.

use std::ffi::OsStr;
use std::io;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

/// The caller's own `PATH` may have a directory of the workspace in it.
const SYSTEM_PATH: &str = "/usr/bin:/bin:/run/current-system/sw/bin";

pub struct User {
    pub uid: u32,
    pub home: PathBuf,
}

pub fn user_by_id(uid: u32) -> Option<User> {
    user(2, &uid.to_string())
}

pub fn user_by_name(name: &str) -> Option<User> {
    user(0, name)
}

/// In the order in which they are to be tried.
pub fn addresses(host: &str) -> io::Result<Vec<IpAddr>> {
    let table = String::from_utf8(getent("ahosts", host)?).unwrap_or_default();
    let mut found = Vec::from_iter(table.lines().filter_map(|line| line.split_whitespace().next()?.parse().ok()));
    found.dedup();
    Ok(found)
}

/// A start under `sudo` looks the workspace's owner up, so it starts no program for a user of this machine.
fn user(column: usize, key: &str) -> Option<User> {
    let find = |table: Vec<u8>| {
        let mut rows = table.split(|byte| *byte == b'\n').map(|line| Vec::from_iter(line.split(|byte| *byte == b':')));
        let row = rows.find(|row| row.get(column) == Some(&key.as_bytes()))?;
        Some(User { uid: str::from_utf8(row.get(2)?).ok()?.parse().ok()?, home: OsStr::from_bytes(row.get(5)?).into() })
    };
    find(std::fs::read("/etc/passwd").unwrap_or_default()).or_else(|| find(getent("passwd", key).ok()?))
}

fn getent(database: &str, key: &str) -> io::Result<Vec<u8>> {
    let mut command = Command::new("getent");
    command.env("PATH", SYSTEM_PATH).args(["--", database, key]).stderr(Stdio::null());
    let failed = |cause| io::Error::other(format!("run getent from {SYSTEM_PATH} to look {key} up: {cause}"));
    command.output().map(|output| output.stdout).map_err(failed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[allow(clippy::disallowed_methods)]
    fn users_and_hosts_are_those_of_the_c_library() {
        let root = nix::unistd::User::from_uid(0.into()).unwrap().unwrap();
        assert_eq!(user_by_id(0).unwrap().home, root.dir);
        assert_eq!(user_by_name(&root.name).unwrap().uid, 0);
        assert!(getent("passwd", "0").unwrap().starts_with(root.name.as_bytes()));
        assert!(user_by_name("--help").is_none());
        let local = addresses("localhost").unwrap();
        assert!(!local.is_empty() && local.iter().all(IpAddr::is_loopback), "{local:?}");
    }
}
