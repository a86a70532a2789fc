//! Which changed paths a repository tracks, in the host's index or in the sandbox's.

use std::collections::BTreeSet;
use std::io;
use std::time::Instant;

use super::index;
use super::locate::Locator;
use crate::entry::Trees;
use crate::limits::MAX_INDEX_BYTES;
use crate::path::RelPath;
use crate::view::View;

/// Paths are from the root directory where they are called absolute, and otherwise from the workspace.
pub struct Tracked<'a> {
    sandbox: View<'a>,
    locator: Locator,
    /// Only those with a change at or beneath them, so that an index cannot grow this.
    paths: BTreeSet<RelPath>,
    /// Directories that a sparse index has in place of their files.
    sparse: BTreeSet<RelPath>,
    budget: u64,
    deadline: Instant,
}

impl<'a> Tracked<'a> {
    pub fn new(sandbox: View<'a>, locator: Locator, deadline: Instant) -> Self {
        let (paths, sparse) = Default::default();
        Self { sandbox, locator, paths, sparse, budget: MAX_INDEX_BYTES, deadline }
    }

    /// Whether an index that has been added holds this file or submodule.
    pub fn contains(&self, path: &RelPath) -> bool {
        self.paths.contains(path)
            || !self.sparse.is_empty()
                && path.prefixes().chain([RelPath::default()]).any(|it| self.sparse.contains(&it))
    }

    /// Adds both sides' indexes, if `directory` is the top of a work tree, and returns whether it is.
    pub fn add(&mut self, trees: &mut Trees, directory: &RelPath) -> io::Result<bool> {
        if Instant::now() > self.deadline {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let top = self.locator.workspace.concat(directory);
        let on_host = self.locator.git_directory(trees, View::HOST, &top)?;
        if let Some(git) = &on_host {
            self.add_index(trees, View::HOST, &top, git)?;
        }
        let Some(git) = self.locator.git_directory(trees, self.sandbox, &top)? else { return Ok(on_host.is_some()) };
        let is_changed = |path: RelPath| self.sandbox.change(&path).is_some();
        let index = git.join(b"index").strip(&self.locator.workspace);
        if on_host.as_ref() != Some(&git) || index.is_some_and(is_changed) {
            self.add_index(trees, self.sandbox, &top, &git)?;
        }
        Ok(true)
    }

    /// Adds the index of the work tree that the workspace lies inside, and returns whether there is one.
    pub fn add_enclosing(&mut self, trees: &mut Trees) -> io::Result<bool> {
        let Some((top, git)) = self.locator.nearest(trees, &self.locator.workspace.parent())? else { return Ok(false) };
        self.add_index(trees, View::HOST, &top, &git).map(|()| true)
    }

    /// The host's `info/exclude` for the work tree at `directory`.
    pub fn exclude(&self, trees: &mut Trees, directory: &RelPath, budget: &mut u64) -> io::Result<Option<Vec<u8>>> {
        let Some(git) = self.locator.git_directory(trees, View::HOST, &self.locator.workspace.concat(directory))?
        else {
            return Ok(None);
        };
        let common = self.locator.common_directory(trees, git)?;
        self.locator.read(trees, View::HOST, &common.join(b"info").join(b"exclude"), budget)
    }

    fn add_index(&mut self, trees: &mut Trees, view: View, top: &RelPath, git: &RelPath) -> io::Result<()> {
        let index = git.join(b"index");
        if self.locator.kind(trees, view, &index)?.is_some() {
            for shared in self.add_file(trees, view, top, &index)? {
                self.add_file(trees, view, top, &git.join(shared.as_bytes()))?;
            }
        }
        Ok(())
    }

    fn add_file(&mut self, trees: &mut Trees, view: View, top: &RelPath, file: &RelPath) -> io::Result<Vec<String>> {
        let mut budget = self.budget;
        let bytes = self.locator.read(trees, view, file, &mut budget)?.ok_or(io::ErrorKind::NotFound)?;
        self.budget = budget;
        let shared = index::read(&bytes, |name| {
            let absolute = top.concat(&RelPath::parse(name)?);
            let is_sparse = name.ends_with(b"/");
            let covers_workspace = || (is_sparse && self.locator.workspace.is_within(&absolute)).then(RelPath::default);
            let path = absolute.strip(&self.locator.workspace).or_else(covers_workspace);
            if let Some(path) = path.filter(|path| !self.sandbox.changes_within(path).is_empty()) {
                if is_sparse { &mut self.sparse } else { &mut self.paths }.insert(path);
            }
            (Instant::now() < self.deadline).then_some(())
        });
        Ok(shared.ok_or(io::ErrorKind::InvalidData)?)
    }
}
