//! Brings the sandbox's commits over as a new branch, where the host's repository has changed too. The host's refs,
//! `HEAD`, reflogs and index stay as they are, and `work_tree` decides what becomes of the files.
//!
//! It only plans. The journal writes the new refs with the objects.

mod work_tree;

use std::collections::BTreeSet;
use std::io;
use std::time::Instant;

use sandboxd_protocol::changes::{Branch, Skipped};
use sandboxd_protocol::{Error, Result};

use self::work_tree::Committed;
use crate::Metadata;
use crate::entry::{Entry, Trees};
use crate::git::carried::Carried;
use crate::git::compare::{TreeEntry, changed_paths, merge_bases};
use crate::git::hazards::{self, read_error};
use crate::git::index;
use crate::git::object_reader::ObjectReader;
use crate::git::objects::Id;
use crate::git::reflog::LogEntry;
use crate::git::refs::{self, Refs};
use crate::git::repository::Repository;
use crate::git::rescue::{self, Named, Orphan, Rescue};
use crate::limits::{MAX_INDEX_BYTES, MAX_MERGED_REFS, MAX_NOTES, MAX_REF_NAME_BYTES};
use crate::originals::Original;
use crate::path::RelPath;
use crate::plan::Plan;
use crate::sensitive::Rules;
use crate::view::View;

#[derive(Default)]
pub struct Branches {
    /// The files of the new refs, and those refs that are not branches.
    pub refs: Rescue,
    /// At most [`MAX_NOTES`]. Further branches are among the other refs.
    pub branches: Vec<Branch>,
    /// Indexes that the host only refreshed, and that the sandbox's can replace.
    pub refreshed: BTreeSet<RelPath>,
    /// What the changes that stay in the sandbox are to be merged from, once the host has the branch's commits.
    pub originals: Vec<(RelPath, Option<Original>)>,
    /// What `git merge` of the branches would write. Past [`MAX_NOTES`], one path stands for each branch's.
    pub sensitive: Vec<Carried>,
}

