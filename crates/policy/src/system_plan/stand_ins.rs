//! What stands in, in a copy of the host's system, for what only root may read and for what is left out.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use sandbox_core::plan::InsidePath;
use sandbox_core::system::GeneratedKind;
use sandboxd_protocol::Result;

use super::files::Files;
use crate::view::{GrantKind, View};
use crate::{host_files, paths};

/// Empty in the copy, where the host has them.
const SKELETON: [&str; 19] = [
    "/boot",
    "/home",
    "/media",
    "/mnt",
    "/root",
    "/srv",
    "/var",
    "/var/backups",
    "/var/cache",
    "/var/cache/ldconfig",
    "/var/cache/man",
    "/var/cache/pacman/pkg",
    "/var/lib",
    "/var/local",
    "/var/log",
    "/var/log/apt",
    "/var/mail",
    "/var/opt",
    "/var/spool",
];

/// Files and directories that only root may read, and that programs stop at. The copy has empty ones.
const PRIVATE: [&str; 18] = [
    "/etc/.pwd.lock",
    "/etc/apt/auth.conf",
    "/etc/apt/auth.conf.d",
    "/etc/group-",
    "/etc/gshadow-",
    "/etc/passwd-",
    "/etc/security/opasswd",
    "/etc/shadow-",
    "/etc/ssl/private",
    "/var/cache/apt/archives/lock",
    "/var/cache/apt/archives/partial",
    "/var/cache/debconf/passwords.dat",
    "/var/lib/apt/daily_lock",
    "/var/lib/apt/lists/lock",
    "/var/lib/apt/lists/partial",
    "/var/lib/dpkg/lock",
    "/var/lib/dpkg/lock-frontend",
    "/var/lib/dpkg/triggers/Lock",
];

const SUDOERS: &str = "root ALL=(ALL:ALL) ALL\n%sudo ALL=(ALL:ALL) ALL\n#includedir /etc/sudoers.d\n";

/// Adds the stand-ins to `files`, and returns the directories that are shown.
pub(super) fn complete(view: &View, files: &mut Files) -> Result<Vec<InsidePath>> {
    let is_copied = |path: &Path| view.grant(path).is_some_and(|grant| grant.kind == GrantKind::SystemCopy);
    let on_host = |path: &'static str| {
        let is_plain = paths::resolve_existing_part(Path::new(path)) == Path::new(path);
        host_files::symlink_metadata(Path::new(path)).ok().filter(|_| is_plain).map(|found| (path, found))
    };
    // Where the workspace is shown at another path, its own must not show it without its covers.
    let unseen = view.grants.iter().filter(|grant| grant.kind.is_named() && grant.path == view.workspace);
    files.hidden.extend(unseen.map(|grant| grant.path.clone()).filter(|path| path.parent().is_some_and(is_copied)));
    let is_wanted = |files: &Files, path: &str| !files.hidden.iter().any(|hidden| Path::new(path).starts_with(hidden));

    for (path, found) in SKELETON.into_iter().filter_map(on_host).filter(|(_, found)| found.is_dir()) {
        if !is_copied(Path::new(path)) && is_wanted(files, path) {
            files.generated.entry(path.into()).or_insert(GeneratedKind::Directory { mode: found.mode() });
        }
    }
    files.link("/var/lock", "../run/lock");
    let private = |path| on_host(path).filter(|(_, found)| found.mode() & 0o004 == 0 && is_copied(Path::new(path)));
    for (path, found) in PRIVATE.into_iter().filter_map(private) {
        match found.is_dir() {
            _ if !is_wanted(files, path) => {}
            true => files.replace_directory(Path::new(path), found.mode()),
            false => files.write(path, found.mode(), String::new()),
        }
    }
    // Anyone may list it on some systems, and nobody but root may read what is in it.
    if let Some((path, found)) = on_host("/etc/sudoers.d").filter(|(path, _)| is_wanted(files, path)) {
        files.replace_directory(Path::new(path), found.mode());
    }
    // Nobody has a password.
    let names = |table: &str| host_files::read_text(Path::new(table)).unwrap_or_default();
    let entries = |table, rest: &str| {
        String::from_iter(names(table).lines().filter_map(|line| Some(format!("{}:{rest}\n", line.split_once(':')?.0))))
    };
    for (path, mode, text) in [
        ("/etc/shadow", 0o640, entries("/etc/passwd", "*:1::::::")),
        ("/etc/gshadow", 0o640, entries("/etc/group", "*::")),
        ("/etc/sudoers", 0o440, SUDOERS.to_owned()),
    ] {
        private(path).into_iter().for_each(|_| files.write(path, mode, text.clone()));
    }
    let shown = view.grants.iter().filter(|grant| grant.kind == GrantKind::SystemCopy);
    shown.map(|grant| InsidePath::new(&grant.path)).collect()
}
