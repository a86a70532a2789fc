//! Applies a layer's changes: merges if asked to, refuses conflicts and sensitive changes that the caller has not
//! allowed, and hands the rest to the journal.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::LazyLock;
use std::time::Instant;

use sandboxd_protocol::changes::{Applied, ApplyChanges};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::files::FileType;
use sandboxd_protocol::{Error, Result};

use crate::branch::{self, Branches};
use crate::entry::{Entry, count};
use crate::git::rescue::{self, Rescue};
use crate::journal::{self, Recovery, Rest};
use crate::limits::{MAX_DIFF_FILE_BYTES, MAX_NOTES, MERGE_TIME};
use crate::merge::{self, Merges};
use crate::path::Selection;
use crate::plan::Plan;
use crate::scan::Scan;
use crate::sensitive::git_directory;
use crate::tree::Node;
use crate::view::View;
use crate::{Layer, Workspace, disk, originals, rebuild};

#[derive(Debug, PartialEq, Eq)]
pub struct Sensitive {
    /// The paths of the sensitive changes, at most [`MAX_NOTES`].
    pub paths: Vec<String>,
    /// A hash of the name, mode and content of every sensitive change, and for a merge of the host's version. Its key is
    /// random, so it can be compared only within this process.
    pub digest: u64,
}

impl Layer {
    /// Finishes or undoes an apply or discard that was interrupted. Call it at start, before mounting; every call
    /// that takes a [`Workspace`] also begins with it.
    pub fn recover(&self, workspace: BorrowedFd<'_>) -> Result<Recovery> {
        let _guard = self.lock();
        self.finish_interrupted(workspace)
    }

    /// The overlay must be unmounted.
    pub fn apply(&self, workspace: Workspace<'_>, request: &ApplyChanges) -> Result<Applied> {
        let selection = Selection::parse(request.paths.as_deref(), request.path_encoding, &self.metadata().workspace)?;
        let _guard = self.lock();
        let scan = self.scan(workspace)?;
        scan.check_named(&selection)?;
        let Scan { entries, repositories, mut trees } = scan;
        let (mut plan, sandbox) = (Plan::new(&entries, &repositories, &selection), Vec::from_iter(&entries));
        // What a branch carries reaches the host's files with the next `git merge`, so it is sensitive too.
        let sensitive = name_some(&plan.taken, |entry| entry.sensitive, |_| None);
        let (merge, deadline) = (request.merge == Some(true), Instant::now() + MERGE_TIME);
        let not_applied = |error: Error| error.advise("nothing was applied");
        let Branches { refs: branch_refs, branches, refreshed, originals } = if merge {
            branch::plan(self.metadata(), &repositories, &mut plan, View(&sandbox), &mut trees, deadline)
                .map_err(not_applied)?
        } else {
            Branches::default()
        };
        let Plan { mut taken, remaining, skipped } = plan;
        let rescue = rescue::plan(self.metadata(), &repositories, View(&taken), View(&sandbox), &mut trees);
        let Rescue { entries: mut made, rescued, more } = rescue.map_err(not_applied)?;

        let conflicts = Vec::from_iter(taken.iter().copied().filter(|it| it.conflict && !refreshed.contains(&it.path)));
        let Merges { merged, mut files, refused } =
            if merge { merge::plan(self, &conflicts, &mut trees, deadline)? } else { Merges::default() };
        let unsettled = name_some(&conflicts, |it| !merged.contains_key(&it.path), |it| refused.get(&it.path));
        if let Some(paths) = unsettled.filter(|_| request.overwrite != Some(true)) {
            return Err(Error::conflict(if merge {
                format!(
                    "nothing was applied, because what both sides changed cannot be merged: {paths}; \
                     apply other paths, discard these, or add `overwrite` to replace the host's version of these alone"
                )
            } else {
                format!(
                    "the host changed {paths} since the sandbox was made, so nothing was applied; keep both sides' \
                     work with `merge`, apply other paths, discard these, or replace the host's with `overwrite`"
                )
            }));
        }
        if let Some(paths) = sensitive.filter(|_| request.force != Some(true)) {
            return Err(Error::denied(format!(
                "nothing was applied, because the host may later execute what is sensitive: {paths}; \
                 read it, then apply with `force`, or discard it"
            )));
        }
        // Those that need a second look come first.
        files.sort_by_key(|file| file.base_commit.is_none());
        let applied = Applied {
            applied: count(&taken),
            remaining: count(&remaining),
            skipped,
            rescued: [branch_refs.rescued, rescued].concat(),
            more_rescued: branch_refs.more + more,
            more_merged: files.drain(files.len().min(MAX_NOTES)..).count() as u64,
            merged: files,
            branches,
        };
        made.extend(branch_refs.entries.into_iter().chain(merged));
        taken.retain(|entry| !made.contains_key(&entry.path));
        taken.extend(made.values());
        taken.sort_by(|one, other| one.path.cmp(&other.path));
        rebuild::build(self, workspace, &mut trees, &remaining, &taken)?;
        originals::amend(self.directory.as_fd(), &originals)
            .step("keep the originals of the remaining changes")
            .map_err(|error| not_applied(disk::blame_state(error)))?;
        let rest = if remaining.is_empty() { Rest::Nothing } else { Rest::Changes };
        journal::apply(self, workspace.directory, &taken, trees, rest)?;
        Ok(applied)
    }

