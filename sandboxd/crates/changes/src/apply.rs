//! Decides what an apply or a discard takes, and whether it may.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::os::fd::BorrowedFd;
use std::sync::LazyLock;

use sandboxd_protocol::changes::{Applied, ApplyChanges, DiscardChanges, Discarded, Skipped};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::files::FileType;
use sandboxd_protocol::{Error, Result};

use crate::baseline::Baseline;
use crate::journal::{self, Recovery, Rest};
use crate::limits::{MAX_DIFF_FILE_BYTES, MAX_NOTES};
use crate::path::Selection;
use crate::scan::{self, Entry, Scan};
use crate::tree::Node;
use crate::{Layer, Workspace, list, rebuild, sensitive};

#[derive(Debug, PartialEq, Eq)]
pub struct Sensitive {
    /// The first of them.
    pub paths: Vec<String>,
    /// It changes with the name, mode or content of any sensitive change, and is for this process alone.
    pub digest: u64,
}

impl Layer {
    /// Finishes or undoes an apply or discard that was interrupted. Call it at start, before mounting; every call
    /// that takes a [`Workspace`] also begins with it.
    pub fn recover(&self, workspace: BorrowedFd<'_>) -> Result<Recovery> {
        let _turn = self.take_turn();
        self.settle(workspace)
    }

    /// The overlay must be unmounted.
    pub fn apply(&self, workspace: Workspace<'_>, request: &ApplyChanges) -> Result<Applied> {
        let selection = Selection::parse(request.paths.as_deref(), request.path_encoding, &self.metadata().workspace)?;
        let _turn = self.take_turn();
        let scan = self.scan(workspace)?;
        let mut chosen = scan.select(&selection)?;
        let Scan { entries, mut trees } = scan;
        for index in directories_above(&entries, &chosen, |entry| entry.is_dir() && !entry.was_dir()) {
            chosen[index] = true;
        }
        let (mut taken, remaining) = split(&entries, &chosen);
        let mut skipped = list::special_files(taken.iter().copied());
        taken.retain(|entry| entry.old.is_some() || entry.applied().is_some());
        if request.overwrite != Some(true) {
            if let Some(index) = taken.iter().position(|entry| is_refreshed_index(entry, &entries)) {
                let reason = "the host's git rewrote its index too, and nothing else in the repository changed".into();
                skipped.push(Skipped { path: taken.remove(index).path.lossy(), reason });
            }
            if let Some(paths) = name_some(&taken, |entry| entry.conflict) {
                return Err(Error::conflict(format!(
                    "the host changed {paths} since the sandbox was made, so nothing was applied; \
                     apply other paths, discard these, or replace the host's with `overwrite`"
                )));
            }
        }
        if let Some(paths) = name_some(&taken, |entry| entry.sensitive).filter(|_| request.force != Some(true)) {
            return Err(Error::denied(format!(
                "nothing was applied, because the host may later execute what is sensitive: {paths}; \
                 read it, then apply with `force`, or discard it"
            )));
        }
        rebuild::build(self, workspace, &mut trees, &remaining, &taken)?;
        let rest = if remaining.is_empty() { Rest::Nothing } else { Rest::Changes };
        journal::apply(self, workspace.directory, &taken, trees, rest)?;
        Ok(Applied { applied: count(&taken), remaining: count(&remaining), skipped })
    }

    /// The overlay must be unmounted. Discarding everything works even when the changes are past the limits.
    pub fn discard(&self, workspace: Workspace<'_>, request: &DiscardChanges) -> Result<Discarded> {
        let selection = Selection::parse(request.paths.as_deref(), request.path_encoding, &self.metadata().workspace)?;
        let _turn = self.take_turn();
        if selection.is_everything() {
            self.settle(workspace.directory)?;
            let discarded = Scan::new(self, workspace).ok().map(|scan| count(&Vec::from_iter(&scan.entries)));
            rebuild::clear(self, workspace.directory)?;
            Baseline::now(&self.directory)?.save(self)?;
            return Ok(Discarded { discarded, remaining: 0 });
        }
        let scan = self.scan(workspace)?;
        let mut chosen = scan.select(&selection)?;
        let Scan { entries, mut trees } = scan;
        for index in directories_above(&entries, &chosen, |entry| entry.was_dir() && !entry.is_dir()) {
            let Entry { path, new, .. } = &entries[index];
            if let Some(new) = new.filter(|_| request.force != Some(true)) {
                return Err(Error::conflict(format!(
                    "the sandbox replaced the directory {path} with a {}, so nothing was discarded; \
                     drop that too with `force`",
                    new.kind
                )));
            }
            chosen[index] = true;
        }
        let (taken, remaining) = split(&entries, &chosen);
        rebuild::build(self, workspace, &mut trees, &remaining, &[])?;
        drop(trees);
        journal::discard(self, workspace.directory, &taken)?;
        Ok(Discarded { discarded: Some(count(&taken)), remaining: count(&remaining) })
    }

