//! Looks after a repository while a sandbox runs: its configurations, and the submodules that are cloned meanwhile.

use std::collections::BTreeSet;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use sandboxd_settings::repository::Base;

use super::Repository;
use super::config_copy::{self, ConfigCopy};
use crate::view::View;
use crate::{limits, paths};

/// The files whose change calls for [`Watch::merge`]. So does any new directory.
pub const WATCHED_FILES: [&str; 1] = ["config"];

#[derive(Debug, Clone)]
pub struct Watch {
    pub copies: Vec<ConfigCopy>,
    repository: Repository,
    /// The git directories that have come since the start, and so have no guard.
    unguarded: Vec<PathBuf>,
    /// What was wrong at the last merge, and what of that has been said.
    problems: BTreeSet<String>,
    said: BTreeSet<String>,
}

impl Watch {
    pub(crate) fn new(repository: Repository, copies: Vec<ConfigCopy>) -> Self {
        Self { copies, repository, unguarded: Vec::new(), problems: BTreeSet::new(), said: BTreeSet::new() }
    }

    /// Passes each directory that is to be watched to `watch`, before anything in it is read.
    pub fn search(&mut self, scratch: BorrowedFd<'_>, view: &View, watch: &mut dyn FnMut(rustix::io::Result<OwnedFd>)) {
        self.copies.iter().for_each(|copy| watch(copy.open_dir(scratch)));
        (self.unguarded, _) = self.repository.git_dirs(view, &mut |dir| watch(paths::open_dir(dir)));
        self.unguarded.retain(|dir| !view.git_dirs.contains(dir));
    }

    /// Whether commands have left every copy as it was. This never waits.
    pub fn is_untouched(&self, scratch: BorrowedFd<'_>) -> bool {
        self.copies.iter().all(|copy| copy.is_untouched(scratch))
    }

    /// Whether something of concern can change without an event.
    pub fn needs_polling(&self) -> bool {
        !self.unguarded.is_empty() || !self.problems.is_empty() || self.copies.iter().any(ConfigCopy::was_uncovered)
    }

    pub fn merge(&mut self, scratch: BorrowedFd<'_>, view: &View) {
        self.problems = self.copies.iter_mut().filter_map(|copy| copy.merge(scratch, view).err()).collect();
        self.problems.extend(self.unguarded.iter().filter_map(|dir| executable_parts(dir)));
    }

    /// What has not been said yet.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let new = Vec::from_iter(self.problems.difference(&self.said).cloned());
        self.said.clone_from(&self.problems);
        self.copies.iter_mut().flat_map(ConfigCopy::take_warnings).chain(new).collect()
    }
}

/// A warning, if a git directory has hooks or settings that a plain clone does not.
fn executable_parts(git_dir: &Path) -> Option<String> {
    let config = paths::read_without_links(&git_dir.join("config"), limits::GIT_CONFIG_BYTES).ok();
    let config = config.and_then(|content| Base::new(&content).ok());
    let mut parts = config.map_or_else(|| ["config".to_owned()].into(), |config| config.unusual_keys());
    let has_hooks = match paths::open_dir(&git_dir.join("hooks")).and_then(rustix::fs::Dir::new) {
        Ok(entries) => entries.flatten().enumerate().any(|(index, entry)| {
            let name = entry.file_name().to_bytes();
            index > limits::PROGRAMS || !(name.starts_with(b".") || name.ends_with(b".sample"))
        }),
        Err(cause) => cause != rustix::io::Errno::NOENT,
    };
    parts.extend(has_hooks.then(|| "hooks".to_owned()));
    parts.extend(
        ["commondir", "config.worktree"]
            .map(str::to_owned)
            .into_iter()
            .filter(|it| paths::kind(&git_dir.join(it)).is_ok()),
    );
    (!parts.is_empty()).then(|| {
        format!(
            "the new submodule {} has {}, which git on the host will obey; read that before you run git there",
            git_dir.display(),
            config_copy::list(&parts)
        )
    })
}
