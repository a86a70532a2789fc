//! Decides how a running sandbox gets more paths.
//!
//! Its profile is resolved again with them, as for a new sandbox. Only the subtrees at the new paths are taken from the
//! result. `regions` says which those are and where Landlock lets them go, and `request` lists their mounts.

mod regions;
mod request;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandbox_core::limits;
use sandbox_core::plan::{Identity, Mount, MountKind, Plan, SHARED_DIR};
use sandboxd_protocol::spec::{Filesystem, NetworkMode};
use sandboxd_protocol::{Error, Result};

use self::regions::{Landlock, Regions};
pub use self::request::{Request, RootEntry};
use crate::context::Context;
use crate::environment::CallerEnv;
use crate::granted::{self, GrantedFile};
use crate::guard_check::{self, Guard};
use crate::layout;
use crate::paths::{self, Opened};
use crate::profile::Profile;
use crate::resolve::{self, Resolved};
use crate::secret_sources::Source;
use crate::settled::{NamedGrant, Settled};
use crate::stored::NamedHome;
use crate::view::{CoverKind, GrantKind, Rule, View};

/// The paths that a running sandbox has, and all that it takes to add to them.
#[derive(Debug, Clone)]
pub struct Paths {
    pub view: Arc<View>,
    /// As it was at the start, whatever has become of its files. Its `read` and `write` have moved to `settled`.
    profile: Profile,
    /// With the paths that were added.
    settled: Settled,
    secret_sources: Vec<Source>,
    /// Of its mounts, only the generated system files and the links to its trusted certificates.
    plan: Plan,
    landlock: Landlock,
    /// How many mounts have been added. None is ever removed.
    added_mounts: usize,
    /// Whether `view` may have mounts that the sandbox lacks.
    is_in_doubt: bool,
}

/// A change that is decided, and not yet made.
pub struct Widening {
    /// What the sandbox has afterwards.
    pub paths: Paths,
    /// The new grants.
    pub added: Vec<NamedGrant>,
    pub request: Request,
    /// They take the place of those whose path [is replaced](Self::replaces).
    pub granted: Vec<GrantedFile>,
    pub guards: Vec<Guard>,
    pub named_home: Option<NamedHome>,
    pub warnings: Vec<String>,
    regions: Regions,
}

/// A path that was asked for, and that the sandbox lacks.
struct Asked {
    /// Absolute, if it has links.
    alias: Option<PathBuf>,
    found: Opened,
    kind: GrantKind,
}

impl Paths {
    pub(crate) fn new(
        view: Arc<View>,
        plan: &Plan,
        profile: &Profile,
        settled: Settled,
        secret_sources: Vec<Source>,
    ) -> Self {
        let is_generated = |Mount { at, kind }: &&Mount| match kind {
            MountKind::Replace(_) => {
                !view.covers.iter().any(|it| it.kind == CoverKind::Filtered && it.path == at.as_path())
            }
            MountKind::Redirect(target) => target.as_path().starts_with(SHARED_DIR),
            _ => false,
        };
        let mounts = plan.mounts.iter().filter(is_generated).cloned().collect();
        let plan = Plan { mounts, workspace: plan.workspace.clone(), system: None, saved: Default::default(), ..*plan };
        let mut profile = profile.clone();
        (profile.own.filesystem.read, profile.own.filesystem.write) = Default::default();
        Self {
            landlock: Landlock::new(view.clone()),
            view,
            profile,
            settled,
            secret_sources,
            plan,
            added_mounts: 0,
            is_in_doubt: false,
        }
    }

    /// For a sandbox that may have only some of these. Checks take it to have them all, and it gets no more.
    pub fn in_doubt(&self) -> Self {
        Self { is_in_doubt: true, ..self.clone() }
    }