    /// The sensitive changes that an apply would take, however many others there are.
    pub fn sensitive(&self, workspace: Workspace<'_>, request: &ApplyChanges) -> Result<Sensitive> {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let selection = Selection::parse(request.paths.as_deref(), request.path_encoding, &self.metadata().workspace)?;
        let _turn = self.take_turn();
        let Scan { entries, mut trees } = self.scan(workspace)?;
        let mut digest = KEY.build_hasher();
        for entry in entries.iter().filter(|entry| entry.sensitive) {
            (entry.path.bytes(), entry.new.map(|new| new.mode)).hash(&mut digest);
            if let Some(new) = entry.applied().filter(|new| !new.is_dir()) {
                // Of a file too large to have been shown, the start will do.
                let (start, (tree, path)) = (Node { size: new.size.min(MAX_DIFF_FILE_BYTES), ..new }, trees.of(entry));
                let content = tree.content(path, &start).step_with(|| format!("read {}", entry.path))?;
                (new.kind == FileType::Symlink, new.size, content).hash(&mut digest);
            }
        }
        let taken = entries.iter().filter(|entry| entry.sensitive && entry.counts() && selection.contains(&entry.path));
        Ok(Sensitive {
            paths: taken.take(MAX_NOTES).map(|entry| entry.path.lossy()).collect(),
            digest: digest.finish(),
        })
    }

    pub(crate) fn scan(&self, workspace: Workspace<'_>) -> Result<Scan> {
        self.settle(workspace.directory)?;
        Scan::new(self, workspace)
    }

    fn settle(&self, workspace: BorrowedFd<'_>) -> Result<Recovery> {
        let recovery = journal::recover(self, workspace)?;
        rebuild::restore_upper(self, workspace).step("open the sandbox's changes")?;
        Ok(recovery)
    }
}

/// The entries that are not chosen, lie above one that is, and pass `needed`.
fn directories_above(entries: &[Entry], chosen: &[bool], needed: fn(&Entry) -> bool) -> Vec<usize> {
    let mut next_chosen: Option<&Entry> = None;
    let mut above = Vec::new();
    for (index, entry) in entries.iter().enumerate().rev() {
        if chosen[index] {
            next_chosen = Some(entry);
        } else if needed(entry) && next_chosen.is_some_and(|below| below.path.is_within(&entry.path)) {
            above.push(index);
        }
    }
    above
}

fn split<'a>(entries: &'a [Entry], chosen: &[bool]) -> (Vec<&'a Entry>, Vec<&'a Entry>) {
    let those = |wanted| entries.iter().zip(chosen).filter(|(_, is)| **is == wanted).map(|(entry, _)| entry).collect();
    (those(true), those(false))
}

/// `git status` rewrites the index, so running it on both sides would otherwise be a conflict.
fn is_refreshed_index(entry: &Entry, entries: &[Entry]) -> bool {
    let git = entry.path.parent();
    entry.conflict
        && entry.path.name() == b"index"
        && sensitive::git_directory(&entry.path).is_some_and(|found| found == git)
        && scan::position(entries, &git).is_none()
        && entries.iter().filter(|other| other.path.is_within(&git)).count() == 1
}

fn count(entries: &[&Entry]) -> u64 {
    entries.iter().filter(|entry| entry.counts()).count() as u64
}

fn name_some(entries: &[&Entry], wanted: fn(&Entry) -> bool) -> Option<String> {
    const NAMED: usize = 5;
    let (own, implied): (Vec<&Entry>, _) =
        entries.iter().filter(|entry| wanted(entry)).partition(|entry| !entry.implied);
    let found = if own.is_empty() { implied } else { own };
    let names = found.iter().take(NAMED).map(|entry| entry.path.to_string()).collect::<Vec<_>>().join(", ");
    match found.len() {
        0 => None,
        1..=NAMED => Some(names),
        total => Some(format!("{names} and {} more", total - NAMED)),
    }
}
