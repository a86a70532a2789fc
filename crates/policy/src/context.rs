//! What a worker knows of its caller and its daemon, which no spec can change.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nix::unistd::{Gid, Group, Uid, User};
use sandbox_core::plan::{Caller, Privilege};
use sandbox_core::system::InsideIds;
use sandboxd_protocol::Result;

#[derive(Debug, Clone)]
pub struct Context {
    pub caller: Caller,
    pub account: Account,
    pub privilege: Privilege,
    pub reserved_id: u32,
    /// Those of the caller's own systems, or why it can have none.
    pub ids: Result<InsideIds>,
    /// The daemon's socket and state directory.
    pub daemon_paths: Vec<PathBuf>,
    /// The environment that is assumed for a client that sends none.
    pub default_env: BTreeMap<String, String>,
}

/// The name of a user or group that the host has no name for.
pub(crate) const UNLISTED: &str = "sandbox";

/// A user, as the host's name service knows it.
#[derive(Debug, Clone)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub name: String,
    pub group: String,
    pub home: Option<PathBuf>,
}

impl Account {
    /// With no `gid`, the user's own, or else the same number as the uid.
    pub fn of(uid: u32, gid: Option<u32>) -> Self {
        let user = User::from_uid(Uid::from_raw(uid)).ok().flatten();
        let gid = gid.or(user.as_ref().map(|user| user.gid.as_raw())).unwrap_or(uid);
        let group = Group::from_gid(Gid::from_raw(gid)).ok().flatten();
        let unlisted = Self::unlisted(uid, gid);
        Self {
            group: group.map_or(unlisted.group, |group| group.name),
            home: user.as_ref().map(|user| user.dir.clone()),
            name: user.map_or(unlisted.name, |user| user.name),
            ..unlisted
        }
    }

    /// That of a sandbox's own system.
    pub(crate) fn root() -> Self {
        Self { uid: 0, gid: 0, name: "root".to_owned(), group: "root".to_owned(), home: None }
    }

    pub(crate) fn unlisted(uid: u32, gid: u32) -> Self {
        Self { uid, gid, name: UNLISTED.to_owned(), group: UNLISTED.to_owned(), home: None }
    }
}