    /// `abi` is that of the Landlock which holds the sandbox. `None` if it has all of these paths. This blocks.
    pub fn widen(
        &self,
        (read, write): (&[String], &[String]),
        caller: &CallerEnv,
        context: &Context,
        abi: Option<u32>,
    ) -> Result<Option<Widening>> {
        if self.is_in_doubt && read.len() + write.len() > 0 {
            return Err(Error::conflict(
                "an earlier call added only some of its paths, so this sandbox can get no more; create one with them",
            ));
        }
        if self.view.is_fixed() && read.len() + write.len() > 0 {
            return Err(Error::unsupported(
                "a sandbox with an image, `root`, `mounts` or `workspace_at` can get more hosts, but no more paths; copy \
                files in with `sbx cp`, or create a sandbox with them",
            ));
        }
        let abi = abi.filter(|_| !self.plan.nested);
        let named = write.iter().map(|it| (it, GrantKind::Write)).chain(read.iter().map(|it| (it, GrantKind::Read)));
        let (mut profile, mut asked) = (self.profile.clone(), Vec::new());
        for (written, kind) in named {
            let path = caller.expand(written, &self.view.workspace).filter(|_| !written.is_empty());
            let opened = path.and_then(|path| Some((paths::open(&path).ok()?, path)));
            // Both are logged and stored as text.
            let opened = opened.filter(|(found, path)| found.path.to_str().is_some() && path.to_str().is_some());
            let Filesystem { read, write, .. } = &mut profile.own.filesystem;
            let list = if kind == GrantKind::Write { write } else { read };
            match opened {
                Some((found, path)) if self.has(&path, &found, kind, abi)? => {}
                Some((found, path)) => {
                    list.push(path.to_string_lossy().into_owned());
                    asked.push(Asked { alias: (!found.links.is_empty()).then_some(path), found, kind });
                }
                // The resolver says what is wrong with it.
                None => list.push(written.clone()),
            }
        }
        let Filesystem { read, write, .. } = &profile.own.filesystem;
        if read.is_empty() && write.is_empty() {
            return Ok(None);
        }
        let resolved = self.resolve(&profile, caller, context)?;
        if asked.len() != read.len() + write.len() {
            return Err(Error::conflict("a path changed on the host while it was opened, or is not UTF-8; try again"));
        }
        asked.iter().try_for_each(|asked| check_granted(&resolved.view, asked))?;
        self.lay_out(caller, asked, resolved, abi).map(Some)
    }

    /// Whether its network mode is all that keeps it from the hosts of its built-in profile.
    pub fn lacks_built_in_hosts(&self) -> bool {
        self.plan.network == NetworkMode::None && !self.profile.built_in.network.allow.is_empty()
    }

    /// A grant to read must not make a writable path read-only, as it does at the start.
    fn has(&self, written: &Path, found: &Opened, kind: GrantKind, abi: Option<u32>) -> Result<bool> {
        let (view, path) = (&self.view, &*found.path);
        let has_access = match (view.rule(path), kind) {
            (Rule::Grant(grant), GrantKind::Write) => {
                grant.kind.writes_through() && !self.landlock.shuts_socket(path, abi)
            }
            (_, GrantKind::Write) => false,
            // Root's own grant beneath a system directory is ID-mapped, and so shows more.
            (Rule::Grant(grant), _) if grant.kind == GrantKind::System && grant.path != path => {
                self.plan.identity != Identity::Reserved
            }
            (Rule::Cover(cover), _) if cover.kind.hides() || cover.kind == CoverKind::Filtered => false,
            (Rule::Grant(_) | Rule::Cover(_), _) => view.is_from_host(path),
            (Rule::Kernel | Rule::Nothing, _) => false,
        };
        let is_settled = self.settled.grants.iter().any(|it| it.alias.as_deref() == Some(written) && it.path == path);
        let has_links = is_settled || found.links.iter().all(|link| view.is_from_host(&link.at));
        if has_access && !has_links && view.grant(path).is_some_and(|grant| grant.kind.is_writable()) {
            let (written, path) = (written.display(), path.display());
            return Err(Error::invalid(format!("{written} leads to {path}, which the sandbox has; use that path")));
        }
        Ok(has_access && has_links)
    }

    fn resolve(&self, profile: &Profile, caller: &CallerEnv, context: &Context) -> Result<Resolved> {
        let top = &self.view.workspace;
        let workspace = self.view.is_from_host(top).then(|| resolve::open_workspace(&top.to_string_lossy()));
        let (workspace, identity) = (workspace.transpose()?, self.plan.identity);
        let resolved = resolve::resolve(profile, &self.settled, workspace, caller, context, (identity, None))?;
        if resolved.view.workspace != *top {
            return Err(Error::conflict(format!("the workspace {} now leads elsewhere; put it back", top.display())));
        }
        Ok(resolved)
    }

    fn lay_out(&self, caller: &CallerEnv, asked: Vec<Asked>, resolved: Resolved, abi: Option<u32>) -> Result<Widening> {
        let Resolved { mut view, sources, links, mut files, repository, .. } = resolved;
        let real = Vec::from_iter(asked.iter().map(|it| &*it.found.path));
        let regions = Regions::new(&self.view, &view, &real, &self.landlock, abi)?;
        let mut warnings = regions.warnings();
        protect_git_configs(&mut view, &mut files, &regions, &mut warnings);
        let named_home = NamedHome::of(&self.profile, &view, &mut files);
        let mut granted = granted::list(&view, &sources.host);
        let mut guards = guard_check::list(&view, &repository, &self.profile, caller);
        granted.retain(|file| regions.is_new(&file.path));
        guards.retain(|guard| regions.is_new(guard.subject()));
        let generated = self.plan.mounts.iter().map(|Mount { at, kind }| (at.as_path().to_owned(), kind.clone()));
        let is_writable = |path: &Path| view.grant(path).is_some_and(|grant| grant.kind.is_writable());
        files.extend(generated.filter(|(path, kind)| matches!(kind, MountKind::Replace(_)) || !is_writable(path)));
        let (mounts, fds) = layout::mounts(&view, sources, &links, files)?;

        let added = Vec::from_iter(asked.iter().map(|Asked { alias, found, kind }| NamedGrant {
            path: found.path.clone(),
            alias: alias.clone(),
            is_writable: *kind == GrantKind::Write,
        }));
        let links = Vec::from_iter(asked.iter().flat_map(|it| &it.found.links).map(|link| link.at.clone()));
        let files = lone_files(&view, asked, &regions, &mut warnings);
        let request = Request::new(&self.plan, (mounts, fds), files, &links, &regions, &self.view)?;
        let added_mounts = self.added_mounts + request.mounts();
        if added_mounts > limits::MOUNTS {
            return Err(Error::limit(format!(
                "at most {} mounts can be added to a running sandbox; create one with these paths",
                limits::MOUNTS
            )));
        }
        let (view, landlock) = (Arc::new(merge(&self.view, view, &regions)), self.landlock.after(&regions));
        self.secret_sources.iter().try_for_each(|source| source.check(&self.view, &view))?;
        let mut paths = Self { view, landlock, added_mounts, ..self.clone() };
        paths.settled.grants.extend(added.iter().cloned());
        Ok(Widening { paths, added, request, granted, guards, named_home, warnings, regions })
    }
}

