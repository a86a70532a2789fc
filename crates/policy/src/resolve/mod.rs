//! Resolves a profile's paths on the host, and decides a sandbox's grants (paths that it sees) and covers (paths that
//! are hidden or kept read-only).

mod covers;
mod devices;
mod grants;
mod mounts;
mod repository;
mod search_path;
mod settings;
mod settled;
mod tools;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use sandbox_core::limits;
use sandbox_core::plan::{self, Identity, MountKind, is_reserved};
use sandboxd_protocol::spec::Home;
use sandboxd_protocol::{Error, Result};
use sandboxd_storage::caches::{Caches, Workspace};

use crate::context::Context;
use crate::environment::CallerEnv;
use crate::git::{ConfigCopy, Repository};
use crate::host_files;
use crate::paths::{self, Link, Opened};
use crate::profile::Profile;
use crate::settled::Settled;
use crate::system::OwnSystem;
use crate::view::{Grant, GrantKind, SystemKind, View};

#[derive(Default)]
pub struct Resolved {
    pub view: View,
    pub sources: Sources,
    /// The links on the way to the grants.
    pub links: Vec<Link>,
    /// Generated files, with their paths.
    pub files: Vec<(PathBuf, MountKind)>,
    /// Variables that hold the user's settings, or that say where a cache is.
    pub variables: BTreeMap<String, String>,
    /// The files that settings have brought in as they are, since nothing in them looks like a secret.
    pub shown_files: Vec<PathBuf>,
    pub warnings: Vec<String>,
    pub caches: Option<Caches>,
    /// The workspace that caches are kept for. `None` if none are kept.
    pub cache_owner: Option<Workspace>,
    pub repository: Repository,
    pub config_copies: Vec<ConfigCopy>,
    /// Whether git would sign commits outside, and does not inside.
    pub drops_signing: bool,
    /// What the profile's paths have led to.
    pub settled: Settled,
    /// Warnings about settled grants.
    pub left_out: Vec<String>,
    /// One for each of the view's `mounts`, with its source as the only grant.
    pub mounted: Vec<(View, Sources)>,
    /// The operating system's directories, whether or not they are shown.
    pub system_paths: Vec<PathBuf>,
}

/// The descriptors that the mounts are made from, by their paths.
#[derive(Default)]
pub struct Sources {
    pub host: BTreeMap<PathBuf, OwnedFd>,
    /// What earlier sandboxes wrote to each cache.
    pub kept: BTreeMap<PathBuf, OwnedFd>,
    pub devices: BTreeMap<PathBuf, OwnedFd>,
}

/// The workspace of a sandbox that was given none.
const PRIVATE_WORKSPACE: &str = "/workspace";

pub fn open_workspace(written: &str) -> Result<Opened> {
    if !written.starts_with('/') {
        return Err(Error::invalid(format!("the workspace {written} is not an absolute path")));
    }
    let failed = |cause| Error::io(format!("open the workspace {written}"), cause);
    let found = paths::open(Path::new(written)).map_err(failed)?;
    rustix::fs::statat(&found.fd, ".", rustix::fs::AtFlags::empty()).map_err(io::Error::from).map_err(failed)?;
    refuse_reserved(&found.path)?;
    Ok(found)
}

/// `settled` applies beside the profile.
pub fn resolve(
    profile: &Profile,
    settled: &Settled,
    workspace: Option<Opened>,
    caller: &CallerEnv,
    context: &Context,
    (identity, system): (Identity, Option<&OwnSystem>),
) -> Result<Resolved> {
    let top = workspace.as_ref().map_or_else(|| PRIVATE_WORKSPACE.into(), |found| found.path.clone());
    let view =
        View { workspace: top, home: caller.home.clone(), system: system.map(OwnSystem::kind), ..View::default() };
    let repository = workspace.as_ref().map(|found| Repository::of(&found.path)).unwrap_or_default();
    let has_workspace = workspace.is_some();
    let resolved = Resolved { view, repository, ..Resolved::default() };
    let mut resolver = Resolver { profile, settled, caller, closed: Vec::new(), resolved };

    resolver.check_optional_tools()?;
    resolver.grant_workspace(workspace)?;
    let mounts = resolver.open_mounts(system.and_then(OwnSystem::working_dir).filter(|_| !has_workspace))?;
    resolver.grant_named()?;
    resolver.grant_devices()?;
    resolver.grant_system()?;
    resolver.grant_private()?;
    let covers = resolver.wanted_covers(context)?;
    let mut copies = Vec::new();
    if profile.get(|file| file.filesystem.home) != Some(Home::Empty)
        && resolver.resolved.view.system != Some(SystemKind::Image)
    {
        if has_workspace {
            resolver.open_kept_caches();
        }
        resolver.grant_toolchains_and_caches()?;
        let prefixes = resolver.grant_search_paths(&covers);
        copies = resolver.read_settings(&covers, &prefixes)?;
    }
    resolver.cover_all(&covers, identity)?;
    resolver.guard_repository()?;
    resolver.cover_settled()?;
    resolver.place_settings(copies);
    resolver.check_opencode();
    resolver.drop_needless_file_grants();
    resolver.resolve_mounts(mounts, &covers, identity)?;
    // Laying mounts out takes time that grows with the square of their number.
    let view = &resolver.resolved.view;
    let mounted = view.covers.iter().filter(|cover| view.is_from_host(&cover.path));
    if view.grants.iter().filter(|grant| grant.kind.is_from_host()).count() > limits::GRANTS
        || mounted.map(|cover| &cover.path).collect::<BTreeSet<_>>().len() > limits::MOUNTS
    {
        return Err(plan::too_many_mounts());
    }
    Ok(resolver.resolved)
}

