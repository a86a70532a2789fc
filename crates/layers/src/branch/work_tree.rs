//! Decides what becomes of the sandbox's files when its commits come over as a branch.
//!
//! `git merge` refuses to write over a file that differs from the host's index, even with the same content. So the apply
//! writes no file that the branch changes:
//!
//! | The sandbox's file | Goes |
//! |---|---|
//! | is not changed by the branch | to the host, as always |
//! | is what the branch has | nowhere: `git merge` brings it |
//! | has uncommitted changes on top of the branch's | nowhere yet: it stays in the sandbox for a later apply |
//! | is the host's again, by an uncommitted revert or removal | nowhere, with a note: `git merge` brings the branch's |

use std::collections::BTreeMap;
use std::io;

use sandboxd_protocol::changes::Skipped;
use sandboxd_protocol::files::FileType;

use crate::entry::{Entry, Trees};
use crate::git::compare::{SUBMODULE, SYMLINK, TreeEntry};
use crate::git::object_reader::ObjectReader;
use crate::git::repository::git_directory_of;
use crate::limits::{MAX_HASHED_BYTES, MAX_MERGE_FILE_BYTES, MAX_NOTES, MAX_ORIGINALS_BYTES};
use crate::originals::Original;
use crate::path::RelPath;
use crate::plan::Plan;
use crate::sensitive::Rules;
use crate::tree::Tree;
use crate::view::View;

/// What a branch has at each path that it changes, from the top of the work tree.
pub type Committed = BTreeMap<RelPath, Option<TreeEntry>>;

