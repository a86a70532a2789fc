//! Confines a store helper: a child of the supervisor that works on one directory of layers or changes for a worker,
//! which cannot touch files that belong to the other users of a system.
//!
//! It is root of a user namespace with the caller's [ids](InsideIds), and that directory is its `/`. So no link
//! and no `..` leads out of it. One that copies between directories has them as descriptors, and Landlock holds it to those.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sched::CloneFlags;
use rustix::fs::CWD;
use rustix::thread::CapabilitySet;
use sandboxd_ipc::Channel;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::spec::Need;
use serde::{Deserialize, Serialize};

use crate::confine::landlock::{self, Rights};
use crate::confine::privileges;
use crate::confine::seccomp::{self, Filter};
use crate::launcher::mount_api::open_path;
use crate::launcher::system_overlay::{self, open_layer};
use crate::launcher::{Host, IdMap};
use crate::plan::{Caller, Privilege};
use crate::sys;
use crate::system::{Durability, InsideIds};

/// The worker's end of a new store helper's channel. It sends the root with a directory, and hears whether the helper is
/// confined. The socket then carries the helper's own messages.
pub type Handshake = Channel<Root, Result<()>>;

/// What becomes the helper's `/`. Its root user must be able to search the directory that comes with this.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Root {
    /// That directory.
    Directory,
    /// An overlay of directories beneath it, as a system's is. The first of `lowers` is on top, and there is at least
    /// one. `changes` belongs to the helper's root user, and gets `upper` and `work`. Nothing is synced.
    Overlay { lowers: Vec<String>, changes: String },
    /// The first of several directories, all of which it may read and write. It gets them again with its request.
    Trees,
}

/// What it takes to set any owner and mode, and to read and delete whatever has them.
const CAPABILITIES: CapabilitySet =
    CapabilitySet::CHOWN.union(CapabilitySet::DAC_OVERRIDE).union(CapabilitySet::FOWNER).union(CapabilitySet::FSETID);

/// The first half, before anything is read from the worker. This process is then root inside, and nothing outside.
pub(crate) fn enter_namespace(host: &Host, ids: &InsideIds) -> Result<()> {
    let namespace = open_path(CWD, "/proc")
        .and_then(|proc| IdMap::inside(host.alone, proc.as_fd(), ids, host.namespace_owner(ids)));
    let namespace = namespace.step("make a user namespace")?;
    if host.privilege == Privilege::Privileged {
        privileges::become_user(&Caller { uid: ids.root.0, gid: ids.root.1, groups: Vec::new() })?;
        privileges::raise_only(CapabilitySet::SYS_ADMIN)?;
    }
    namespace.become_root()
}

/// The second half. Returns the channel's socket.
pub(crate) fn confine(socket: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let channel = Channel::<Result<()>, Root>::from(socket.try_clone_to_owned()?);
    let (root, mut fds) = channel.receive()?.ok_or(io::ErrorKind::UnexpectedEof)?;
    let mut confine = || {
        let others = fds.split_off(fds.len().min(1));
        enter(&root, fds.pop()).step("enter the store")?;
        let (others, rights) =
            if matches!(root, Root::Trees) { (others, Rights::Layers) } else { (Vec::new(), Rights::Data) };
        privileges::empty_bounding_set()?;
        privileges::drop_capabilities(CAPABILITIES)?;
        // On a kernel without Landlock, a sandbox runs only if its profile allows that.
        if let Some(abi) = landlock::usable_abi(Need::Optional)? {
            let trees = others.into_iter().chain([open_path(CWD, "/").step("open the store")?]);
            landlock::restrict(abi, trees.map(|tree| (tree, rights)))?;
        }
        seccomp::load(Filter::Store)
    };
    let result = confine();
    channel.send(&result, &[])?;
    result.map(|()| channel.into()).map_err(io::Error::other)
}

/// No descriptor of a directory outside is left afterwards.
fn enter(root: &Root, dir: Option<OwnedFd>) -> io::Result<()> {
    rustix::process::fchdir(dir.ok_or(rustix::io::Errno::BADF)?)?;
    if let Root::Overlay { lowers, changes } = root {
        // The current directory moves along, and no mount propagates out of a user namespace.
        nix::sched::unshare(CloneFlags::CLONE_NEWNS)?;
        let top = open_path(CWD, ".")?;
        let lowers = lowers.iter().map(|path| open_layer(top.as_fd(), path)).collect::<io::Result<Vec<_>>>()?;
        system_overlay::mount(&lowers, open_layer(top.as_fd(), changes)?.as_fd(), Durability::Volatile)?;
        rustix::process::chdir(format!("{}/{changes}", sys::fd_path(top.as_fd())))?;
    }
    Ok(rustix::process::chroot(".")?)
}
