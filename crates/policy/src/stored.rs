//! What of a sandbox lasts in the state directory: its workspace's caches and its named home.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use sandbox_core::plan::{MountKind, Plan, is_within};
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::values::Size;
use sandboxd_storage::caches::{self, Workspace, Written};
use sandboxd_storage::homes::{self, Home};

use crate::environment::CallerEnv;
use crate::guard_check::Guard;
use crate::profile::Profile;
use crate::view::{GrantKind, View};
use crate::{paths, scratch};

/// The user's state directory is the worker's current one.
pub const STATE: &str = ".";

/// Where a sandbox's writes to its caches go, and what may be kept of them.
#[derive(Debug, Clone)]
pub struct CacheWrites {
    workspace: Workspace,
    written: Vec<Written>,
    room: u64,
}

/// A named home that has yet to be opened.
#[derive(Debug, Clone)]
pub struct NamedHome {
    name: String,
    settings: Vec<(PathBuf, String)>,
    at: PathBuf,
    /// The grants that are mounted in it, from its top.
    grants: Vec<PathBuf>,
}

pub(crate) fn cache_room(profile: &Profile) -> u64 {
    let bytes = |size: Size| size.bytes(sandbox_core::sys::total_memory());
    let room = profile.get(|file| file.limits.caches).map_or(0, bytes);
    profile.get(|file| file.limits.disk).map_or(room, |disk| bytes(disk).min(room))
}

impl CacheWrites {
    /// `None` unless the sandbox changes its workspace directly. Any other is expected to leave nothing behind.
    pub(crate) fn of(
        workspace: Workspace,
        profile: &Profile,
        caller: &CallerEnv,
        view: &View,
        plan: &Plan,
    ) -> Option<Self> {
        view.grant(&view.workspace).filter(|grant| grant.kind.writes_through())?;
        // A login inside may put a token where the host has its own.
        let hidden = profile.list(|file| &file.filesystem.hide).filter_map(|it| caller.expand(it, &view.workspace));
        let others = hidden.chain(plan.mounts.iter().map(|mount| mount.at.as_path().to_owned())).collect::<Vec<_>>();
        let caches = view.grants.iter().filter(|grant| grant.kind.is_cache());
        let written = caches.filter_map(|grant| {
            let skipped = others.iter().filter(|path| is_within(path, &grant.path) && **path != grant.path).cloned();
            Some(Written {
                at: grant.path.clone(),
                upper: scratch::place(plan, &grant.path)?,
                skipped: skipped.collect(),
                shows_host: grant.kind == GrantKind::Cache,
            })
        });
        Some(Self { workspace, written: written.collect(), room: cache_room(profile) })
    }

    /// Leaves out a mount point or a link that was made after the start.
    pub fn skip(&mut self, path: &Path) {
        let around =
            self.written.iter_mut().filter(|written| path.parent().is_some_and(|it| it.starts_with(&written.at)));
        around.for_each(|written| written.skipped.push(path.to_owned()));
    }

    /// Whether it is plain that nothing was written. This never waits for a disk.
    pub fn is_empty(&self, scratch: BorrowedFd<'_>) -> bool {
        self.written.iter().all(|Written { at, upper, skipped, .. }| has_only_skipped(scratch, upper, at, skipped))
    }

    /// This blocks. No command may be left running.
    pub fn keep(&self, scratch: BorrowedFd<'_>) -> Result<()> {
        caches::keep(Path::new(STATE), &self.workspace, scratch, &self.written, self.room)
    }
}

/// Whether `upper`, which holds the writes to `at`, has nothing but `skipped` paths, such as mount points, and the
/// directories that lead to them.
fn has_only_skipped(scratch: BorrowedFd<'_>, upper: &Path, at: &Path, skipped: &[PathBuf]) -> bool {
    let is_skipped = |name: PathBuf| {
        let path = at.join(&name);
        skipped.contains(&path)
            || skipped.iter().any(|it| it.starts_with(&path))
                && has_only_skipped(scratch, &upper.join(name), &path, skipped)
    };
    match paths::open_beneath(scratch, upper, OFlags::RDONLY | OFlags::DIRECTORY) {
        Ok(dir) => scratch::names(dir).all(is_skipped),
        Err(cause) => cause == rustix::io::Errno::NOENT,
    }
}

impl NamedHome {
    /// Takes the files that belong in it out of `files`, as they must not replace what commands have made of them.
    pub(crate) fn of(profile: &Profile, view: &View, files: &mut Vec<(PathBuf, MountKind)>) -> Option<Self> {
        let name = profile.get(|file| file.filesystem.named_home.clone())?;
        let is_in_it = |path: &Path| view.grant(path).is_some_and(|grant| grant.kind == GrantKind::NamedHome);
        let settings = files.extract_if(.., |(path, _)| is_in_it(path)).filter_map(|(path, kind)| {
            let MountKind::Seed(content) = kind else { return None };
            Some((path.strip_prefix(&view.home).ok()?.to_owned(), String::from_utf8_lossy(&content).into_owned()))
        });
        let grants = view.grants.iter().filter(|it| it.kind.is_named() && it.path.parent().is_some_and(is_in_it));
        let grants = grants.filter_map(|grant| Some(grant.path.strip_prefix(&view.home).ok()?.to_owned())).collect();
        Some(Self { name, settings: settings.collect(), at: view.home.clone(), grants })
    }

    /// For a sandbox that has been launched, since that makes the mount points. This blocks.
    pub fn guards(&self) -> Vec<Guard> {
        let top = homes::path(Path::new(STATE), &self.name);
        self.grants.iter().map(|grant| Guard::mount_point(top.join(grant), self.at.join(grant))).collect()
    }

    /// Makes it if need be. Returns it with its descriptor and the place of that among the plan's. This blocks.
    pub fn open(&self, plan: &Plan) -> Result<(Home, usize, OwnedFd)> {
        let home = Home::open(Path::new(STATE), &self.name, &self.settings)?;
        let before = plan.mounts.iter().take_while(|mount| mount.kind != MountKind::NamedHome);
        let source = home.dir.try_clone().step("open the named home")?;
        Ok((home, before.map(|mount| mount.kind.descriptors()).sum(), source))
    }
}