/// Takes out of `plan` what the branches stand for. `sandbox` has all the changes.
pub fn plan(
    metadata: &Metadata,
    repositories: &[Repository],
    rules: &Rules,
    plan: &mut Plan,
    sandbox: View,
    trees: &mut Trees,
    deadline: Instant,
) -> Result<Branches> {
    let (mut planned, mut new_refs) = (Branches::default(), 0);
    for repository @ Repository { path, .. } in repositories {
        let conflicts = Vec::from_iter(repository.state(View(&plan.taken)).filter(|entry| entry.conflict));
        if conflicts.is_empty() {
            continue;
        }
        let failed = |cause| history_error(path, cause);
        // As in `rescue`, the list is looked at before the refs are read.
        let hosts_list = trees.host.node(&refs::table_list(path)).map_err(failed)?;
        let objects = plan.taken[path.join(b"objects").range_in(&plan.taken, |entry| &entry.path)].to_vec();
        let mut sides = Sides {
            old: Refs::read(path, View::HOST, trees).map_err(|cause| read_error(path, cause))?,
            new: Refs::of_sandbox(path, sandbox, trees).map_err(|cause| read_error(path, cause))?,
            hosts: ObjectReader::open(path, View::HOST, trees, deadline).map_err(failed)?,
            all: ObjectReader::open(path, View(&objects), trees, deadline).map_err(failed)?,
        };
        sides.new.keep_logs_with(&sides.old.digits());
        if matches!(conflicts[..], [only] if only.path == path.join(b"index")) && sides.has_only_refreshed(path, trees)
        {
            planned.refreshed.insert(path.join(b"index"));
            continue;
        }
        hazards::check_objects(path, &sides.old, &sides.new, View(&objects), trees)?;
        let state = Vec::from_iter(repository.state(sandbox));
        let is_kept = |entry: &&Entry| View(&state).change(&entry.path).is_none();
        plan.taken.retain(is_kept);
        plan.remaining.retain(is_kept);
        note_worktrees(path, &state, &mut plan.skipped);

        let Unknown { mut tips, mut orphans, mut log } = sides.unknown_to_host(trees).map_err(failed)?;
        new_refs += tips.len() + orphans.len();
        if new_refs > MAX_MERGED_REFS {
            let cause =
                format!("the sandbox has more than {MAX_MERGED_REFS} new refs to bring over, with those in {path}");
            return Err(Error::limit(cause).advise(hazards::advice(path)));
        }
        let top = work_tree::find(path, sandbox, &mut trees.host);
        let (mut files, mut first) = (0, None);
        if let Some(tip) = sides.checked_out(path, sandbox, trees).map_err(failed)?
            && let Some(committed) = sides.committed(&tip, trees).map_err(failed)?
        {
            let was = sides.name_of(&tip);
            tips.retain(|(name, _)| *name != was);
            tips.insert(0, (was, tip));
            if let Some(top) = &top {
                let held = work_tree::hold_back(top, path, &committed, plan, &mut sides.all, trees).map_err(failed)?;
                files = held.files;
                planned.originals.extend(held.originals);
                work_tree::note_reverted(top, &committed, sandbox, &mut plan.skipped, &sides.all, trees)
                    .map_err(failed)?;
            }
            first = Some(committed);
        }

        let (after, mut named) = (View(&plan.taken), Named::new());
        for (index, (was, id)) in tips.into_iter().enumerate() {
            if planned.branches.len() == MAX_NOTES {
                orphans.push(Orphan::of_sandbox(&was, &id));
                continue;
            }
            let was = refs::branch_name(&was).unwrap_or(was);
            let committed = first.take().map_or_else(|| sides.committed(&id, trees), |known| Ok(Some(known)));
            let carried = |path, reason| Carried { path, reason, id: Some(id.clone()) };
            match committed.map(Option::unwrap_or_default) {
                Ok(committed) => {
                    let (top, room) =
                        (top.clone().unwrap_or_default(), MAX_NOTES.saturating_sub(planned.sensitive.len()));
                    let paths = work_tree::sensitive(&top, &committed, rules, &mut trees.host).take(room.max(1));
                    planned.sensitive.extend(paths.map(|path| carried(path, format!("as committed on {was}"))));
                }
                Err(cause) => {
                    planned.sensitive.push(carried(path.clone(), format!("what {was} changes is unknown: {cause}")));
                }
            }
            let name = free_name(metadata, (index > 0).then_some(&was), path, &sides.old, &named, after, trees)?;
            planned.branches.push(Branch {
                repository: path.lossy_or_dot(),
                work_tree: top.as_ref().map(RelPath::lossy_or_dot),
                name: refs::branch_name(&name).unwrap_or_default().lossy(),
                commit: id.to_string(),
                was: was.lossy(),
                files: std::mem::take(&mut files),
            });
            let log = ending_at(std::mem::take(&mut log), &id);
            named.insert(name, (id, log));
        }
        if let Some(id) = log.last().and_then(|entry| entry.new.clone()) {
            let (name, was) = (RelPath::default().join(b"reflog"), "entries of the sandbox's reflogs".into());
            orphans.push(Orphan { name, id, was, log });
        }
        if planned.branches.iter().all(|branch| branch.repository != path.lossy_or_dot()) {
            let reason = "the host's repository has changed too, so its refs, HEAD and index stay as they are".into();
            plan.skipped.push(Skipped { path: path.lossy_or_dot(), reason, withheld: true });
        }
        named.extend(planned.refs.name(&metadata.id, path, orphans, &sides.old, after, trees)?);
        let files = rescue::files_of(path, named, &sides.old, after, trees)?;
        planned.refs.add_files(path, files, hosts_list, after, trees)?;
    }
    Ok(planned)
}

struct Sides<'a> {
    /// The host's refs.
    old: Refs,
    /// The sandbox's.
    new: Refs,
    hosts: ObjectReader<'a>,
    /// The objects that the host has after the apply.
    all: ObjectReader<'a>,
}

/// What the sandbox's refs name and the host's do not.
#[derive(Default)]
struct Unknown {
    /// Branches with new commits.
    tips: Vec<(RelPath, Id)>,
    /// Tags, stashes and the like.
    orphans: Vec<Orphan>,
    /// The new commits in the reflogs, among them what was amended or rebased.
    log: Vec<LogEntry>,
}

