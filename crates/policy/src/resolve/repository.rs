//! Grants the workspace's git repository, and guards what in it the host's git executes.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandbox_core::plan::MountKind;
use sandboxd_protocol::{Error, Result};

use super::Resolver;
use crate::git::{self, ConfigCopy};
use crate::host_files;
use crate::view::{Cover, CoverKind, GrantKind};
use crate::{limits, paths};

impl Resolver<'_> {
    /// The repository of a linked worktree or a submodule lies outside the workspace.
    pub(super) fn grant_repository(&mut self, kind: GrantKind) -> Result<()> {
        self.resolved.links.extend(self.resolved.repository.link.clone());
        let Some(dir) = self.resolved.repository.verified.clone() else { return Ok(()) };
        let found = paths::open(&dir).map_err(|cause| Error::io(format!("open {}", dir.display()), cause))?;
        let workspace = self.resolved.view.workspace.clone();
        let is_around = workspace.starts_with(&dir);
        if !found.links.is_empty() || (is_around && !self.is_bare_repository_of_own(&dir)) {
            return Ok(());
        }
        self.grant(found, kind);
        // A bare repository can have its worktrees in it, and the others are no part of this workspace.
        for other in is_around.then(|| git::worktrees_in(&dir)).into_iter().flatten() {
            if !workspace.starts_with(&other) && !other.starts_with(&workspace) {
                self.insert(other, GrantKind::Private);
            }
        }
        Ok(())
    }

    /// Anyone can make a shared directory such as `/tmp` look like a repository, and a home is more than one.
    fn is_bare_repository_of_own(&self, dir: &Path) -> bool {
        let view = &self.resolved.view;
        let owners = host_files::metadata(dir).ok().zip(host_files::metadata(&view.workspace).ok());
        git::is_repository(dir)
            && !view.home.starts_with(dir)
            && owners.is_some_and(|(dir, workspace)| dir.uid() == workspace.uid() && dir.mode() & 0o002 == 0)
    }

    /// Protects hooks and pointers, and gives commands a copy of each configuration.
    pub(super) fn guard_repository(&mut self) -> Result<()> {
        let view = &self.resolved.view;
        let (git_dirs, is_complete) = self.resolved.repository.git_dirs(view, &mut |_| {});
        if !is_complete {
            self.resolved.warnings.push(format!(
                "this repository has more than {} submodules, or too many directories in .git/modules, so commands can \
                change the hooks of some; use `--cow`, which shows such changes before they are applied",
                limits::SUBMODULES
            ));
        }
        let has_copy = view.grants.iter().any(|grant| grant.kind == GrantKind::Copy);
        for path in self.resolved.repository.pointers.clone() {
            self.cover(&path, CoverKind::DefaultProtect)?;
        }
        let mut room = limits::GIT_CONFIG_BYTES;
        for dir in &git_dirs {
            let config = dir.join("config");
            let copy = ConfigCopy::new(&config, self.resolved.config_copies.len());
            let named = copy.iter().flat_map(|(copy, _)| git::steering_files(copy.base(), dir, &self.caller.home));
            for path in
                ["hooks", "config", "config.worktree", "commondir"].map(|name| dir.join(name)).into_iter().chain(named)
            {
                // Another file's content chose some of these, so the host is not asked about places that no command sees.
                if self.resolved.view.is_from_host(&path) {
                    self.cover(&path, CoverKind::DefaultProtect)?;
                    self.resolved.view.git_files.push(path);
                }
            }
            if let Some((copy, content)) = copy.filter(|(_, content)| !has_copy && content.len() <= room)
                && self.is_only_protected_by_default(&config)
            {
                room -= content.len();
                self.redirect(config, copy, content);
            }
        }
        self.resolved.view.git_dirs = git_dirs;
        Ok(())
    }

    fn is_only_protected_by_default(&self, file: &Path) -> bool {
        let mut covers = self.resolved.view.covers.iter().filter(|cover| file.starts_with(&cover.path)).peekable();
        covers.peek().is_some() && covers.all(|cover| cover.path == file && cover.kind == CoverKind::DefaultProtect)
    }

    fn redirect(&mut self, config: PathBuf, copy: ConfigCopy, content: Vec<u8>) {
        let resolved = &mut self.resolved;
        resolved.view.covers.retain(|cover| cover.path != config);
        resolved.view.covers.push(Cover { path: config.clone(), kind: CoverKind::GitConfig });
        resolved.files.push((copy.target.as_path().to_owned(), MountKind::Seed(content.into())));
        resolved.files.push((config, MountKind::Redirect(copy.target.clone())));
        resolved.config_copies.push(copy);
    }
}
