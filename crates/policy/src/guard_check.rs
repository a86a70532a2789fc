//! Notices the two ways in which a guard inside a writable grant stops guarding.
//!
//! A mount on a file vanishes when the host replaces that file, and a new `.git/commondir` sends git
//! to another configuration.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::view::{Cover, GrantKind, View};

#[derive(Debug, Default)]
pub struct GuardCheck {
    guards: Vec<Guard>,
    commondirs: Vec<PathBuf>,
}

#[derive(Debug)]
struct Guard {
    path: PathBuf,
    hides: bool,
    file: Option<FileId>,
}

/// The birth time tells a file from an earlier one with the same inode number.
type FileId = (u64, Option<SystemTime>);

impl GuardCheck {
    pub(crate) fn new(view: &View) -> Self {
        let shown = view.covers.iter().filter(|cover| {
            view.grant(&cover.path).is_some_and(|grant| !matches!(grant.kind, GrantKind::Private | GrantKind::Copy))
        });
        let guard =
            |cover: &Cover| Guard { path: cover.path.clone(), hides: cover.kind.hides(), file: file_id(&cover.path) };
        // A second grant of this kind is the repository of a linked worktree or a submodule.
        let outside =
            view.grants.iter().filter(|grant| grant.kind == GrantKind::Workspace && grant.path != view.workspace);
        let repositories = outside.map(|grant| grant.path.clone()).chain([view.workspace.join(".git")]);
        let could_appear = |path: &PathBuf| view.has_writable_parent(path) && file_id(path).is_none();
        let commondirs = repositories.map(|dir| dir.join("commondir")).filter(could_appear).collect();
        Self { guards: shown.map(guard).collect(), commondirs }
    }

    /// What has gone wrong since the last check. Each thing is reported once.
    pub fn check(&mut self) -> Vec<String> {
        let lost = self.guards.extract_if(.., |guard| file_id(&guard.path) != guard.file);
        let mut warnings: Vec<String> = lost
            .map(|Guard { path, hides, .. }| {
                let state = if hides { "hidden" } else { "protected" };
                format!("{} was replaced on the host and is no longer {state}; start a new sandbox", path.display())
            })
            .collect();
        for path in self.commondirs.extract_if(.., |path| file_id(path).is_some()) {
            warnings.push(format!(
                "{} has appeared, and makes git use another configuration and other hooks; \
                read it before you run git on the host",
                path.display()
            ));
        }
        warnings
    }
}

fn file_id(path: &Path) -> Option<FileId> {
    path.symlink_metadata().ok().map(|metadata| (metadata.ino(), metadata.created().ok()))
}
