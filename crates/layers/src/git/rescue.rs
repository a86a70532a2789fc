//! Keeps reachable the commits that an apply would leave without a name, by adding refs under `refs/sbx/SANDBOX-ID`.
//!
//! It only plans. The refs are written by the journal with the changes, so that the host gets both or neither.

use std::collections::{BTreeMap, BTreeSet};

use sandboxd_protocol::Result;
use sandboxd_protocol::changes::Rescued;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::files::FileType;

use super::carried::{self, Carried};
use super::hazards::{self, read_error, refusal};
use super::objects::{Id, Objects};
use super::reflog::LogEntry;
use super::refs::{self, Refs};
use super::reftable;
use super::repository::{Kind, Repository};
use crate::Metadata;
use crate::entry::{Entry, Trees};
use crate::limits::{MAX_NOTES, MAX_REF_DEPTH, MAX_REF_NAME_BYTES, MAX_REFS_BYTES};
use crate::path::RelPath;
use crate::tree::Node;
use crate::view::View;

#[derive(Default)]
pub struct Rescue {
    /// The files and directories to write. They take the place of any change at the same path.
    pub entries: BTreeMap<RelPath, Entry>,
    /// The new refs, at most [`MAX_NOTES`].
    pub rescued: Vec<Rescued>,
    /// How many refs there are beyond those.
    pub more: u64,
    /// The refs that the apply changes and that are sensitive.
    pub sensitive: Vec<Carried>,
}

/// An object that needs a ref.
pub struct Orphan {
    /// For the ref, beneath the sandbox's prefix.
    pub name: RelPath,
    pub id: Id,
    /// What named it, in words.
    pub was: String,
    pub log: Vec<LogEntry>,
}

impl Orphan {
    pub fn of_sandbox(name: &RelPath, id: &Id) -> Self {
        let (was, log) = (format!("the sandbox's {}", name.lossy()), Vec::new());
        Self { name: RelPath::default().join(b"sandbox").concat(&short(name)), id: id.clone(), was, log }
    }
}

/// `after` has the changes that the apply takes, and `sandbox` all of them. It fails if no ref can make them safe.
pub fn plan(
    metadata: &Metadata,
    repositories: &[Repository],
    after: View,
    sandbox: View,
    trees: &mut Trees,
) -> Result<Rescue> {
    let mut rescue = Rescue::default();
    for repository @ Repository { path, kind } in repositories.iter().filter(|it| it.kind != Kind::New) {
        hazards::check_files(repository, after, sandbox, trees)?;
        let is_empty_and_removed = after.change(&path.join(b"objects")).is_some_and(|entry| entry.new.is_none());
        if *kind != Kind::Host || is_empty_and_removed || !refs::are_changed(path, after) {
            continue;
        }
        // A file that the rescue writes replaces what was seen before the refs were read. The journal checks that the
        // host still has that, so a commit that the host makes meanwhile is a conflict.
        let hosts_list = trees.host.node(&refs::table_list(path)).map_err(|cause| read_error(path, cause))?;
        let mut read = |view| Refs::read(path, view, trees).map_err(|cause| read_error(path, cause));
        let (old, mut new) = (read(View::HOST)?, read(after)?);
        hazards::check_refs(path, &old, &new, after, trees)?;
        rescue.sensitive.extend(carried::replacements(path, &old, &new));
        let mut files = Vec::new();
        // A commit still lacks its parents if the sandbox has only dropped it, or has fetched nothing.
        let sandboxes = Objects::of(path, sandbox);
        let has_fetched = after.changes_within(&path.join(b"objects")).iter().any(|entry| entry.applied().is_some());
        let uncut = old.shallow.difference(&new.shallow);
        let still_cut = Vec::from_iter(uncut.filter(|id| !has_fetched || !sandboxes.may_have(trees, id)).cloned());
        if !still_cut.is_empty() {
            new.shallow.extend(still_cut);
            files.push((
                path.join(b"shallow"),
                new.shallow.iter().flat_map(|id| format!("{id}\n").into_bytes()).collect(),
            ));
        }
        let orphans = find_orphans(path, &old, &new, metadata.created_ms / 1000, after, trees);
        let named = rescue.name(&metadata.id, path, orphans, &new, after, trees)?;
        files.extend(files_of(path, named, &new, after, trees)?);
        rescue.add_files(path, files, hosts_list, after, trees)?;
    }
    Ok(rescue)
}