    /// The sensitive changes that an apply would take, however many others there are.
    pub fn sensitive(&self, workspace: Workspace<'_>, request: &ApplyChanges) -> Result<Sensitive> {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let selection = Selection::parse(request.paths.as_deref(), request.path_encoding, &self.metadata().workspace)?;
        let _guard = self.lock();
        let Scan { entries, repositories, mut trees } = self.scan(workspace)?;
        let mut digest = KEY.build_hasher();
        for entry in entries.iter().filter(|entry| entry.sensitive) {
            (entry.path.bytes(), entry.new.map(|new| new.mode)).hash(&mut digest);
            if let Some(old) = entry.old.filter(|old| request.merge == Some(true) && !old.is_dir()) {
                (old.inode, old.mode, old.size, old.modified, old.changed).hash(&mut digest);
            }
            if let Some(new) = entry.applied().filter(|new| !new.is_dir()) {
                // Of a file too large to have been shown, the start will do.
                let (start, (tree, path)) = (Node { size: new.size.min(MAX_DIFF_FILE_BYTES), ..new }, trees.of(entry));
                let content = tree.content(path, &start).step_with(|| format!("read {}", entry.path))?;
                (new.kind == FileType::Symlink, new.size, content).hash(&mut digest);
            }
        }
        let plan = Plan::new(&entries, &repositories, &selection);
        let taken = plan.taken.iter().filter(|entry| entry.sensitive && entry.counts());
        Ok(Sensitive {
            paths: taken.take(MAX_NOTES).map(|entry| entry.path.lossy()).collect(),
            digest: digest.finish(),
        })
    }

    pub(crate) fn scan(&self, workspace: Workspace<'_>) -> Result<Scan> {
        self.finish_interrupted(workspace.directory)?;
        Scan::new(self, workspace)
    }

    pub(crate) fn finish_interrupted(&self, workspace: BorrowedFd<'_>) -> Result<Recovery> {
        let recovery = journal::recover(self, workspace)?;
        rebuild::restore_upper(self, workspace).step("open the sandbox's changes")?;
        Ok(recovery)
    }
}

/// The first few of the wanted entries, each with its reason if it has one.
fn name_some<'a>(
    entries: &[&Entry],
    wanted: impl Fn(&Entry) -> bool,
    reason: impl Fn(&Entry) -> Option<&'a String>,
) -> Option<String> {
    const NAMED: usize = 5;
    let (own, implied): (Vec<&Entry>, _) =
        entries.iter().filter(|entry| wanted(entry)).partition(|entry| !entry.implied);
    let mut found = if own.is_empty() { implied } else { own };
    // The user's own files say more than git's.
    found.sort_by_cached_key(|entry| !entry.sensitive && git_directory(&entry.path).is_some());
    let name = |entry: &&Entry| match reason(entry) {
        Some(reason) => format!("{} ({reason})", entry.path),
        None => entry.path.to_string(),
    };
    let names = found.iter().take(NAMED).map(name).collect::<Vec<_>>().join(", ");
    match found.len() {
        0 => None,
        1..=NAMED => Some(names),
        total => Some(format!("{names} and {} more (`sbx diff` marks them all)", total - NAMED)),
    }
}
