//! What a copy of the host's system shows of it.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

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
