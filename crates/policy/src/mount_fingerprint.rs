//! Identifies the host files that a plan mounts or mounts over. Equal fingerprints mean that a sandbox which was
//! started earlier has the mounts that a new one would get.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags};
use sandbox_core::plan::{Mount, MountKind};
use sandboxd_images::store::Stamp;
use sandboxd_storage::caches::Workspace;

use crate::stored::STATE;
use crate::{host_files, host_mounts};

/// The inode, its time of birth or of change, and its owner, group and mode.
type Identity = (u64, (i64, u32), [u32; 3]);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MountFingerprint {
    mount_changes: u64,
    /// Those that are mounted, and then those that are mounted over.
    files: Vec<Identity>,
    /// When the workspace's caches last changed. An overlay need not show a change to its lower layer.
    caches_changed: Option<(i64, i64)>,
    image: Option<Stamp>,
}

impl MountFingerprint {
    /// `None` if a file or the mount table cannot be inspected. `host_fds` are the descriptors of the mounts that come
    /// from the host, and `origins` has the host path of each mount.
    pub(crate) fn of(
        (mounts, origins): (&[Mount], &[PathBuf]),
        host_fds: &[OwnedFd],
        caches: Option<&Workspace>,
        image: Option<Stamp>,
    ) -> Option<Self> {
        let mount_changes = host_mounts::changes()?;
        let is_cover = |(mount, _): &(&Mount, _)| {
            use MountKind::{Hide, Pin, Protect, Redirect, Replace};
            matches!(mount.kind, Replace(_) | Redirect(_) | Pin | Protect | Hide)
        };
        let covered = mounts.iter().zip(origins).filter(is_cover).map(|(_, origin)| (CWD, origin.as_path()));
        let on_host = host_fds.iter().map(|source| (source.as_fd(), Path::new(""))).chain(covered);
        let slot = caches.and_then(|caches| host_files::symlink_metadata(&caches.slot(Path::new(STATE))).ok());
        let caches_changed = slot.map(|slot| (slot.ctime(), slot.ctime_nsec()));
        Some(Self { mount_changes, caches_changed, image, files: on_host.map(identify).collect::<Option<_>>()? })
    }

    /// Whether descriptors that were opened again are of the files that it was made with.
    pub(crate) fn has_sources(&self, host_fds: &[OwnedFd]) -> bool {
        host_fds.iter().zip(&self.files).all(|(fd, known)| identify((fd.as_fd(), Path::new(""))) == Some(*known))
    }

    pub(crate) fn has_image(&self, image: Stamp) -> bool {
        self.image == Some(image)
    }

    /// Whether nothing has been mounted or unmounted on the host since. It touches no filesystem.
    pub fn fits_the_mount_table(&self) -> bool {
        host_mounts::changes() == Some(self.mount_changes)
    }
}

fn identify((dir, path): (BorrowedFd<'_>, &Path)) -> Option<Identity> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
    let file = rustix::fs::statx(dir, path, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME).ok()?;
    // A new file can reuse the inode number of the one that it replaced. The birth time tells them apart, or
    // the change time where the filesystem records no birth.
    let has_birth = StatxFlags::from_bits_retain(file.stx_mask).contains(StatxFlags::BTIME);
    // Unlinking a name takes its cover off, and another hard link can then put the same file back.
    let is_covered_file = !path.as_os_str().is_empty() && u32::from(file.stx_mode) & libc::S_IFMT != libc::S_IFDIR;
    let time = if has_birth && !is_covered_file { file.stx_btime } else { file.stx_ctime };
    Some((file.stx_ino, (time.tv_sec, time.tv_nsec), [file.stx_uid, file.stx_gid, file.stx_mode.into()]))
}
