//! Notices when the path of a grant no longer leads to what was mounted, as after `mv dir dir.old; mkdir dir`.
//!
//! A mount follows its file and not its name, so the sandbox would go on reading and writing the old one.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;

use crate::view::View;

/// The workspace, or another path that the caller named.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GrantedFile {
    pub path: PathBuf,
    /// No other file can get this number while the sandbox's mount holds the inode.
    id: FileId,
}

/// The device's two numbers, and the inode.
type FileId = (u32, u32, u64);

pub(crate) fn list(view: &View, sources: &BTreeMap<PathBuf, OwnedFd>) -> Vec<GrantedFile> {
    let named = view.grants.iter().filter(|grant| grant.kind.is_named() && !grant.is_system);
    let granted = |path: &PathBuf| Some(GrantedFile { path: path.clone(), id: file_id(sources.get(path)?).ok()? });
    named.filter_map(|grant| granted(&grant.path)).collect()
}

impl GrantedFile {
    /// Whether the kernel's caches show it to be in its place. This never waits for a filesystem.
    pub fn is_surely_in_place(&self) -> bool {
        self.look(ResolveFlags::CACHED) == Ok(self.id)
    }

    /// Whether its path now leads to another file or to none. This can block.
    pub fn is_replaced(&self) -> bool {
        match self.look(ResolveFlags::empty()) {
            Ok(id) => id != self.id,
            Err(cause) => matches!(cause, Errno::NOENT | Errno::NOTDIR | Errno::LOOP),
        }
    }

    fn look(&self, how: ResolveFlags) -> rustix::io::Result<FileId> {
        file_id(rustix::fs::openat2(CWD, &self.path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), how)?)
    }
}

fn file_id(file: impl AsFd) -> rustix::io::Result<FileId> {
    let found = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::INO)?;
    Ok((found.stx_dev_major, found.stx_dev_minor, found.stx_ino))
}