/// `since` is when the sandbox was made. An entry that it dates earlier could expire at the next `git gc`.
fn find_orphans(
    repository: &RelPath,
    old: &Refs,
    new: &Refs,
    since: u64,
    after: View,
    trees: &mut Trees,
) -> Vec<Orphan> {
    let (hosts, all) = (Objects::of(repository, View::HOST), Objects::of(repository, after));
    let shared = || new.values().filter(|(name, _)| refs::is_shared(name));
    let mut held: BTreeSet<Id> = shared().map(|(_, id)| id.clone()).collect();
    let moved = shared().filter(|(name, id)| old.value(name) != Some(id));
    let ancestry = Objects::of(repository, after);
    ancestry.add_ancestors(trees, moved.map(|(_, id)| id.clone()).collect(), &new.shallow, &mut held);

    let mut orphans = Vec::new();
    let mut keep = |objects: &Objects, name: RelPath, id: &Id, was: String| {
        if !held.contains(id) && objects.may_have(trees, id) {
            held.insert(id.clone());
            ancestry.add_ancestors(trees, vec![id.clone()], &new.shallow, &mut held);
            orphans.push(Orphan { name, id: id.clone(), was, log: Vec::new() });
        }
    };
    let top = RelPath::default();
    for (name, id) in old.values().filter(|(name, id)| new.value(name) != Some(id)) {
        // The sandbox moved on from there, as an amend or a rebase does, and its reflog keeps the commit as git would.
        let moved_on = new.log(name).iter().any(|entry| entry.old.as_ref() == Some(id) && entry.time >= since);
        if !moved_on || !new.shallow.is_subset(&old.shallow) {
            keep(&hosts, short(name), id, format!("the host's {}", name.lossy()));
        }
    }
    // The sandbox packed a ref, and the host has since written a loose one that hides it.
    for (name, id) in new.packed.iter().filter(|(name, id)| old.packed.get(name) != Some(id)) {
        if new.loose.contains_key(name) && after.change(&repository.concat(name)).is_none() {
            let Orphan { name, was, .. } = Orphan::of_sandbox(name, id);
            keep(&all, name, id, was);
        }
    }
    // Stashes are entries of a reflog, but one that never expires.
    let stash = top.join(b"refs").join(b"stash");
    let kept = BTreeSet::from_iter(new.log(&stash).iter().flat_map(LogEntry::ids));
    for id in old.log(&stash).iter().flat_map(LogEntry::ids).filter(|id| !kept.contains(id)) {
        keep(&hosts, top.join(format!("stash-{:.12}", id.to_string()).as_bytes()), id, "a stash of the host's".into());
    }

    // The rest was only in reflogs. It goes into one more, where it expires when it would have.
    let dated = |entry: &LogEntry| Vec::from_iter(entry.ids().map(|id| (id.clone(), entry.time)));
    let hosts_own = BTreeSet::from_iter(old.logs.values().flatten().flat_map(dated));
    let logged = new.logs.keys().filter(|name| refs::is_shared(name)).flat_map(|name| new.log(name)).flat_map(dated);
    held.extend(logged.filter(|it| it.1 >= since || hosts_own.contains(it)).map(|(id, _)| id));
    let (mut log, mut last) = (Vec::new(), None);
    for (name, entries) in &old.logs {
        let unchanged = BTreeSet::from_iter(new.log(name).iter().flat_map(dated));
        for (entry, id) in entries.iter().flat_map(|entry| entry.ids().map(move |id| (entry, id))) {
            if !unchanged.contains(&(id.clone(), entry.time)) && held.insert(id.clone()) && hosts.may_have(trees, id) {
                log.push(LogEntry { old: last.replace(id.clone()), new: Some(id.clone()), ..entry.clone() });
            }
        }
    }
    let was = "entries of the host's reflogs".into();
    orphans.extend(last.map(|id| Orphan { name: top.join(b"reflog"), id, was, log }));
    orphans
}

fn short(name: &RelPath) -> RelPath {
    name.strip(&RelPath::default().join(b"refs")).unwrap_or_else(|| name.clone())
}

/// `refs/sbx/ID`, with a number if an earlier apply, or the sandbox, has used that.
fn free_prefix(sandbox_id: &str, repository: &RelPath, new: &Refs, after: View, trees: &mut Trees) -> Result<RelPath> {
    let parent = RelPath::default().join(b"refs").join(b"sbx");
    if new.exists(&parent) {
        return Err(refusal(repository, "a ref named refs/sbx is in the way of keeping its commits"));
    }
    let mut prefix = parent.join(sandbox_id.as_bytes());
    for number in 2u64.. {
        if !is_used(&prefix, repository, new, after, trees)? {
            break;
        }
        prefix = parent.join(format!("{sandbox_id}-{number}").as_bytes());
    }
    Ok(prefix)
}

/// Whether a ref or a log has this name, or one beneath it.
pub fn is_used(name: &RelPath, repository: &RelPath, refs: &Refs, after: View, trees: &mut Trees) -> Result<bool> {
    let firsts = [refs.packed.range(name..).next().map(|it| it.0), refs.loose.range(name..).next().map(|it| it.0)];
    let mut is_used = firsts.into_iter().flatten().any(|first| first.is_within(name));
    for path in [repository.concat(name), repository.join(b"logs").concat(name)] {
        is_used |= after.change(&path).is_some();
        is_used |= trees.host.node(&path).step_with(|| format!("look at {path}"))?.is_some();
    }
    Ok(is_used)
}

/// Refs by their full names, each with its log.
pub type Named = BTreeMap<RelPath, (Id, Vec<LogEntry>)>;