struct Resolver<'a> {
    profile: &'a Profile,
    settled: &'a Settled,
    caller: &'a CallerEnv,
    /// Directories that cannot be searched, and that have a settled read-only grant beneath them.
    closed: Vec<PathBuf>,
    resolved: Resolved,
}

impl Resolver<'_> {
    /// Opens an entry that is left out if it is missing, unreadable or not to be trusted.
    fn open_optional(&self, path: &Path) -> Result<Option<Opened>> {
        match paths::open(path) {
            Ok(found)
                if refuse_reserved(&found.path).is_ok()
                    && paths::untrusted_link(&self.resolved.view, &found.links).is_none() =>
            {
                Ok(Some(found))
            }
            Err(cause) if !is_absent(&cause) && cause.kind() != io::ErrorKind::PermissionDenied => {
                Err(Error::io(format!("open {}", path.display()), cause))
            }
            _ => Ok(None),
        }
    }

    fn is_in_copy(&self, path: &Path) -> bool {
        self.resolved.view.grants.iter().any(|grant| grant.kind == GrantKind::Copy && path.starts_with(&grant.path))
    }

    /// Whether there is a descriptor to spare for a grant that the caller did not ask for, and for a named home.
    fn has_room(&self) -> bool {
        let Sources { host, kept, devices } = &self.resolved.sources;
        host.len() + kept.len() + devices.len() + 1 < limits::GRANTS
    }

    fn expand(&self, written: &str) -> Result<Option<PathBuf>> {
        let problem = match written {
            "" => Some("is empty"),
            _ if written.contains('\0') => Some("holds a NUL character"),
            _ if written.starts_with('~') && written != "~" && !written.starts_with("~/") => {
                Some("names another user's home; write it in full")
            }
            _ => None,
        };
        let path = self.caller.expand(written, &self.resolved.view.workspace);
        let is_pattern = written.contains(['*', '?']) && !path.as_ref().is_some_and(|path| host_files::exists(path));
        match problem.or(is_pattern.then_some("is a pattern; name each file, or their directory")) {
            Some(problem) => {
                Err(self.profile.blame(written, Error::invalid(format!("the path `{written}` {problem}"))))
            }
            None => Ok(path),
        }
    }

    fn grant(&mut self, found: Opened, kind: GrantKind) {
        self.insert(found.path.clone(), kind);
        self.resolved.sources.host.insert(found.path, found.fd);
        self.resolved.links.extend(found.links);
    }

    fn insert(&mut self, path: PathBuf, kind: GrantKind) {
        let grants = &mut self.resolved.view.grants;
        match grants.binary_search_by(|grant| grant.path.cmp(&path)) {
            Ok(index) => grants[index].kind = grants[index].kind.max(kind),
            Err(index) => grants.insert(index, Grant { path, kind, is_system: false }),
        }
    }

    fn mark_system(&mut self, path: &Path) {
        self.resolved.system_paths.push(path.to_owned());
        self.resolved
            .view
            .grants
            .iter_mut()
            .filter(|grant| grant.path == path)
            .for_each(|grant| grant.is_system = true);
    }
}

fn refuse_reserved(path: &Path) -> Result<()> {
    if is_reserved(path) || path == Path::new("/run") {
        let path = path.display();
        return Err(Error::denied(format!(
            "{path} is the sandbox's own and cannot be granted; name a narrower path outside /proc, /sys and /dev"
        )));
    }
    Ok(())
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP))
}
