//! Grants the user's toolchains and caches.

use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::ResolveFlags;
use sandboxd_protocol::Result;
use sandboxd_storage::caches::{Caches, Workspace};

use super::{Resolver, refuse_reserved};
use crate::inputs::{self, Interest};
use crate::stored::{self, STATE};
use crate::view::GrantKind;
use crate::{host_files, paths};

/// A cache is never on the workspace's mount, so no hard link joins the two. uv would warn of that at each install.
const COPY_FROM_CACHE: (&str, &str) = ("UV_LINK_MODE", "copy");

impl Resolver<'_> {
    pub(super) fn open_kept_caches(&mut self) {
        let path = &self.resolved.view.workspace;
        if stored::cache_room(self.profile) > 0
            && let Ok(id) = paths::file_id(path, ResolveFlags::empty())
        {
            let workspace = self.resolved.cache_owner.insert(Workspace::new(path, id));
            // Each change to what is kept makes or replaces a name in there.
            let slot = workspace.slot(Path::new(STATE));
            inputs::note(&slot, Interest::Entries);
            self.resolved.caches = Caches::open(Path::new(STATE), workspace);
            // They may open the next time.
            if self.resolved.caches.is_none() && inputs::is_recording() && host_files::exists(&slot) {
                inputs::give_up();
            }
        }
    }

    pub(super) fn grant_toolchains_and_caches(&mut self) -> Result<()> {
        let profile = self.profile;
        for written in profile.list(|file| &file.filesystem.toolchains) {
            self.expand(written)?.iter().try_for_each(|path| self.grant_toolchain(path))?;
        }
        let shown = profile.list(|file| &file.filesystem.caches).map(|written| (written, GrantKind::Cache));
        let private = profile.list(|file| &file.filesystem.private_caches).map(|it| (it, GrantKind::PrivateCache));
        let mut caches = Vec::new();
        for (written, kind) in shown.chain(private) {
            caches.extend(self.expand(written)?.map(|path| (path, kind, written)));
        }
        // Outer directories come first, and at one path the entry that shows the host's content.
        caches.sort_by(|(one, kind, _), (other, other_kind, _)| (one, other_kind).cmp(&(other, kind)));
        for (path, kind, written) in caches {
            self.grant_cache(&path, kind)?;
            // The tool finds its cache by the same variable inside.
            let name = written.strip_prefix('$').and_then(|rest| rest.split('/').next());
            let variable = name.and_then(|name| self.caller.variables.get_key_value(name.trim_matches(['{', '}'])));
            let passed =
                variable.filter(|(name, _)| *name != "HOME").map(|(name, value)| (name.clone(), value.clone()));
            self.resolved.variables.extend(passed);
        }
        self.resolved.variables.insert(COPY_FROM_CACHE.0.into(), COPY_FROM_CACHE.1.into());
        self.open_kept_dirs();
        Ok(())
    }

    fn open_kept_dirs(&mut self) {
        let Some(caches) = &self.resolved.caches else { return };
        let grants = self.resolved.view.grants.iter().filter(|grant| grant.kind.is_cache());
        let paths = Vec::from_iter(grants.map(|grant| grant.path.as_path()));
        for path in paths.iter().copied() {
            if !self.has_room() {
                break;
            }
            let kept = match self.resolved.sources.host.get(path) {
                Some(host) => {
                    caches.compared(path).for_each(|file| inputs::note(&file, Interest::Content));
                    caches.dir_over(path, host.as_fd(), &paths)
                }
                None => caches.dir(path),
            };
            self.resolved.sources.kept.extend(kept.map(|dir| (path.to_owned(), dir)));
        }
        if caches.has_failed() {
            inputs::give_up();
        }
    }

    /// Shows a path read-only, unless it is shown already or has the home in it.
    pub(super) fn grant_toolchain(&mut self, path: &Path) -> Result<()> {
        let Some(found) = self.open_optional(path)?.filter(|found| !self.caller.home.starts_with(&found.path)) else {
            return Ok(());
        };
        if self.resolved.view.is_from_host(&found.path) {
            self.resolved.links.extend(found.links);
        } else if self.has_room() {
            self.grant(found, GrantKind::Toolchain);
        }
        Ok(())
    }

    fn grant_cache(&mut self, path: &Path, kind: GrantKind) -> Result<()> {
        let found = if kind == GrantKind::Cache { self.open_optional(path)? } else { None };
        let (path, links) = match &found {
            Some(found) => (found.path.clone(), found.links.clone()),
            None => match paths::walk(path) {
                Ok((path, links)) if paths::untrusted_link(&self.resolved.view, &links).is_none() => (path, links),
                _ => return Ok(()),
            },
        };
        if self.caller.home.starts_with(&path) || refuse_reserved(&path).is_err() {
            return Ok(());
        }
        let around = self.resolved.view.grant(&path).map(|grant| grant.kind);
        let is_own = matches!(around, None | Some(GrantKind::Private));
        let hides_part_of_cache =
            || (kind, around) == (GrantKind::PrivateCache, Some(GrantKind::Cache)) && host_files::is_dir(&path);
        match found {
            Some(found) if !around.is_some_and(GrantKind::is_named) && self.has_room() => self.grant(found, kind),
            None if is_own || hides_part_of_cache() => {
                self.insert(path, GrantKind::PrivateCache);
                self.resolved.links.extend(links);
            }
            // It is granted by name, or it lasts with the cache or the named home that it is in.
            _ => self.resolved.links.extend(links),
        }
        Ok(())
    }
}