impl Sides<'_> {
    /// For an index that is the only conflict. `git status` rewrites it, and editors run that all the time. The host's
    /// `HEAD` has not moved, or its reflog would be in conflict too.
    fn has_only_refreshed(&mut self, repository: &RelPath, trees: &mut Trees) -> bool {
        let Some(head) = self.old.checked_out().filter(|head| Some(*head) != self.new.checked_out()) else {
            return false;
        };
        let index = View::HOST.read(trees, &repository.join(b"index"), &mut { MAX_INDEX_BYTES });
        let Some(staged) = index.ok().flatten().and_then(|bytes| index::staged(&bytes)) else { return false };
        let staged = staged.into_iter().map(|(path, (mode, id))| (path, Some(TreeEntry { mode, id })));
        !self.old.log(&refs::head()).is_empty()
            && changed_paths(&mut self.hosts, trees, None, head).is_ok_and(|committed| staged.eq(committed))
    }

    /// The commit that the sandbox has moved its `HEAD` to, if it has. The reflog knows best: `HEAD` itself is the host's
    /// file until the sandbox switches branches, so it follows the host's own switches.
    fn checked_out(&mut self, repository: &RelPath, sandbox: View, trees: &mut Trees) -> io::Result<Option<Id>> {
        let head = refs::head();
        let hosts = BTreeSet::from_iter(self.old.log(&head).iter().map(LogEntry::line));
        let own = Vec::from_iter(self.new.log(&head).iter().filter(|entry| !hosts.contains(&entry.line())));
        if let Some((first, last)) = own.first().zip(own.last()) {
            return Ok(last.new.clone().filter(|_| last.new != first.old));
        }
        let Some(id) = self.new.checked_out().cloned() else { return Ok(None) };
        Ok((sandbox.change(&repository.concat(&head)).is_some() || self.is_new(trees, &id)?).then_some(id))
    }

    /// The sandbox's branch that is at `tip`, or `HEAD`.
    fn name_of(&self, tip: &Id) -> RelPath {
        let branches = self.new.values().filter(|(name, id)| *id == tip && refs::branch_name(name).is_some());
        let checked_out = self.new.symbolic.get(&refs::head());
        let best = branches.map(|(name, _)| name).min_by_key(|name| Some(*name) != checked_out);
        best.cloned().unwrap_or_else(refs::head)
    }

    /// What a merge of `tip` into the host's `HEAD` brings. `None` if the host's has all of its commits.
    fn committed(&mut self, tip: &Id, trees: &mut Trees) -> io::Result<Option<Committed>> {
        let shallow = &self.old.shallow | &self.new.shallow;
        let bases = match self.old.checked_out() {
            Some(head) => merge_bases(&mut self.all, trees, [head, tip], &shallow)?,
            None => Vec::new(),
        };
        if bases.contains(tip) {
            return Ok(None);
        }
        let mut committed = Committed::new();
        for base in bases.iter().map(Some).chain(bases.is_empty().then_some(None)) {
            committed.extend(changed_paths(&mut self.all, trees, base, tip)?);
        }
        Ok(Some(committed))
    }

    fn unknown_to_host(&mut self, trees: &mut Trees) -> io::Result<Unknown> {
        let (mut unknown, mut held) = (Unknown::default(), BTreeSet::new());
        let differing =
            self.new.values().filter(|(name, id)| **name != refs::head() && self.old.value(name) != Some(id));
        for (name, id) in Vec::from_iter(differing.map(|(name, id)| (name.clone(), id.clone()))) {
            let is_new = self.is_new(trees, &id)?;
            if is_new && refs::branch_name(&name).is_some() {
                self.all.commit(trees, &id)?;
                unknown.tips.push((name, id));
            } else if is_new || !self.old.exists(&name) && refs::is_shared(&name) {
                unknown.orphans.push(Orphan::of_sandbox(&name, &id));
                held.insert(id);
            }
        }
        let mut entries =
            Vec::from_iter(self.new.logs.iter().flat_map(|(name, log)| log.iter().map(move |it| (name, it))));
        entries.sort_by_key(|(_, entry)| entry.time);
        // Once earlier entries have expired, a commit may be named only as where an entry moved from.
        let logged = entries.into_iter().flat_map(|(name, entry)| {
            let is_stash = name.names().eq([&b"refs"[..], b"stash"]);
            entry.ids().map(move |id| (is_stash, id.clone(), LogEntry { new: Some(id.clone()), ..entry.clone() }))
        });
        for (is_stash, id, entry) in Vec::from_iter(logged) {
            if !held.insert(id.clone()) || !self.is_new(trees, &id)? {
                continue;
            } else if is_stash {
                let name = RelPath::default().join(format!("stash-{:.12}", id.to_string()).as_bytes());
                unknown
                    .orphans
                    .push(Orphan { was: "a stash of the sandbox's".into(), ..Orphan::of_sandbox(&name, &id) });
            } else {
                let old = unknown.log.last().and_then(|last| last.new.clone());
                unknown.log.push(LogEntry { old, ..entry });
            }
        }
        Ok(unknown)
    }

    fn is_new(&mut self, trees: &mut Trees, id: &Id) -> io::Result<bool> {
        Ok(!self.hosts.has(trees, id)? && self.all.has(trees, id)?)
    }
}