impl Rescue {
    /// Gives each orphan a name that is free beside `refs`.
    pub fn name(
        &mut self,
        sandbox_id: &str,
        repository: &RelPath,
        orphans: Vec<Orphan>,
        refs: &Refs,
        after: View,
        trees: &mut Trees,
    ) -> Result<Named> {
        let mut named = Named::new();
        if orphans.is_empty() {
            return Ok(named);
        }
        let prefix = free_prefix(sandbox_id, repository, refs, after, trees)?;
        for Orphan { name, id, was, log } in orphans {
            let mut name = prefix.concat(&name);
            // One ref's name cannot be a directory of another's.
            let has_below = named.range(&name..).next().is_some_and(|(other, _)| other.is_within(&name));
            let is_long = name.len() > MAX_REF_NAME_BYTES || name.names().count() > MAX_REF_DEPTH;
            if is_long || has_below || name.prefixes().any(|above| named.contains_key(&above)) {
                name = prefix.join(id.to_string().as_bytes());
            }
            if self.rescued.len() < MAX_NOTES {
                let repository = repository.lossy_or_dot();
                let (name, object, reflog) = (name.lossy(), id.to_string(), !log.is_empty());
                self.rescued.push(Rescued { repository, name, object, was, reflog });
            } else {
                self.more += 1;
            }
            named.insert(name, (id, log));
        }
        Ok(named)
    }

    /// `hosts_list` is the list of the host's reftable, as it was before its refs were read.
    pub fn add_files(
        &mut self,
        repository: &RelPath,
        files: Vec<(RelPath, Vec<u8>)>,
        hosts_list: Option<Node>,
        after: View,
        trees: &mut Trees,
    ) -> Result<()> {
        let list = refs::table_list(repository);
        for (file, content) in files {
            let old = after.change(&file).map_or(hosts_list.filter(|_| file == list), |entry| entry.old);
            self.add_file(repository, file, old, content, after, trees)?;
        }
        Ok(())
    }

    /// Adds a file beneath `repository` in the place of `old`, with the directories that it needs. They get its owner and mode.
    fn add_file(
        &mut self,
        repository: &RelPath,
        path: RelPath,
        old: Option<Node>,
        content: Vec<u8>,
        after: View,
        trees: &mut Trees,
    ) -> Result<()> {
        let mut lstat = |view: View, path: &RelPath| view.node(trees, path).step_with(|| format!("look at {path}"));
        let like = lstat(View::HOST, repository)?.unwrap_or_default();
        let directory = Node { kind: FileType::Directory, mode: like.mode, owner: like.owner, ..Node::default() };
        for above in path.parent().prefixes() {
            match lstat(after, &above)? {
                Some(node) if node.is_dir() => {}
                Some(_) => return Err(refusal(repository, &format!("{above} is not a directory"))),
                None => {
                    let old = lstat(View::HOST, &above)?;
                    self.entries.insert(above.clone(), Entry::made(above, old, directory, Vec::new()));
                }
            }
        }
        let file = Node { kind: FileType::File, mode: like.mode & 0o666, ..directory };
        self.entries.insert(path.clone(), Entry::made(path, old, file, content));
        Ok(())
    }
}

/// The files that add `named` to `refs`, in their format.
pub fn files_of(
    repository: &RelPath,
    named: Named,
    refs: &Refs,
    after: View,
    trees: &mut Trees,
) -> Result<Vec<(RelPath, Vec<u8>)>> {
    match refs.last_update {
        Some(last_update) if !named.is_empty() => as_table(repository, named, last_update, after, trees),
        _ => Ok(as_files(repository, named)),
    }
}

fn as_files(repository: &RelPath, named: Named) -> Vec<(RelPath, Vec<u8>)> {
    let mut files = Vec::new();
    for (name, (id, log)) in named {
        files.push((repository.concat(&name), format!("{id}\n").into_bytes()));
        if !log.is_empty() {
            files.push((repository.join(b"logs").concat(&name), log.iter().flat_map(LogEntry::line).collect()));
        }
    }
    files
}

/// One more table, and the list with its name added.
fn as_table(
    repository: &RelPath,
    named: Named,
    last_update: u64,
    after: View,
    trees: &mut Trees,
) -> Result<Vec<(RelPath, Vec<u8>)>> {
    let named = named.into_iter().map(|(name, value)| (name.bytes(), value)).collect();
    let (table, last) =
        reftable::write(&named, last_update).ok_or_else(|| refusal(repository, "too many would need a ref"))?;
    let name = format!("{:#014x}-{last:#014x}-{:08x}.ref", last_update + 1, crc32fast::hash(&table));
    let list = refs::table_list(repository);
    let names = after.read(trees, &list, &mut { MAX_REFS_BYTES }).map_err(|cause| read_error(repository, cause))?;
    let names = names.unwrap_or_default();
    let names = names.split(|byte| *byte == b'\n').filter(|name| !name.is_empty()).chain([name.as_bytes()]);
    let names = names.flat_map(|name| [name, b"\n"].concat()).collect();
    Ok(vec![(list.parent().join(name.as_bytes()), table), (list, names)])
}
