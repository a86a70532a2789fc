//! Which changed paths a repository tracks, in the host's index or in the sandbox's.
//!
//! A work tree's repository can lie outside the workspace. Only the host's own files may lead there.

use std::collections::BTreeSet;
use std::io;
use std::time::Instant;

use rustix::fs::CWD;
use sandboxd_protocol::files::FileType;

use super::gitfile::parse_gitfile;
use super::index;
use crate::entry::Trees;
use crate::limits::{MAX_INDEX_BYTES, MAX_LINK_FILE_BYTES};
use crate::path::RelPath;
use crate::tree::{Access, Tree};
use crate::view::{self, View};

/// Paths are from the root directory where they are called absolute, and otherwise from the workspace.
pub struct Tracked<'a> {
    sandbox: View<'a>,
    /// Absolute.
    workspace: RelPath,
    /// Only those with a change at or beneath them, so that an index cannot grow this.
    paths: BTreeSet<RelPath>,
    /// Directories that a sparse index has in place of their files.
    sparse: BTreeSet<RelPath>,
    budget: u64,
    deadline: Instant,
}

impl<'a> Tracked<'a> {
    pub fn new(sandbox: View<'a>, workspace: RelPath, deadline: Instant) -> Self {
        let (paths, sparse) = Default::default();
        Self { sandbox, workspace, paths, sparse, budget: MAX_INDEX_BYTES, deadline }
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
        let top = self.workspace.concat(directory);
        let on_host = self.git_directory(trees, View::HOST, &top)?;
        if let Some(git) = &on_host {
            self.add_index(trees, View::HOST, &top, git)?;
        }
        let Some(git) = self.git_directory(trees, self.sandbox, &top)? else { return Ok(on_host.is_some()) };
        let is_changed = |path: RelPath| self.sandbox.change(&path).is_some();
        let index = git.join(b"index").strip(&self.workspace);
        if on_host.as_ref() != Some(&git) || index.is_some_and(is_changed) {
            self.add_index(trees, self.sandbox, &top, &git)?;
        }
        Ok(true)
    }

    /// Adds the index of the work tree that the workspace lies inside, and returns whether there is one.
    pub fn add_enclosing(&mut self, trees: &mut Trees) -> io::Result<bool> {
        for top in self.workspace.parent().prefixes().rev() {
            if let Some(git) = self.git_directory(trees, View::HOST, &top)? {
                return self.add_index(trees, View::HOST, &top, &git).map(|()| true);
            }
        }
        Ok(false)
    }

    /// The host's `info/exclude` for the work tree at `directory`.
    pub fn exclude(&self, trees: &mut Trees, directory: &RelPath, budget: &mut u64) -> io::Result<Option<Vec<u8>>> {
        let Some(mut git) = self.git_directory(trees, View::HOST, &self.workspace.concat(directory))? else {
            return Ok(None);
        };
        if let Some(common) = self.read(trees, View::HOST, &git.join(b"commondir"), &mut { MAX_LINK_FILE_BYTES })? {
            git = git.resolve(common.trim_ascii_end()).ok_or(io::ErrorKind::InvalidData)?;
        }
        self.read(trees, View::HOST, &git.join(b"info").join(b"exclude"), budget)
    }

    /// Where the `.git` in `top` is, or leads to. Both paths are absolute.
    fn git_directory(&self, trees: &mut Trees, view: View, top: &RelPath) -> io::Result<Option<RelPath>> {
        let git = top.join(b".git");
        let git = match self.kind(trees, view, &git)? {
            None => return Ok(None),
            Some(FileType::Directory) => return Ok(self.kind(trees, view, &git.join(b"HEAD"))?.map(|_| git)),
            Some(_) => self.read(trees, view, &git, &mut { MAX_LINK_FILE_BYTES })?,
        };
        let git = git.and_then(|text| top.resolve(parse_gitfile(&text)?));
        let git = git.ok_or(io::ErrorKind::InvalidData)?;
        let is_sandboxes = top.join(b".git").strip(&self.workspace).is_some_and(|path| view.change(&path).is_some());
        if is_sandboxes && !git.is_within(&self.workspace) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        self.kind(trees, view, &git.join(b"HEAD"))?.ok_or(io::ErrorKind::NotFound)?;
        Ok(Some(git))
    }

    fn add_index(&mut self, trees: &mut Trees, view: View, top: &RelPath, git: &RelPath) -> io::Result<()> {
        let index = git.join(b"index");
        if self.kind(trees, view, &index)?.is_some() {
            for shared in self.add_file(trees, view, top, &index)? {
                self.add_file(trees, view, top, &git.join(shared.as_bytes()))?;
            }
        }
        Ok(())
    }

    fn add_file(&mut self, trees: &mut Trees, view: View, top: &RelPath, file: &RelPath) -> io::Result<Vec<String>> {
        let mut budget = self.budget;
        let bytes = self.read(trees, view, file, &mut budget)?.ok_or(io::ErrorKind::NotFound)?;
        self.budget = budget;
        let shared = index::read(&bytes, |name| {
            let absolute = top.concat(&RelPath::parse(name)?);
            let is_sparse = name.ends_with(b"/");
            let covers_workspace = || (is_sparse && self.workspace.is_within(&absolute)).then(RelPath::default);
            let path = absolute.strip(&self.workspace).or_else(covers_workspace);
            if let Some(path) = path.filter(|path| !self.sandbox.changes_within(path).is_empty()) {
                if is_sparse { &mut self.sparse } else { &mut self.paths }.insert(path);
            }
            (Instant::now() < self.deadline).then_some(())
        });
        Ok(shared.ok_or(io::ErrorKind::InvalidData)?)
    }

    fn kind(&self, trees: &mut Trees, view: View, absolute: &RelPath) -> io::Result<Option<FileType>> {
        let node = match absolute.strip(&self.workspace) {
            Some(path) => view.node(trees, &path)?,
            None => Tree::open(CWD, "/", Access::AsIs)?.node(absolute)?,
        };
        Ok(node.map(|node| node.kind))
    }

    fn read(&self, trees: &mut Trees, view: View, absolute: &RelPath, budget: &mut u64) -> io::Result<Option<Vec<u8>>> {
        match absolute.strip(&self.workspace) {
            Some(path) => view.read(trees, &path, budget),
            None if self.kind(trees, view, absolute)? != Some(FileType::File) => Ok(None),
            None => view::read_within(&Tree::open(CWD, "/", Access::AsIs)?.file(absolute)?, budget).map(Some),
        }
    }
}