/// Names the linked worktrees that the sandbox added, among the changes in `state` that are left out.
fn note_worktrees(repository: &RelPath, state: &[&Entry], skipped: &mut Vec<Skipped>) {
    let reason = "the host's repository has changed too, so this worktree's entry is left out, and its files are plain \
        files; a ref keeps its commits";
    let worktrees = repository.join(b"worktrees");
    let added = state.iter().filter(|it| it.is_dir() && !it.was_dir() && it.path.parent() == worktrees);
    let notes = added.map(|entry| Skipped { path: entry.path.lossy(), reason: reason.into(), withheld: true });
    skipped.extend(notes.take(MAX_NOTES.saturating_sub(skipped.len())));
}

/// Git expects a ref's log to end at its value.
fn ending_at(mut log: Vec<LogEntry>, tip: &Id) -> Vec<LogEntry> {
    if let Some(last) = log.last().filter(|last| last.new.as_ref() != Some(tip)) {
        let message = b"sbx apply --merge".into();
        log.push(LogEntry { old: last.new.clone(), new: Some(tip.clone()), message, ..last.clone() });
    }
    log
}

/// `refs/heads/sbx/NAME`, then the sandbox's own name for any branch but the first, and a number if that is taken.
fn free_name(
    metadata: &Metadata,
    branch: Option<&RelPath>,
    repository: &RelPath,
    hosts: &Refs,
    named: &Named,
    after: View,
    trees: &mut Trees,
) -> Result<RelPath> {
    // A branch named `sbx` leaves no room for a directory of that name.
    let prefix = if hosts.exists(&refs::heads().join(b"sbx")) { "sbx-" } else { "sbx/" };
    let full = |label: &str| RelPath::parse(format!("refs/heads/{prefix}{label}").as_bytes()).unwrap_or_default();
    let is_fit =
        |label: &String| !label.contains('/') && label.len() < MAX_REF_NAME_BYTES - 32 && refs::is_valid(&full(label));
    let label = metadata.name.clone().filter(is_fit).unwrap_or_else(|| metadata.id.clone());
    let longer = branch.and_then(|branch| String::from_utf8(branch.bytes()).ok()).map(|it| it.replace('/', "-"));
    let label = longer.map(|branch| format!("{label}-{branch}")).filter(is_fit).unwrap_or(label);
    let mut name = full(&label);
    for number in 2u64.. {
        if !named.contains_key(&name) && !rescue::is_used(&name, repository, hosts, after, trees)? {
            break;
        }
        name = full(&format!("{label}-{number}"));
    }
    Ok(name)
}

fn history_error(repository: &RelPath, cause: io::Error) -> Error {
    Error::conflict(format!("the commits in {repository} cannot be brought over as a branch: {cause}"))
        .advise(hazards::advice(repository))
}
