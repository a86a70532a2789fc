//! The host's paths that a sandbox sees at other paths: its `mounts`, and its workspace under `workspace_at`.
//!
//! Each mount is resolved as the only grant of a view of its own, so it has the covers that `--ro` or `--rw` of its
//! source would have.

use std::path::{Path, PathBuf};

use sandbox_core::limits;
use sandbox_core::plan::{self, Identity, InsidePath};
use sandboxd_protocol::spec::{Mount, Need, WorkspaceAccess};
use sandboxd_protocol::{Error, Result};

use super::covers::Wanted;
use super::{Resolved, Resolver, refuse_reserved};
use crate::paths::{self, Opened};
use crate::view::{GrantKind, Moved, View};

impl Resolver<'_> {
    /// Opens the sources. `default_at` is where a workspace of the sandbox's own is if the profile does not say.
    pub(super) fn open_mounts(&mut self, default_at: Option<PathBuf>) -> Result<Vec<Opened>> {
        let profile = self.profile;
        let named_at = profile.get(|file| file.filesystem.workspace_at.clone());
        let at = named_at.as_deref().map(|written| target(written).map_err(|error| profile.blame(written, error)));
        let mut at = at.transpose()?;
        let mounts = Vec::from_iter(profile.built_in.filesystem.mounts.iter().chain(&profile.own.filesystem.mounts));
        if mounts.len() > limits::GRANTS {
            return Err(plan::too_many_mounts());
        }
        let mut opened = Vec::new();
        for Mount { from, to, access } in mounts {
            let open = || {
                let found = self.open_named(from, Need::Required)?.ok_or_else(|| Error::not_found(from.clone()))?;
                refuse_reserved(&found.path).map(|()| found)
            };
            let found = open().map_err(|error| profile.blame(from, error))?;
            let (to, is_writable) =
                (target(to).map_err(|it| profile.blame(to, it))?, *access != Some(WorkspaceAccess::Read));
            let view = &mut self.resolved.view;
            // As people write it for Docker.
            if is_writable && found.path == view.workspace && view.is_from_host(&found.path) && at.is_none() {
                at = Some(to);
                continue;
            }
            view.mounts.push(Moved { from: found.path.clone(), to, is_writable });
            opened.push(found);
        }
        let view = &mut self.resolved.view;
        view.is_workspace_placed = at.is_some();
        let is_writable = view.grant(&view.workspace).is_some_and(|grant| grant.kind.is_writable());
        let at = at.or(default_at).filter(|at| *at != view.workspace);
        view.moved_workspace = at.map(|to| Moved { from: view.workspace.clone(), to, is_writable });
        Ok(opened)
    }

    /// For the last step, when all else that the sandbox sees is known.
    pub(super) fn resolve_mounts(
        &mut self,
        opened: Vec<Opened>,
        covers: &[Wanted<'_>],
        identity: Identity,
    ) -> Result<()> {
        let view = &self.resolved.view;
        let around = view.workspace.parent().and_then(|parent| view.grant(parent));
        if let Some(grant) = around.filter(|it| it.kind.is_from_host() && it.kind != GrantKind::SystemCopy)
            && view.moved_workspace.is_some()
        {
            return Err(Error::invalid(format!(
                "the workspace is in {}, which the sandbox sees, so it cannot be shown elsewhere; leave out one of them",
                grant.path.display()
            )));
        }
        let mut trees = Vec::new();
        for (found, moved) in opened.into_iter().zip(&view.mounts) {
            self.check_mount(&found, moved)?;
            let own = View { workspace: view.workspace.clone(), home: view.home.clone(), ..View::default() };
            let resolved = Resolved { view: own, ..Resolved::default() };
            let mut alone = Resolver { closed: Vec::new(), resolved, ..*self };
            alone.grant(found, if moved.is_writable { GrantKind::Write } else { GrantKind::Read });
            if self.resolved.system_paths.contains(&moved.from) {
                alone.mark_system(&moved.from);
            }
            alone.cover_all(covers, identity)?;
            if alone.resolved.view.grants.is_empty() {
                let from = moved.from.display();
                return Err(Error::denied(format!("{from} cannot be mounted, as it is hidden; leave out one of them")));
            }
            trees.push((alone.resolved.view, alone.resolved.sources));
        }
        self.resolved.mounted = trees;
        Ok(())
    }

    fn check_mount(&self, found: &Opened, Moved { from, is_writable, .. }: &Moved) -> Result<()> {
        let view = &self.resolved.view;
        if let Some(link) = paths::untrusted_link(view, &found.links) {
            return Err(Error::denied(format!(
                "a mount's source goes through the link {}, which a command could have made; if you mean {}, name that path",
                link.at.display(),
                from.display()
            )));
        }
        // The guards of the workspace and its repository are kept current at one path only.
        let mut guarded = view
            .git_dirs
            .iter()
            .chain(&view.git_files)
            .chain([&view.workspace].into_iter().filter(|it| view.is_from_host(it)));
        let mut read_only = view.grants.iter().filter(|it| it.kind == GrantKind::Read && it.path != *from);
        let problem = match guarded.find(|path| path.starts_with(from)) {
            _ if !is_writable => return Ok(()),
            Some(path) => format!("it holds {}", path.display()),
            None if view.git_dirs.iter().any(|dir| from.starts_with(dir)) => {
                "it is in the workspace's repository".to_owned()
            }
            None if self.is_in_copy(from) => {
                "it is in a copy-on-write workspace, whose host copy must not change".to_owned()
            }
            None => match read_only.find(|grant| grant.path.starts_with(from)) {
                Some(grant) => format!("it holds {}, which is granted read-only", grant.path.display()),
                None => return Ok(()),
            },
        };
        Err(Error::denied(format!(
            "{} cannot be mounted writable: {problem}; add `:ro`, or move the workspace with `--workspace-at`",
            from.display()
        )))
    }
}

fn target(written: &str) -> Result<PathBuf> {
    let path: PathBuf = Path::new(written).components().collect();
    InsidePath::new(&path).map_err(|error| error.advise("write it in full, such as /data"))?;
    refuse_reserved(&path).map(|()| path)
}