impl Widening {
    /// Whether the sandbox gets a new mount at or above `path`, in place of what it had there.
    pub fn replaces(&self, path: &Path) -> bool {
        self.regions.is_new(path)
    }
}

/// At the start, `hide` and `protect` win over a grant in silence. Here that grant is all that was asked for.
fn check_granted(view: &View, Asked { found: Opened { path, .. }, kind, .. }: &Asked) -> Result<()> {
    let holds = match view.rule(path) {
        _ if path == Path::new("/") => return Err(regions::needs_restart(path, "it is the sandbox's own root")),
        Rule::Grant(grant) => grant.kind.is_writable() || (*kind == GrantKind::Read && grant.kind.is_from_host()),
        Rule::Cover(cover) => *kind == GrantKind::Read && !cover.kind.hides() && view.is_from_host(path),
        Rule::Kernel | Rule::Nothing => false,
    };
    if holds {
        return Ok(());
    }
    let why = view.explain(path);
    let error = Error::denied(format!("{} cannot be granted: {}", why.target, why.rule));
    Err(why.hint.into_iter().fold(error, Error::advise))
}

/// Only a sandbox that starts with a writable repository has a copy of its configuration that is kept in step.
fn protect_git_configs(
    view: &mut View,
    files: &mut Vec<(PathBuf, MountKind)>,
    regions: &Regions,
    warnings: &mut Vec<String>,
) {
    files.retain(|(_, kind)| !matches!(kind, MountKind::Redirect(_)));
    let configs = view.covers.iter_mut().filter(|it| it.kind == CoverKind::GitConfig && regions.is_new(&it.path));
    for (index, cover) in configs.enumerate() {
        cover.kind = CoverKind::DefaultProtect;
        if index == 0 {
            let path = cover.path.display();
            warnings.push(format!("{path} stays read-only; a sandbox that starts with this grant can change it"));
        }
    }
}

/// A new sandbox needs no mount for a writable file in a writable directory. A running one needs one over its guard.
fn lone_files(
    view: &View,
    asked: Vec<Asked>,
    regions: &Regions,
    warnings: &mut Vec<String>,
) -> BTreeMap<PathBuf, OwnedFd> {
    let is_lone = |path: &Path| regions.is_top(path) && view.grants.iter().all(|grant| grant.path != path);
    let lone = asked.into_iter().filter(|it| it.kind == GrantKind::Write && is_lone(&it.found.path));
    let lone = BTreeMap::from_iter(lone.map(|Asked { found, .. }| (found.path, found.fd)));
    warnings.extend(lone.keys().map(|path| {
        format!(
            "{} can be written in place, but not removed or replaced; a sandbox that starts with this grant can do both",
            path.display()
        )
    }));
    lone
}

/// The host may have changed anywhere since the start, and the sandbox follows it only in the new subtrees.
fn merge(old: &View, new: View, regions: &Regions) -> View {
    fn both<T: Clone>(old: &[T], new: Vec<T>, regions: &Regions, path: fn(&T) -> &Path) -> Vec<T> {
        let kept = old.iter().filter(|item| !regions.is_new(path(item))).cloned();
        kept.chain(new.into_iter().filter(|item| regions.is_new(path(item)))).collect()
    }
    let mut grants = both(&old.grants, new.grants, regions, |grant| &grant.path);
    grants.sort_by(|one, other| one.path.cmp(&other.path));
    View {
        grants,
        covers: both(&old.covers, new.covers, regions, |cover| &cover.path),
        pinned_links: both(&old.pinned_links, new.pinned_links, regions, |link| link),
        git_dirs: both(&old.git_dirs, new.git_dirs, regions, |dir| dir),
        git_files: both(&old.git_files, new.git_files, regions, |file| file),
        ..old.clone()
    }
}
