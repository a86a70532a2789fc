//! Resolves a profile's paths on the host, and decides a sandbox's grants (paths that it sees) and covers (paths that
//! are hidden or kept read-only).

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandbox_core::limits;
use sandbox_core::plan::{self, Identity, is_reserved};
use sandboxd_protocol::spec::{Home, WorkspaceAccess};
use sandboxd_protocol::{Error, Result};

use crate::context::Context;
use crate::environment::CallerEnv;
use crate::paths::{self, Link, Opened};
use crate::profile::Profile;
use crate::view::{Cover, CoverKind, Grant, GrantKind, View};
use crate::{git, root_only};

pub struct Resolved {
    pub view: View,
    /// The descriptor of each grant that comes from the host.
    pub host_fds: BTreeMap<PathBuf, OwnedFd>,
    /// The links on the way to the grants and covers.
    pub links: Vec<Link>,
}

/// The workspace of a sandbox that was given none.
const PRIVATE_WORKSPACE: &str = "/workspace";

const PRIVATE: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// System directories that no profile shows by default.
const OTHER_SYSTEM: [&str; 2] = ["/var", "/boot"];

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

pub fn resolve(
    profile: &Profile,
    workspace: Option<Opened>,
    caller: &CallerEnv,
    context: &Context,
    identity: Identity,
) -> Result<Resolved> {
    let top = workspace.as_ref().map_or_else(|| PRIVATE_WORKSPACE.into(), |found| found.path.clone());
    let view = View { workspace: top, home: caller.home.clone(), ..View::default() };
    let resolved = Resolved { view, host_fds: BTreeMap::new(), links: Vec::new() };
    let mut resolver = Resolver { profile, caller, resolved };
    let gitfile = workspace.as_ref().map(|found| git::read_gitfile(&found.path)).unwrap_or_default();

    resolver.grant_workspace(workspace, gitfile.repository.as_deref())?;
    resolver.grant_named()?;
    resolver.grant_system()?;
    resolver.grant_private();
    if profile.get(|file| file.filesystem.home) != Some(Home::Empty) {
        resolver.grant_toolchains()?;
    }

    let (built_in, own) = (&profile.built_in.filesystem, &profile.own.filesystem);
    for path in &context.daemon_paths {
        resolver.cover(path, CoverKind::Daemon)?;
    }
    let lists = [
        (&own.hide, CoverKind::Hide),
        (&built_in.hide, CoverKind::DefaultHide),
        (&own.protect, CoverKind::Protect),
        (&built_in.protect, CoverKind::DefaultProtect),
    ];
    for (list, kind) in lists {
        for written in list {
            if let Some(path) = resolver.expand(written)? {
                resolver.cover(&path, kind).map_err(|error| profile.blame(written, error))?;
            }
        }
    }
    for path in &gitfile.protect {
        resolver.cover(path, CoverKind::DefaultProtect)?;
    }
    if identity == Identity::Root {
        for path in root_only::find(&resolver.resolved.view) {
            resolver.cover(&path, CoverKind::RootOnly)?;
        }
    }
    resolver.drop_needless_file_grants();
    // Laying mounts out takes time that grows with the square of their number.
    let View { grants, covers, .. } = &resolver.resolved.view;
    let from_host = grants.iter().filter(|grant| grant.kind != GrantKind::Private);
    let mounted = covers.iter().filter(|cover| resolver.resolved.view.is_from_host(&cover.path));
    if from_host.count() > limits::GRANTS
        || mounted.map(|cover| &cover.path).collect::<BTreeSet<_>>().len() > limits::MOUNTS
    {
        return Err(plan::too_many_mounts());
    }
    Ok(resolver.resolved)
}

struct Resolver<'a> {
    profile: &'a Profile,
    caller: &'a CallerEnv,
    resolved: Resolved,
}

