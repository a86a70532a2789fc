//! What the supervisor sets up once, for all of its children.

use std::os::fd::OwnedFd;

use rustix::process::Rlimit;
use sandboxd_protocol::Error;

use super::id_map::IdMap;
use crate::plan::{Caller, Failure, Identity, Privilege};
use crate::sys::SingleThreaded;
use crate::system::InsideIds;

/// What every launcher of one daemon shares.
pub struct Host {
    pub alone: SingleThreaded,
    pub privilege: Privilege,
    /// The uid and gid of root's commands.
    pub reserved_id: u32,
    /// For a rootless daemon, [`InsideIds::range`].
    pub own_range: Option<(u32, u32)>,
    /// Maps root's files to the reserved id. Other owners' maps are made when needed.
    pub root_map: Option<IdMap>,
    /// The mount namespace that each launcher copies, from [`super::mount_template::make`].
    pub template: Option<std::fs::File>,
    /// A pidfd of the supervisor.
    pub supervisor: OwnedFd,
    /// The descriptor limit of commands.
    pub descriptor_limit: Rlimit,
    /// From [`super::executable::restart_read_only`].
    pub read_only_executable: Result<(), Error>,
}

impl Host {
    /// Who is to make the user namespace of a system, if not this process.
    ///
    /// The kernel also charges what is used in it, such as inotify watches, to its maker, so that must not be root. And its
    /// maker has every capability in it, so that must not be the caller.
    pub(crate) fn namespace_owner(&self, ids: &InsideIds) -> Option<Caller> {
        let (uid, gid) = ids.spare().unwrap_or((self.reserved_id, self.reserved_id));
        (self.privilege == Privilege::Privileged).then_some(Caller { uid, gid, groups: Vec::new() })
    }

    /// Whom a plan's commands run as. [`crate::plan::Plan::check`] says whether `caller` may ask for that.
    pub(super) fn user(&self, caller: &Caller, identity: Identity) -> Result<Caller, Failure> {
        let plain = |uid, gid| Caller { uid, gid, groups: Vec::new() };
        match (identity, self.privilege) {
            (Identity::Caller, _) => Ok(caller.clone()),
            (Identity::Root, _) => Ok(plain(0, 0)),
            (Identity::Reserved, Privilege::Privileged) => Ok(plain(self.reserved_id, self.reserved_id)),
            (Identity::User { uid, gid }, Privilege::Privileged) => Ok(plain(uid, gid)),
            (Identity::Reserved, Privilege::Rootless) => {
                Err(Failure::Unmappable(Error::unsupported("the daemon lacks CAP_SYS_ADMIN")))
            }
            (Identity::User { .. }, Privilege::Rootless) => {
                Err(Error::unsupported("`user` needs a daemon with CAP_SYS_ADMIN").into())
            }
        }
    }

    /// Whom a caller's helpers run as: the caller, but for root. A rootless daemon has only its own id.
    pub fn helper_user(&self, caller: &Caller) -> Caller {
        match (caller.uid, self.privilege) {
            (0, Privilege::Privileged) => Caller { uid: self.reserved_id, gid: self.reserved_id, groups: Vec::new() },
            _ => caller.clone(),
        }
    }
}
