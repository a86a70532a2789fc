//! A read-only view of some of the host's system directories, as the base of a sandbox's own system.
//!
//! The root filesystem is ID-mapped, so that root's files are those of the sandbox's root. That alone would expose
//! root's private files. So the view is an overlay on it, mounted by a user who owns nothing there and has no capability
//! over files. The kernel reaches the layer with those rights, and only what anyone may read gets through.
//!
//! The overlay's other layer has one directory, which holds a redirect to each directory that is shown. The view is
//! that directory, so nothing else on the host has a path in it, now or later.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, XattrFlags};
use rustix::io::Errno;
use rustix::mount::OpenTreeFlags;
use rustix::thread::CapabilitySet;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, ErrorKind, Result};

use super::id_map::IdMap;
use super::mount_api::{self, READ_ONLY, attach_on_new_dir, make_dirs, make_path, open_path};
use super::rootfs;
use crate::confine::privileges;
use crate::plan::{Caller, InsidePath};
use crate::system::InsideIds;
use crate::{mount_table, sys};

/// Where [`mount`] puts the view, in its directory.
pub const VIEW: &str = "filtered/system";

const REDIRECTS: &str = "redirects/system";

/// The host's root filesystem alone, as a detached mount.
pub struct HostRoot {
    tree: OwnedFd,
    /// What the host's other mounts cover in the shown directories. It is to be hidden.
    pub covered: Vec<InsidePath>,
}

impl HostRoot {
    /// In the daemon's mount namespace.
    pub fn copy(shown: &[InsidePath], namespace: &IdMap) -> Result<Self> {
        let step = "copy the host's system";
        let root = open_path(CWD, "/").step(step)?;
        let points = mount_table::submounts(root.as_fd()).step(step)?;
        // This asks nothing of the host's files, so it tells the caller nothing about them.
        if let Some(dir) = shown.iter().find(|dir| points.iter().any(|point| dir.as_path().starts_with(point))) {
            return Err(unsupported(Error::unsupported(format!("{dir} is not on the host's root filesystem"))));
        }
        let is_shown = |point: &&_| shown.iter().any(|dir| Path::new(point).starts_with(dir.as_path()));
        let covered = points.iter().filter(is_shown).map(|point| InsidePath::new(point)).collect::<Result<_>>()?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
        let tree = rustix::mount::open_tree(&root, "", flags).step(step)?;
        sys::restrict_tree(tree.as_fd(), READ_ONLY, Some(namespace.as_fd()))
            .step("ID-map the host's root filesystem")
            .map_err(unsupported)?;
        Ok(Self { tree, covered })
    }

    /// Puts it and the redirects in `dir`, an empty tmpfs. `owner` is the sandbox's root.
    pub fn stage(&self, dir: BorrowedFd<'_>, shown: &[InsidePath], owner: &Caller) -> io::Result<()> {
        attach_on_new_dir(self.tree.as_fd(), dir, "host")?;
        make_dirs(dir, REDIRECTS)?;
        let top = open_path(dir, REDIRECTS)?;
        let mark = |dir: &OwnedFd, name, value: &[u8]| {
            let opened = rustix::fs::openat(dir, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::fs::fsetxattr(opened, name, value, XattrFlags::empty())
        };
        mark(&top, "trusted.overlay.opaque", b"y")?;
        for path in shown.iter().map(InsidePath::as_path) {
            let redirect = make_path(top.as_fd(), path)?;
            mark(&redirect, "trusted.overlay.redirect", path.as_os_str().as_bytes())?;
            // A merged directory has the owner of its top layer.
            let mut made = path.ancestors().filter_map(|part| part.strip_prefix("/").ok());
            made.try_for_each(|part| rootfs::give(top.as_fd(), Path::new(".").join(part), owner))?;
        }
        Ok(())
    }
}

/// Mounts the view in the `dir` that was staged. This process is no longer root afterwards, and has only `SYS_ADMIN`.
pub fn mount(dir: BorrowedFd<'_>, ids: &InsideIds) -> Result<()> {
    // No file on the ID-mapped mount can have this id.
    let (uid, gid) = ids.spare().ok_or(Errno::INVAL).step("copy the host's system")?;
    make_dirs(dir, "filtered").step("copy the host's system")?;
    privileges::become_user(&Caller { uid, gid, groups: Vec::new() })?;
    privileges::raise_only(CapabilitySet::SYS_ADMIN)?;
    let layers = format!("{0}/redirects:{0}/host", sys::fd_path(dir));
    let options = [("lowerdir", &*layers), ("redirect_dir", "follow"), ("metacopy", "off"), ("xino", "off")];
    let filtered = mount_api::new_mount("overlay", &options, READ_ONLY);
    let attached = filtered.and_then(|filtered| mount_api::attach(filtered.as_fd(), dir, "filtered"));
    attached.step("mount an overlay on the host's root filesystem").map_err(unsupported)
}

fn unsupported(error: Error) -> Error {
    Error { kind: ErrorKind::Unsupported, ..error }.advise("`--root` cannot copy this system; use `--image NAME`")
}
