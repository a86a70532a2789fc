//! Reads the extended attributes in which an overlay records how its upper directory relates to the lower one.
//!
//! It is here because those of an overlay that root mounted can be read only with `CAP_SYS_ADMIN`.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::fgetxattr;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// The attributes of one directory or regular file of the upper directory.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OverlayXattrs {
    /// `overlay.opaque` is `y`: the directory hides the lower one.
    pub opaque: bool,
    /// `overlay.redirect`: the lower directory that this one was renamed from.
    pub redirect: Option<Vec<u8>>,
    /// `overlay.origin` exists, even empty: it was copied up, so the host once had it.
    pub origin: bool,
}

/// For an overlay mounted with `userxattr`, which follows no redirect.
pub fn user_xattrs(files: &[BorrowedFd<'_>]) -> io::Result<Vec<OverlayXattrs>> {
    files.iter().map(|file| Ok(OverlayXattrs { redirect: None, ..read(*file, "user")? })).collect()
}

/// For an overlay mounted by root. Without `CAP_SYS_ADMIN` the kernel reports every attribute as absent.
pub fn trusted_xattrs(files: &[BorrowedFd<'_>]) -> io::Result<Vec<OverlayXattrs>> {
    files.iter().map(|file| read(*file, "trusted")).collect()
}

fn read(file: BorrowedFd<'_>, namespace: &str) -> io::Result<OverlayXattrs> {
    let mut buffer = [0; 4096];
    let mut get = |name| match fgetxattr(file, format!("{namespace}.overlay.{name}"), &mut buffer) {
        Ok(length) => Ok(Some(buffer[..length].to_vec())),
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        Err(errno) => Err(errno),
    };
    Ok(OverlayXattrs {
        opaque: get("opaque")?.is_some_and(|value| value == b"y"),
        redirect: get("redirect")?,
        origin: get("origin")?.is_some(),
    })
}
