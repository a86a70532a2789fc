//! Compares commits: where two lines of history part, and at which paths two trees differ.

use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::io;

use super::object_reader::ObjectReader;
use super::objects::Id;
use super::pack::damaged;
use crate::entry::Trees;
use crate::limits::{MAX_DEPTH, MAX_ENTRIES, MAX_PATH_BYTES, MAX_TRACKED_PATH_BYTES, MAX_WALKED_COMMITS};
use crate::path::RelPath;

const DIRECTORY: u32 = 0o040000;
const FILE: u32 = 0o100000;
pub const SYMLINK: u32 = 0o120000;
pub const SUBMODULE: u32 = 0o160000;

/// What a tree or the index has under a name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TreeEntry {
    pub mode: u32,
    pub id: Id,
}

/// The best common ancestors, as `git merge-base --all` finds them. A commit in `shallow` has no parents.
pub fn merge_bases(
    objects: &mut ObjectReader,
    trees: &mut Trees,
    tips: [&Id; 2],
    shallow: &BTreeSet<Id>,
) -> io::Result<Vec<Id>> {
    // Each commit is marked with the tips that lead to it, and with whether a common ancestor does.
    const BOTH: u8 = 0b011;
    const STALE: u8 = 0b100;
    let mut known = BTreeMap::<Id, (u8, u64, Vec<Id>)>::new();
    let (mut waiting, mut unsettled) = (BinaryHeap::new(), BTreeSet::new());
    let mut next = vec![(tips[0].clone(), 0b001), (tips[1].clone(), 0b010)];
    let (mut marked, mut parents_held) = (0, 0);
    loop {
        for (id, marks) in next {
            marked += 1;
            if marked.max(parents_held) > MAX_WALKED_COMMITS {
                return Err(io::Error::other(format!(
                    "the two sides are more than {MAX_WALKED_COMMITS} commits apart"
                )));
            }
            let (had, time, parents) = match known.remove(&id) {
                Some(commit) => commit,
                None => objects.commit(trees, &id).map(|commit| (0, commit.time, commit.parents))?,
            };
            parents_held += if had == 0 { parents.len() } else { 0 };
            if had | marks != had {
                // Among commits of the same second, the one that was reached first goes first.
                waiting.push((time, usize::MAX - marked, id.clone()));
                if (had | marks) & STALE == 0 {
                    unsettled.insert(id.clone())
                } else {
                    unsettled.remove(&id)
                };
            }
            known.insert(id, (had | marks, time, parents));
        }
        let Some((.., id)) = waiting.pop().filter(|_| !unsettled.is_empty()) else { break };
        unsettled.remove(&id);
        let (marks, _, parents) = &known[&id];
        let marks = if *marks == BOTH { BOTH | STALE } else { *marks };
        next = parents.iter().filter(|_| !shallow.contains(&id)).map(|parent| (parent.clone(), marks)).collect();
    }
    Ok(known.into_iter().filter(|(_, (marks, ..))| *marks == BOTH).map(|(id, _)| id).collect())
}

/// What commit `new` has at each path, but for directories, where it differs from `old`.
pub fn changed_paths(
    objects: &mut ObjectReader,
    trees: &mut Trees,
    old: Option<&Id>,
    new: &Id,
) -> io::Result<BTreeMap<RelPath, Option<TreeEntry>>> {
    let mut tree_of = |id| objects.commit(trees, id).map(|commit| commit.tree);
    let mut waiting = vec![(RelPath::default(), old.map(&mut tree_of).transpose()?, Some(tree_of(new)?))];
    let (mut changed, mut paths, mut bytes) = (BTreeMap::new(), 0, 0);
    while let Some((directory, old, new)) = waiting.pop() {
        let (old, new) = (read_tree(objects, trees, old)?, read_tree(objects, trees, new)?);
        for name in old.keys().filter(|name| !new.contains_key(*name)).chain(new.keys()) {
            let sides = [old.get(name), new.get(name)];
            if sides[0] == sides[1] {
                continue;
            }
            let path = directory.join(name);
            // A few small trees that name each other many times can stand for any number of paths.
            (paths, bytes) = (paths + 1, bytes + path.len());
            let is_deep = path.len() > MAX_TRACKED_PATH_BYTES || path.names().count() > MAX_DEPTH;
            if paths > MAX_ENTRIES || bytes > MAX_PATH_BYTES || is_deep {
                return Err(io::Error::other("a commit changes too many paths, or too deep ones"));
            }
            let subtrees = sides.map(|side| side.filter(|it| it.mode == DIRECTORY).map(|it| it.id.clone()));
            if let [old @ Some(_), new] | [old, new @ Some(_)] = subtrees {
                waiting.push((path.clone(), old, new));
            }
            let [old, new] = sides.map(|side| side.filter(|it| it.mode != DIRECTORY));
            if old != new {
                changed.insert(path, new.cloned());
            }
        }
    }
    Ok(changed)
}

/// What a commit has at a path.
pub fn entry_at(
    objects: &mut ObjectReader,
    trees: &mut Trees,
    commit: &Id,
    path: &RelPath,
) -> io::Result<Option<TreeEntry>> {
    let mut found = Some(TreeEntry { mode: DIRECTORY, id: objects.commit(trees, commit)?.tree });
    for name in path.names() {
        found = read_tree(objects, trees, found.filter(|it| it.mode == DIRECTORY).map(|it| it.id))?.remove(name);
    }
    Ok(found)
}

fn read_tree(
    objects: &mut ObjectReader,
    trees: &mut Trees,
    id: Option<Id>,
) -> io::Result<BTreeMap<Vec<u8>, TreeEntry>> {
    let Some(id) = id else { return Ok(BTreeMap::new()) };
    // Git knows the empty tree without storing it.
    let content = if id.is_of("tree", 0, io::empty())? { Vec::new() } else { objects.read(trees, &id, "tree")? };
    parse_tree(&content, id.bytes().len()).ok_or_else(damaged)
}

/// `None` also for a name that is there twice, since git might take the other one.
pub fn parse_tree(mut rest: &[u8], id_bytes: usize) -> Option<BTreeMap<Vec<u8>, TreeEntry>> {
    let mut entries = BTreeMap::new();
    while !rest.is_empty() {
        let head = rest.split_off(..rest.iter().position(|byte| *byte == 0)?)?;
        let (mode, name) = head.split_at(head.iter().position(|byte| *byte == b' ')?);
        let mode = canonical_mode(u32::from_str_radix(str::from_utf8(mode).ok()?, 8).ok()?);
        let name = Some(&name[1..]).filter(|name| !matches!(*name, b"" | b"." | b"..") && !name.contains(&b'/'))?;
        let entry = TreeEntry { mode, id: Id::new(&rest.split_off(..=id_bytes)?[1..])? };
        entries.insert(name.to_vec(), entry).is_none().then_some(())?;
    }
    Some(entries)
}

/// As git reads a mode, so that `40755` hides no directory.
fn canonical_mode(mode: u32) -> u32 {
    match mode & 0o170000 {
        FILE => FILE | if mode & 0o100 == 0 { 0o644 } else { 0o755 },
        kind @ (DIRECTORY | SYMLINK) => kind,
        _ => SUBMODULE,
    }
}
