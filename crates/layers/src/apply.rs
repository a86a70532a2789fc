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
use crate::entry::{Entry, Trees, count};
use crate::git::carried::Carried;
use crate::git::repository::Repository;
use crate::git::rescue::{self, Rescue};
use crate::journal::{self, Recovery, Rest};
use crate::limits::{MAX_DIFF_FILE_BYTES, MAX_NOTES, MERGE_TIME};
use crate::merge::{self, Merges};
use crate::path::Selection;
use crate::plan::Plan;
use crate::scan::Scan;
use crate::sensitive::{Rules, git_directory};
use crate::tree::Node;
use crate::view::View;
use crate::{Layer, Workspace, disk, originals, rebuild};

/// How many paths an error names.
const NAMED: usize = 5;

#[derive(Debug, PartialEq, Eq)]
pub struct Sensitive {
    /// The paths of the sensitive changes and of what commits and refs carry, at most [`MAX_NOTES`].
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
        let mut plan = Plan::new(&entries, &repositories, &selection);
        // Before a branch takes any out of the plan: those reach the host's files with the next `git merge`.
        let sensitive = name_some(&plan.taken, |entry| entry.sensitive, |_| None);
        let (merge, deadline) = (request.merge == Some(true), Instant::now() + MERGE_TIME);
        let rules = merge.then(|| Rules::new(workspace.protect));
        let (branches, rescue) = self.plan_refs(&entries, &repositories, rules, &mut plan, &mut trees, deadline)?;
        let Branches { refs: branch_refs, branches, refreshed, originals, sensitive: committed } = branches;
        let Rescue { entries: mut made, rescued, more, sensitive: replacements } = rescue;
        let Plan { mut taken, remaining, skipped } = plan;
        let sensitive = sensitive.into_iter().chain(name_carried(&committed)).chain(name_carried(&replacements));
        let sensitive = sensitive.reduce(|some, more| format!("{some}, {more}"));

        let conflicts = Vec::from_iter(taken.iter().copied().filter(|it| it.conflict && !refreshed.contains(&it.path)));
        let Merges { merged, mut files, refused } = if merge {
            merge::plan(self, &conflicts, &mut trees, deadline).map_err(not_applied)?
        } else {
            Merges::default()
        };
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
        let mut plan = Plan::new(&entries, &repositories, &selection);
        let taken = plan.taken.iter().filter(|entry| entry.sensitive && entry.counts());
        let mut paths = Vec::from_iter(taken.take(MAX_NOTES).map(|entry| entry.path.lossy()));
        let rules = (request.merge == Some(true)).then(|| Rules::new(workspace.protect));
        let deadline = Instant::now() + MERGE_TIME;
        let (branches, rescue) = self.plan_refs(&entries, &repositories, rules, &mut plan, &mut trees, deadline)?;
        for Carried { path, id, .. } in branches.sensitive.iter().chain(&rescue.sensitive) {
            (path, id.as_ref().map(|id| id.bytes())).hash(&mut digest);
            if paths.len() < MAX_NOTES && !paths.contains(&path.lossy_or_dot()) {
                paths.push(path.lossy_or_dot());
            }
        }
        Ok(Sensitive { paths, digest: digest.finish() })
    }

    /// What an apply does to the repositories. `merge` has the rules for the branches of an apply that merges.
    fn plan_refs(
        &self,
        entries: &[Entry],
        repositories: &[Repository],
        merge: Option<Rules>,
        plan: &mut Plan,
        trees: &mut Trees,
        deadline: Instant,
    ) -> Result<(Branches, Rescue)> {
        let (metadata, sandbox) = (self.metadata(), Vec::from_iter(entries));
        let branches =
            merge.map(|rules| branch::plan(metadata, repositories, &rules, plan, View(&sandbox), trees, deadline));
        let branches = branches.transpose().map_err(not_applied)?.unwrap_or_default();
        let rescue = rescue::plan(metadata, repositories, View(&plan.taken), View(&sandbox), trees);
        Ok((branches, rescue.map_err(not_applied)?))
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

fn not_applied(error: Error) -> Error {
    error.advise("nothing was applied")
}

/// The first few, each with its reason.
fn name_carried(carried: &[Carried]) -> Option<String> {
    let names = carried.iter().take(NAMED).map(|Carried { path, reason, .. }| format!("{path} ({reason})"));
    let names = names.reduce(|names, name| format!("{names}, {name}"))?;
    Some(if carried.len() > NAMED { format!("{names} and more") } else { names })
}

/// The first few of the wanted entries, each with its reason if it has one.
fn name_some<'a>(
    entries: &[&Entry],
    wanted: impl Fn(&Entry) -> bool,
    reason: impl Fn(&Entry) -> Option<&'a String>,
) -> Option<String> {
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
