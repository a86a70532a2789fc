//! Finds a file in the commit that the host had checked out when the sandbox began. A merge falls back on that version
//! where no original was kept. Only the host's git directory is read: the sandbox's is the sandbox's word.

use std::time::Instant;

use super::compare::{SYMLINK, entry_at};
use super::object_reader::ObjectReader;
use super::objects::Id;
use super::refs::{self, Refs};
use super::repository::git_directory_of;
use crate::entry::Trees;
use crate::limits::MAX_MERGE_FILE_BYTES;
use crate::path::RelPath;
use crate::tree::Time;
use crate::view::View;

pub struct StartCommits {
    since: Time,
    deadline: Instant,
    /// The git directory that was last asked about.
    last: Option<(RelPath, Option<(Id, ObjectReader<'static>)>)>,
}

pub struct CommittedFile {
    pub commit: Id,
    pub mode: u32,
    pub content: Vec<u8>,
}

impl StartCommits {
    pub fn new(since: Time, deadline: Instant) -> Self {
        Self { since, deadline, last: None }
    }

    pub fn file(&mut self, trees: &mut Trees, path: &RelPath) -> Option<CommittedFile> {
        let mut above = path.prefixes().rev().map(|it| it.parent());
        let (top, git) = above.find_map(|top| git_directory_of(&mut trees.host, &top).map(|git| (top, git)))?;
        if self.last.as_ref().is_none_or(|(last, _)| *last != git) {
            self.last = Some((git.clone(), self.find(trees, &git)));
        }
        let (commit, objects) = self.last.as_mut()?.1.as_mut()?;
        let file = entry_at(objects, trees, commit, &path.strip(&top)?).ok()?.filter(|file| file.mode != SYMLINK)?;
        let content =
            objects.read(trees, &file.id, "blob").ok().filter(|it| it.len() as u64 <= MAX_MERGE_FILE_BYTES)?;
        Some(CommittedFile { commit: commit.clone(), mode: file.mode & 0o777, content })
    }

    /// A merge from too late a commit would undo the host's changes, so any doubt goes to the earlier one. The reflog
    /// counts whole seconds and can be backdated, so the commit's file must be old enough too.
    fn find(&self, trees: &mut Trees, repository: &RelPath) -> Option<(Id, ObjectReader<'static>)> {
        let mut objects = ObjectReader::open(repository, View::HOST, trees, self.deadline).ok()?;
        let (refs, second) = (Refs::read(repository, View::HOST, trees).ok()?, u64::try_from(self.since.0).ok()?);
        for entry in refs.log(&refs::head()).iter().rev() {
            let stored_it = entry.message.starts_with(b"commit") || entry.message.starts_with(b"clone");
            if let Some(id) = entry.new.as_ref().filter(|_| entry.time < second || entry.time == second && stored_it)
                && objects.stored_at(trees, id).ok()?? < self.since
            {
                return Some((id.clone(), objects));
            }
        }
        None
    }
}
