//! What a copy of the host's system shows of it, and what stands in for the files that only root may read.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandbox_core::plan::InsidePath;
use sandbox_core::system::GeneratedKind;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use super::Files;
use crate::view::{GrantKind, View};
use crate::{host_files, paths};

/// Shown beside `filesystem.system`: what package managers and their scripts keep.
pub(crate) const PACKAGE_STATE: [&str; 13] = [
    "/var/cache/apt",
    "/var/cache/debconf",
    "/var/cache/dnf",
    "/var/cache/libdnf5",
    "/var/cache/zypp",
    "/var/lib/apt",
    "/var/lib/dnf",
    "/var/lib/pacman",
    "/var/lib/pam",
    "/var/lib/systemd/deb-systemd-helper-enabled",
    "/var/lib/ucf",
    "/var/lib/xml-core",
    "/var/lib/zypp",
];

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

/// One of them changes whenever a package is installed or removed.
const PACKAGE_DATABASES: [&str; 4] =
    ["/var/lib/dpkg/status", "/var/lib/rpm/rpmdb.sqlite", "/var/lib/rpm/Packages.db", "/var/lib/pacman/local"];

/// When the host's packages last changed, in nanoseconds since 1970. This blocks.
pub fn packages_changed() -> Option<u64> {
    let found = PACKAGE_DATABASES.iter().filter_map(|path| host_files::metadata(Path::new(path)).ok());
    found
        .filter_map(|found| found.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok())
        .max()?
        .as_nanos()
        .try_into()
        .ok()
}

/// The mount points that are directly on the host's root filesystem. What is mounted there cannot be copied.
pub(crate) fn other_mounts() -> Result<Vec<PathBuf>> {
    let list = || sandbox_core::mount_table::submounts(paths::open_dir(Path::new("/"))?.as_fd());
    list().step("list the host's mounts")
}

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
