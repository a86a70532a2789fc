//! The grants that every sandbox has, and those that its caller names.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use sandbox_core::{limits, plan};
use sandboxd_protocol::spec::{Need, ProfileFile, WorkspaceAccess};
use sandboxd_protocol::{Error, Result};

use super::{PRIVATE_WORKSPACE, Resolved, Resolver, is_absent, refuse_reserved};
use crate::paths::{self, Link, Opened};
use crate::settled::NamedGrant;
use crate::view::{GrantKind, SystemKind, TEMPORARY};
use crate::{host_files, system};

/// System directories that no profile shows by default.
const OTHER_SYSTEM: [&str; 2] = ["/var", "/boot"];

impl Resolver<'_> {
    pub(super) fn grant_workspace(&mut self, workspace: Option<Opened>) -> Result<()> {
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
        // The repository is outside the copy, and the host's must not change.
        self.grant_repository(if is_copy { GrantKind::Read } else { kind })
    }

    pub(super) fn grant_named(&mut self) -> Result<()> {
        let profile = self.profile;
        type List = fn(&ProfileFile) -> &Vec<String>;
        let lists: [(List, _, _); 4] = [
            (|file| &file.filesystem.write, GrantKind::Write, Need::Required),
            (|file| &file.filesystem.write_if_present, GrantKind::Write, Need::Optional),
            (|file| &file.filesystem.read, GrantKind::Read, Need::Required),
            (|file| &file.filesystem.read_if_present, GrantKind::Read, Need::Optional),
        ];
        let named = lists.into_iter().flat_map(|(key, kind, need)| profile.list(key).map(move |it| (it, kind, need)));
        let (mut followed, mut distinct, mut of_root) = (Vec::new(), BTreeSet::new(), None);
        for (written, kind, need) in named {
            let found = self.open_named(written, need).map_err(|error| profile.blame(written, error))?;
            let Some(found) = found else { continue };
            if kind == GrantKind::Write && self.is_in_copy(&found.path) {
                // A profile that is for any way of running: in a copy, every path is writable already.
                if need == Need::Optional {
                    continue;
                }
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
            let alias = self.caller.expand(written, &self.resolved.view.workspace);
            let (path, alias) = (found.path.clone(), alias.filter(|_| !found.links.is_empty()));
            self.resolved.settled.grants.insert(NamedGrant { path, alias, is_writable: kind == GrantKind::Write });
            if found.path == Path::new("/") {
                of_root = of_root.max(Some(kind));
            } else {
                refuse_reserved(&found.path).map_err(|error| profile.blame(written, error))?;
                self.grant(found, kind);
            }
        }
        for grant in &self.settled.grants {
            let kind = if grant.is_writable { GrantKind::Write } else { GrantKind::Read };
            match self.open_settled(grant) {
                Some(found) if found.path == Path::new("/") => of_root = of_root.max(Some(kind)),
                Some(found) => self.grant(found, kind),
                None => {}
            }
        }
        // A grant of `/` comes last, so that a grant of one of its entries wins over it.
        of_root.into_iter().for_each(|kind| self.grant_root(kind));
        for (written, path, links) in followed {
            if let Some(link) = paths::untrusted_link(&self.resolved.view, &links) {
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

    pub(super) fn open_named(&self, written: &str, need: Need) -> Result<Option<Opened>> {
        match self.expand(written)?.map(|path| (paths::open(&path), path)) {
            Some((Ok(found), _)) => Ok(Some(found)),
            Some((Err(cause), _)) if need == Need::Optional && is_absent(&cause) => Ok(None),
            None if need == Need::Optional => Ok(None),
            Some((Err(cause), path)) => {
                Err(Error::io(format!("grant {}", path.display()), cause)
                    .advise("a grant must exist and be yours to open"))
            }
            None => Err(Error::invalid(format!("the variable in the grant {written} is not set to an absolute path"))),
        }
    }

    /// The rootfs is the sandbox's own, so a grant of `/` becomes a grant of each top-level entry that is not private.
    fn grant_root(&mut self, kind: GrantKind) {
        for entry in host_files::entries(Path::new("/")) {
            if let Ok(found) = paths::open(&entry.path())
                && refuse_reserved(&found.path).is_ok()
                && !TEMPORARY.iter().any(|private| found.path == Path::new(private))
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

    pub(super) fn grant_system(&mut self) -> Result<()> {
        let system = self.resolved.view.system;
        let is_copy = system == Some(SystemKind::HostCopy);
        let other_mounts = if is_copy { system::host::other_mounts()? } else { Vec::new() };
        let more = system::host::PACKAGE_STATE.into_iter().filter(|_| is_copy);
        for written in self.profile.list(|file| &file.filesystem.system).chain(more) {
            let Some(path) = self.expand(written)? else { continue };
            let Some(found) = self.open_optional(&path)? else { continue };
            let path = found.path.clone();
            let can_be_copied =
                || found.kind() == Some(FileType::Directory) && !other_mounts.iter().any(|it| path.starts_with(it));
            match system {
                Some(SystemKind::Image) => {}
                _ if self.resolved.view.is_from_host(&path) => self.resolved.links.extend(found.links),
                Some(SystemKind::HostCopy) if can_be_copied() => self.grant(found, GrantKind::SystemCopy),
                Some(SystemKind::HostCopy) if ["/usr", "/etc"].contains(&written) => {
                    return Err(Error::unsupported(format!(
                        "`--root` cannot copy this system, since {written} is not on its root filesystem; use `--image NAME`"
                    )));
                }
                _ => self.grant(found, GrantKind::System),
            }
            self.mark_system(&path);
        }
        self.grant_beside_copy(&other_mounts)?;
        OTHER_SYSTEM.iter().for_each(|path| self.mark_system(Path::new(path)));
        if system != Some(SystemKind::Image) {
            self.resolved.links.push(Link { at: "/var/run".into(), target: "../run".into() });
        }
        Ok(())
    }

    /// What the host has mounted in a copied directory is shown read-only, unless the copy has a generated file there.
    fn grant_beside_copy(&mut self, other_mounts: &[PathBuf]) -> Result<()> {
        let generated = ["/etc/hosts", "/etc/hostname", "/etc/resolv.conf"].map(Path::new);
        for point in other_mounts.iter().filter(|point| !generated.contains(&point.as_path())) {
            let is_in_copy = self.resolved.view.grant(point).is_some_and(|grant| grant.kind == GrantKind::SystemCopy);
            if is_in_copy && let Some(found) = self.open_optional(point)? {
                self.grant(found, GrantKind::System);
                self.mark_system(point);
            }
        }
        Ok(())
    }

    pub(super) fn grant_private(&mut self) -> Result<()> {
        let home = &self.caller.home;
        let is_granted = self.resolved.view.grant(home).is_some_and(|grant| grant.kind.is_named() && !grant.is_system);
        let name = self.profile.get(|file| file.filesystem.named_home.clone());
        let kind = if name.is_some() { GrantKind::NamedHome } else { GrantKind::Private };
        let temporary = TEMPORARY.iter().map(|path| (PathBuf::from(path), GrantKind::Private));
        for (path, kind) in temporary.chain((!is_granted).then(|| (home.clone(), kind))) {
            // Inside a host directory there must be a real directory to mount on.
            if !self.resolved.view.is_from_host(&path) || paths::open(&path).is_ok_and(|found| found.links.is_empty()) {
                self.insert(path, kind);
            }
        }
        // Other variables may name the home as `HOME` does, through a link.
        let as_written = self.caller.dir("HOME").filter(|written| written != home).and_then(|it| paths::walk(&it).ok());
        if let Some((_, links)) =
            as_written.filter(|(_, links)| paths::untrusted_link(&self.resolved.view, links).is_none())
        {
            self.resolved.links.extend(links);
        }
        let Some(name) = name else { return Ok(()) };
        sandboxd_storage::homes::check_name(&name).map_err(|error| self.profile.blame("named_home", error))?;
        if self.resolved.view.grant(home).is_some_and(|grant| grant.kind == GrantKind::NamedHome) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the home {name} would be at {}, where the workspace or a grant shows the host's; leave out one of them",
            home.display()
        )))
    }

    /// A writable file in a writable directory needs no mount, and with one no program could rename a file over it.
    pub(super) fn drop_needless_file_grants(&mut self) {
        let Resolved { view, sources, .. } = &mut self.resolved;
        let is_file =
            |fd: &OwnedFd| rustix::fs::fstat(fd).is_ok_and(|stat| stat.st_mode & libc::S_IFMT == libc::S_IFREG);
        let needless = sources.host.extract_if(.., |path, fd| {
            view.grant(path).is_some_and(|grant| grant.kind == GrantKind::Write)
                && view.has_writable_parent(path)
                && is_file(fd)
        });
        let needless: Vec<PathBuf> = needless.map(|(path, _)| path).collect();
        view.grants.retain(|grant| !needless.contains(&grant.path));
    }
}
