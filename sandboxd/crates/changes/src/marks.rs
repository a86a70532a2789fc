//! The extended attributes by which an overlay says how its upper directory relates to the lower.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::fgetxattr;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::path::RelPath;

/// The marks on one directory or regular file of the upper directory.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marks {
    /// `overlay.opaque` is `y`: the directory hides the lower one.
    pub opaque: bool,
    /// `overlay.redirect`: the lower directory that this one was renamed from.
    pub redirect: Option<Vec<u8>>,
    /// `overlay.origin` exists, even empty: it was copied up, so the host once had it.
    pub origin: bool,
}

impl Marks {
    /// The host's directory that shows through the upper one called `name`, given the one that shows in its parent.
    pub(crate) fn lower(&self, parent: Option<&RelPath>, name: &[u8]) -> Option<RelPath> {
        let sibling = |name| parent.map(|parent| parent.join(name));
        match self.redirect.as_deref() {
            _ if self.opaque => None,
            None => sibling(name),
            Some(absolute @ [b'/', ..]) => RelPath::parse(absolute),
            Some(name) => RelPath::parse(name).and_then(|_| sibling(name)).filter(|_| !name.contains(&b'/')),
        }
    }
}

/// Returns the marks of each descriptor, in order. They are open for reading, and there are at most
/// [`MARKS_BATCH`](crate::limits::MARKS_BATCH).
pub type ReadMarks<'a> = dyn Fn(&[BorrowedFd<'_>]) -> io::Result<Vec<Marks>> + 'a;

/// For an overlay mounted with `userxattr`, which follows no redirect.
pub fn user_marks(files: &[BorrowedFd<'_>]) -> io::Result<Vec<Marks>> {
    files.iter().map(|file| Ok(Marks { redirect: None, ..read(*file, "user")? })).collect()
}

/// For an overlay mounted by root. Without `CAP_SYS_ADMIN` the kernel reports every mark as absent.
pub fn trusted_marks(files: &[BorrowedFd<'_>]) -> io::Result<Vec<Marks>> {
    files.iter().map(|file| read(*file, "trusted")).collect()
}

fn read(file: BorrowedFd<'_>, namespace: &str) -> io::Result<Marks> {
    let mut buffer = [0; 4096];
    let mut get = |name| match fgetxattr(file, format!("{namespace}.overlay.{name}"), &mut buffer) {
        Ok(length) => Ok(Some(buffer[..length].to_vec())),
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        Err(errno) => Err(errno),
    };
    Ok(Marks {
        opaque: get("opaque")?.is_some_and(|value| value == b"y"),
        redirect: get("redirect")?,
        origin: get("origin")?.is_some(),
    })
}