#[derive(Default)]
pub struct HeldBack {
    /// How many files are left to the branch, in whole or in part.
    pub files: u64,
    /// The branch's version of each file that stays in the sandbox.
    pub originals: Vec<(RelPath, Option<Original>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Destination {
    Host,
    Branch,
    Sandbox,
}

/// The top of a repository's work tree. That of a submodule is found only if one of `changes` is in it.
pub fn find(repository: &RelPath, changes: View, host: &mut Tree) -> Option<RelPath> {
    if repository.name() == b".git" {
        return Some(repository.parent());
    }
    let mut last = RelPath::default();
    changes.0.iter().find_map(|entry| {
        let before = std::mem::replace(&mut last, entry.path.parent());
        last.prefixes().find(|top| !before.is_within(top) && git_directory_of(host, top).as_ref() == Some(repository))
    })
}

/// Takes the files that the branch changes out of those that `plan` writes.
pub fn hold_back(
    top: &RelPath,
    repository: &RelPath,
    committed: &Committed,
    plan: &mut Plan,
    objects: &mut ObjectReader,
    trees: &mut Trees,
) -> io::Result<HeldBack> {
    let (mut held, mut room) = (HeldBack::default(), MAX_ORIGINALS_BYTES / 2);
    let mut destinations = vec![Destination::Host; plan.taken.len()];
    // A file of the host's that is held back, where the sandbox has a directory.
    let mut in_the_way: Option<&RelPath> = None;
    for (entry, destination) in plan.taken.iter().zip(&mut destinations) {
        let file = entry.path.strip(top).and_then(|path| committed.get(&path)).map(Option::as_ref);
        let is_file = [entry.old, entry.new].iter().flatten().any(|node| !node.is_dir());
        match file.filter(|file| is_file && file.is_none_or(|it| it.mode != SUBMODULE)) {
            Some(file) if !entry.path.is_within(repository) => {
                objects.check_time()?;
                held.files += 1;
                *destination =
                    if is_committed(entry, file, trees)? { Destination::Branch } else { Destination::Sandbox };
                if *destination == Destination::Sandbox {
                    let original = file.and_then(|file| original(entry, file, objects, trees, &mut room));
                    held.originals.push((entry.path.clone(), original));
                }
                if entry.is_dir() {
                    in_the_way = Some(&entry.path);
                }
            }
            _ if in_the_way.is_some_and(|above| entry.path.is_within(above)) => *destination = Destination::Sandbox,
            _ => {}
        }
    }
    follow_with_directories(plan, &mut destinations);

    let those = |wanted| plan.taken.iter().zip(&destinations).filter(move |(_, to)| **to == wanted).map(|(it, _)| *it);
    let (taken, left) = (Vec::from_iter(those(Destination::Host)), Vec::from_iter(those(Destination::Sandbox)));
    let reason = "it has uncommitted changes on top of the sandbox's commits, and stays in the sandbox; \
        merge the branch, then apply again with `merge`";
    let notes = left.iter().filter(|entry| !entry.is_dir()).take(MAX_NOTES.saturating_sub(plan.skipped.len()));
    plan.skipped.extend(notes.map(|entry| Skipped { path: entry.path.lossy(), reason: reason.into(), withheld: true }));
    plan.taken = taken;
    plan.remaining.extend(left);
    plan.remaining.sort_by(|one, other| one.path.cmp(&other.path));
    Ok(held)
}

/// Notes the files that the branch changes and that the sandbox has since put back as the host has them. Such a file is
/// not among the `changes`, so nothing can keep it.
pub fn note_reverted(
    top: &RelPath,
    committed: &Committed,
    changes: View,
    skipped: &mut Vec<Skipped>,
    objects: &ObjectReader,
    trees: &mut Trees,
) -> io::Result<()> {
    let reason = "the sandbox reverted or removed it after committing it, and `git merge` brings the committed version";
    for (path, file) in committed.iter().filter(|(_, file)| file.as_ref().is_none_or(|it| it.mode != SUBMODULE)) {
        objects.check_time()?;
        let path = top.concat(path);
        if skipped.len() >= MAX_NOTES || changes.change(&path).is_some() {
            continue;
        }
        let node = trees.host.node(&path).unwrap_or_default();
        let hosts = Entry { source: Some(path.clone()), ..Entry::new(path, node, node) };
        if !is_committed(&hosts, file.as_ref(), trees).unwrap_or(false) {
            skipped.push(Skipped { path: hosts.path.lossy(), reason: reason.into(), withheld: true });
        }
    }
    Ok(())
}

/// The sensitive paths that `git merge` of the branch writes, whatever the sandbox's own files are.
pub fn sensitive(
    top: &RelPath,
    committed: &Committed,
    rules: &Rules,
    host: &mut Tree,
) -> impl Iterator<Item = RelPath> {
    let is_changed = |path: &RelPath| path.strip(top).is_some_and(|path| committed.contains_key(&path));
    committed.iter().filter_map(move |(path, file)| {
        let kind = if file.as_ref().is_some_and(|it| it.mode == SYMLINK) { FileType::Symlink } else { FileType::File };
        Some(top.concat(path)).filter(|path| rules.cover(path, kind, host, is_changed))
    })
}

/// A new directory is made where its content goes, and an old one is not removed while something in it stays.
fn follow_with_directories(plan: &Plan, destinations: &mut [Destination]) {
    for (index, entry) in plan.taken.iter().enumerate().rev().filter(|(_, it)| it.is_dir() != it.was_dir()) {
        let beneath = &destinations[index + 1..entry.path.range_in(&plan.taken, |it| &it.path).end];
        destinations[index] = if entry.was_dir() {
            match destinations[index] {
                Destination::Host if beneath.iter().all(|to| *to == Destination::Host) => continue,
                Destination::Host if entry.new.is_none() => Destination::Branch,
                Destination::Host => Destination::Sandbox,
                held_back => held_back,
            }
        } else if beneath.contains(&Destination::Host)
            || beneath.is_empty() && destinations[index] != Destination::Branch
        {
            continue;
        } else if beneath.is_empty()
            || beneath.contains(&Destination::Sandbox)
            || !View(&plan.remaining).changes_within(&entry.path).is_empty()
        {
            Destination::Sandbox
        } else {
            Destination::Branch
        };
    }
}

/// Whether the sandbox has at the entry's path just what the branch has.
fn is_committed(entry: &Entry, file: Option<&TreeEntry>, trees: &mut Trees) -> io::Result<bool> {
    let new = entry.applied().filter(|new| !new.is_dir());
    let Some((new, file)) = new.zip(file) else { return Ok(new.is_none() && file.is_none()) };
    let (tree, path) = trees.of(entry);
    Ok(match new.kind {
        FileType::Symlink => file.mode == SYMLINK && file.id.is_of("blob", new.size, &tree.target(path)?[..])?,
        _ if file.mode == SYMLINK || (file.mode ^ new.mode) & 0o100 != 0 => false,
        _ => new.size <= MAX_HASHED_BYTES && file.id.is_of("blob", new.size, tree.file(path)?)?,
    })
}

fn original(
    entry: &Entry,
    file: &TreeEntry,
    objects: &mut ObjectReader,
    trees: &mut Trees,
    room: &mut u64,
) -> Option<Original> {
    let content = objects.read(trees, &file.id, "blob").ok().filter(|it| file.mode != SYMLINK && !it.contains(&0))?;
    *room = room.checked_sub(Some(content.len() as u64).filter(|size| *size <= MAX_MERGE_FILE_BYTES)?)?;
    // Git records only whether a file is executable, so any other difference of the sandbox's mode is no change.
    let own = entry.new.or(entry.old).map(|node| node.mode).filter(|mode| (mode ^ file.mode) & 0o100 == 0);
    Some(Original { mode: own.unwrap_or(file.mode & 0o777), content })
}