impl Resolver<'_> {
    fn grant_workspace(&mut self, workspace: Option<Opened>, repository: Option<&Path>) -> Result<()> {
        let is_copy = self.profile.get(|file| file.filesystem.copy_on_write) == Some(true);
        let Some(workspace) = workspace else {
            if is_copy {
                return Err(Error::invalid("copy-on-write needs a workspace to copy; name one with `--workspace DIR`"));
            }
            self.insert(PRIVATE_WORKSPACE.into(), GrantKind::Private);
            return Ok(());
        };
        let kind = match self.profile.get(|file| file.filesystem.workspace_access) {
            Some(WorkspaceAccess::Write) if is_copy => GrantKind::Copy,
            Some(WorkspaceAccess::Write) => GrantKind::Workspace,
            _ if is_copy => {
                return Err(Error::invalid("a read-only workspace has no use for copy-on-write; choose one"));
            }
            _ => GrantKind::ReadOnlyWorkspace,
        };
        self.grant(workspace, kind);
        if let Some(dir) = repository {
            let found = paths::open(dir).map_err(|cause| Error::io(format!("open {}", dir.display()), cause))?;
            if found.links.is_empty() {
                // The repository is outside the copy, and the host's must not change.
                self.grant(found, if is_copy { GrantKind::Read } else { kind });
            }
        }
        Ok(())
    }

    fn grant_named(&mut self) -> Result<()> {
        let profile = self.profile;
        let writes = profile.list(|file| &file.filesystem.write).map(|written| (written, GrantKind::Write));
        let reads = profile.list(|file| &file.filesystem.read).map(|written| (written, GrantKind::Read));
        let (mut followed, mut distinct, mut of_root) = (Vec::new(), BTreeSet::new(), None);
        for (written, kind) in writes.chain(reads) {
            let found = self.open_named(written).map_err(|error| profile.blame(written, error))?;
            if kind == GrantKind::Write && self.is_in_copy(&found.path) {
                let problem =
                    format!("the grant {written} is inside a copy-on-write workspace, whose host copy must not change");
                return Err(profile.blame(written, Error::invalid(problem).advise("leave it out")));
            }
            distinct.insert(found.path.clone());
            // A file in a writable directory may yet turn out to need no mount, so the exact check is the plan's.
            if distinct.len() > limits::MOUNTS {
                return Err(plan::too_many_mounts());
            }
            followed.push((written, found.path.clone(), found.links.clone()));
            if found.path == Path::new("/") {
                of_root = of_root.max(Some(kind));
            } else {
                refuse_reserved(&found.path).map_err(|error| profile.blame(written, error))?;
                self.grant(found, kind);
            }
        }
        // A grant of `/` comes last, so that a grant of one of its entries wins over it.
        of_root.into_iter().for_each(|kind| self.grant_root(kind));
        for (written, path, links) in followed {
            if let Some(link) = self.untrusted_link(&links) {
                return Err(Error::denied(format!(
                    "the grant {written} goes through the link {}, which a command could have made; \
                    if you mean {}, grant that path",
                    link.at.display(),
                    path.display()
                )));
            }
        }
        Ok(())
    }

    fn open_named(&self, written: &str) -> Result<Opened> {
        let unset = || Error::invalid(format!("the variable in the grant {written} is not set to an absolute path"));
        let path = self.expand(written)?.ok_or_else(unset)?;
        paths::open(&path).map_err(|cause| {
            Error::io(format!("grant {}", path.display()), cause).advise("a grant must exist and be yours to open")
        })
    }

    /// The rootfs is the sandbox's own, so a grant of `/` becomes a grant of each top-level entry that is not private.
    fn grant_root(&mut self, kind: GrantKind) {
        for entry in Path::new("/").read_dir().into_iter().flatten().flatten() {
            if let Ok(found) = paths::open(&entry.path())
                && refuse_reserved(&found.path).is_ok()
                && !PRIVATE.iter().any(|private| found.path == Path::new(private))
                && found.path != self.caller.home
            {
                let path = found.path.clone();
                if self.resolved.view.grants.iter().any(|grant| grant.path == path) {
                    self.resolved.links.extend(found.links);
                    continue;
                }
                self.grant(found, kind);
                self.mark_system(&path);
            }
        }
    }

    fn grant_system(&mut self) -> Result<()> {
        for written in self.profile.list(|file| &file.filesystem.system) {
            let Some(found) = self.open_optional(written)? else { continue };
            let path = found.path.clone();
            if self.resolved.view.is_from_host(&path) {
                self.resolved.links.extend(found.links);
            } else {
                self.grant(found, GrantKind::System);
            }
            self.mark_system(&path);
        }
        OTHER_SYSTEM.iter().for_each(|path| self.mark_system(Path::new(path)));
        Ok(())
    }

    fn grant_private(&mut self) {
        let home = &self.caller.home;
        let home_is_named =
            self.resolved.view.grant(home).is_some_and(|grant| grant.kind.is_named() && !grant.is_system);
        for path in PRIVATE.iter().map(PathBuf::from).chain((!home_is_named).then(|| home.clone())) {
            // Inside a host directory there must be a real directory to mount on.
            if !self.resolved.view.is_from_host(&path) || paths::open(&path).is_ok_and(|found| found.links.is_empty()) {
                self.insert(path, GrantKind::Private);
            }
        }
    }

    fn grant_toolchains(&mut self) -> Result<()> {
        let profile = self.profile;
        let toolchains =
            profile.list(|file| &file.filesystem.toolchains).map(|written| (written, GrantKind::Toolchain));
        let caches = profile.list(|file| &file.filesystem.caches).map(|written| (written, GrantKind::Cache));
        for (written, kind) in toolchains.chain(caches) {
            let Some(found) = self.open_optional(written)? else { continue };
            let shown =
                self.resolved.view.grant(&found.path).map(|grant| grant.kind).filter(|by| *by != GrantKind::Private);
            if self.caller.home.starts_with(&found.path) {
                continue;
            } else if shown.is_some_and(|by| by.is_named() || kind == GrantKind::Toolchain) {
                self.resolved.links.extend(found.links);
            } else {
                self.grant(found, kind);
            }
        }
        Ok(())
    }

    /// Opens an entry that is left out if it is missing, unreadable or not to be trusted.
    fn open_optional(&self, written: &str) -> Result<Option<Opened>> {
        let Some(path) = self.expand(written)? else { return Ok(None) };
        match paths::open(&path) {
            Ok(found) if refuse_reserved(&found.path).is_ok() && self.untrusted_link(&found.links).is_none() => {
                Ok(Some(found))
            }
            Err(cause) if !is_absent(&cause) && cause.kind() != io::ErrorKind::PermissionDenied => {
                Err(Error::io(format!("open {}", path.display()), cause))
            }
            _ => Ok(None),
        }
    }

    /// The first of `links` that a command, now or in an earlier sandbox, could have made.
    fn untrusted_link<'l>(&self, links: &'l [Link]) -> Option<&'l Link> {
        let view = &self.resolved.view;
        let is_system = |link: &Link| view.grant(&link.at).is_some_and(|grant| grant.is_system);
        links.iter().find(|link| {
            link.at.starts_with(&view.workspace) || (view.has_writable_parent(&link.at) && !is_system(link))
        })
    }

    fn cover(&mut self, path: &Path, kind: CoverKind) -> Result<()> {
        let found = match paths::open(path) {
            Ok(found) => found,
            // The daemon will create this path again, and it would then be visible: only a path that exists can be
            // covered.
            Err(cause) if is_absent(&cause) && kind == CoverKind::Daemon && self.resolved.view.is_from_host(path) => {
                return Err(Error::busy(format!(
                    "the daemon's own {} was removed, and cannot be hidden until it is back; \
                    end your sandboxes and connect again, or grant nothing above it",
                    path.display()
                )));
            }
            Err(cause) if is_absent(&cause) => return Ok(()),
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied && !self.could_unlock(path) => return Ok(()),
            Err(cause) => {
                let error = Error::io(format!("open {} to guard it", path.display()), cause);
                return Err(error.advise("make its directory searchable"));
            }
        };
        // In a copy-on-write workspace these paths stay writable. The review of the changes flags them as sensitive.
        if kind == CoverKind::DefaultProtect && self.is_in_copy(&found.path) {
            return Ok(());
        }
        let view = &mut self.resolved.view;
        let at = view.grants.iter().find(|grant| grant.path == found.path).map(|grant| grant.kind);
        let inside = |grant: &Grant| grant.path.starts_with(&found.path);
        let writable = view.grant(&found.path).into_iter().chain(view.grants.iter().filter(|grant| inside(grant)));
        match (kind, at) {
            (CoverKind::DefaultProtect, Some(GrantKind::Write)) => return Ok(()),
            (CoverKind::DefaultHide, Some(GrantKind::Read | GrantKind::Write)) => return Ok(()),
            // A built-in `protect` entry does not apply to a workspace that happens to lie inside it.
            (CoverKind::DefaultProtect, _) if view.workspace.starts_with(&found.path) => return Ok(()),
            _ if !kind.hides() && !writable.into_iter().any(|grant| grant.kind.is_writable()) => return Ok(()),
            _ if refuse_reserved(&found.path).is_err() => return Ok(()),
            _ => {}
        }
        if kind.hides() && (kind != CoverKind::DefaultHide || view.is_from_host(&found.path)) {
            let lost = view.grants.iter().filter(|grant| inside(grant) && grant.kind.is_named());
            if let Some(grant) = lost.into_iter().find(|grant| kind != CoverKind::Hide || grant.path == view.workspace)
            {
                let cover = View { covers: vec![Cover { path: found.path, kind }], ..View::default() };
                let why = cover.explain(&grant.path);
                let error = Error::denied(format!("{} cannot be granted: {}", why.target, why.rule));
                return Err(why.hint.into_iter().fold(error, Error::advise));
            }
            let is_shown = view.is_from_host(&found.path);
            let stays = |grant: &Grant| {
                !inside(grant) || (!is_shown && grant.kind == GrantKind::Private) || grant.path == found.path
            };
            view.grants.retain(stays);
        }
        view.covers.push(Cover { path: found.path, kind });
        self.resolved.links.extend(found.links.into_iter().filter(|link| view.is_from_host(&link.at)));
        Ok(())
    }

    fn is_in_copy(&self, path: &Path) -> bool {
        self.resolved.view.grants.iter().any(|grant| grant.kind == GrantKind::Copy && path.starts_with(&grant.path))
    }

    /// A writable file in a writable directory needs no mount, and with one no program could rename a file over it.
    fn drop_needless_file_grants(&mut self) {
        let Resolved { view, host_fds, .. } = &mut self.resolved;
        let is_file =
            |fd: &OwnedFd| rustix::fs::fstat(fd).is_ok_and(|stat| stat.st_mode & libc::S_IFMT == libc::S_IFREG);
        let needless = host_fds.extract_if(.., |path, fd| {
            view.grant(path).is_some_and(|grant| grant.kind == GrantKind::Write)
                && view.has_writable_parent(path)
                && is_file(fd)
        });
        let needless: Vec<PathBuf> = needless.map(|(path, _)| path).collect();
        view.grants.retain(|grant| !needless.contains(&grant.path));
    }

    /// Whether a command could reach a path that the caller cannot, by changing the mode of the directory in its way.
    fn could_unlock(&self, path: &Path) -> bool {
        let path = paths::resolve_existing_part(path);
        let barrier = path.ancestors().find_map(|dir| Some((dir, dir.metadata().ok()?)));
        barrier.is_some_and(|(dir, metadata)| {
            metadata.uid() == rustix::process::geteuid().as_raw()
                && self.resolved.view.grant(dir).is_some_and(|grant| grant.kind.is_writable())
        })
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
        let is_pattern = written.contains(['*', '?']) && !path.as_ref().is_some_and(|path| path.exists());
        match problem.or(is_pattern.then_some("is a pattern; name each file, or their directory")) {
            Some(problem) => {
                Err(self.profile.blame(written, Error::invalid(format!("the path `{written}` {problem}"))))
            }
            None => Ok(path),
        }
    }

    fn grant(&mut self, found: Opened, kind: GrantKind) {
        self.insert(found.path.clone(), kind);
        self.resolved.host_fds.insert(found.path, found.fd);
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
