//! What keeps a repository's commits reachable: its refs, each worktree's `HEAD`, and their reflogs, as files
//! or in a reftable. What git would pass over as malformed names nothing here.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use sandboxd_protocol::files::FileType;

use super::objects::Id;
use super::reflog::LogEntry;
use super::reftable::Records;
use crate::entry::Trees;
use crate::limits::MAX_REFS_BYTES;
use crate::path::RelPath;
use crate::view::View;

/// The names in a git directory that [`Refs::read`] looks at.
const PARTS: [&str; 7] = ["HEAD", "logs", "packed-refs", "refs", "reftable", "shallow", "worktrees"];

/// Git follows no longer chain of symbolic refs.
const MAX_SYMBOLIC_DEPTH: usize = 5;

/// By name, such as `HEAD`, `refs/heads/main` or `worktrees/side/HEAD`.
#[derive(Default)]
pub struct Refs {
    /// `None` for a symbolic or broken one, which still hides a packed one.
    pub loose: BTreeMap<RelPath, Option<Id>>,
    pub packed: BTreeMap<RelPath, Id>,
    /// The names that the symbolic ones stand for.
    pub symbolic: BTreeMap<RelPath, RelPath>,
    /// Oldest first.
    pub logs: BTreeMap<RelPath, Vec<LogEntry>>,
    /// The commits at which history is cut off.
    pub shallow: BTreeSet<Id>,
    /// If the refs are in a reftable, the number of its last update.
    pub last_update: Option<u64>,
    /// How many digits the ids in its tables have.
    table_digits: BTreeSet<usize>,
}

/// Whose git reads the files.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Host,
    Sandbox,
}

impl Refs {
    /// As the host's git would find them.
    pub fn read(repository: &RelPath, view: View, trees: &mut Trees) -> io::Result<Self> {
        Self::read_for(Side::Host, repository, view, trees)
    }

    /// In the format that the sandbox uses, with the worktrees that it added, and without the tables that the host has
    /// merged into others since. None of those held an update of the sandbox's.
    pub fn of_sandbox(repository: &RelPath, sandbox: View, trees: &mut Trees) -> io::Result<Self> {
        Self::read_for(Side::Sandbox, repository, sandbox, trees)
    }

    fn read_for(side: Side, repository: &RelPath, view: View, trees: &mut Trees) -> io::Result<Self> {
        let (mut refs, mut budget) = (Self::default(), MAX_REFS_BYTES);
        refs.shallow = shallow(repository, view, trees)?;
        let format = if side == Side::Host { View::HOST } else { view };
        if format.node(trees, &table_list(repository))?.is_some() {
            refs.last_update = Some(0);
        } else if let Some(text) = view.read(trees, &repository.join(b"packed-refs"), &mut budget)? {
            let packed = parse_packed(&text).or((side == Side::Host).then(BTreeMap::new));
            refs.packed = packed.ok_or_else(|| io::Error::other("packed-refs is damaged"))?;
        }
        let worktrees = repository.join(b"worktrees");
        let mut names = BTreeSet::from_iter(trees.host.names(&worktrees)?);
        let changed = view.changes_within(&worktrees).iter().filter(|entry| entry.path.parent() == worktrees);
        names.extend(changed.map(|entry| entry.path.name().into()));
        refs.add(side, repository, repository, view, trees, &mut budget)?;
        for worktree in names.iter().map(|name| worktrees.join(name)) {
            // Without this file, git takes it for no worktree. One that the sandbox placed may be pruned on the host,
            // and one that has lost its index is given no time to come back.
            let place = worktree.join(b"gitdir");
            let index = view.change(&worktree.join(b"index"));
            let has_lost_index = index.is_some_and(|it| it.applied().is_none_or(|new| new.kind != FileType::File));
            let is_lasting = view.change(&place).is_none() && !has_lost_index;
            if (is_lasting || side == Side::Sandbox) && view.node(trees, &place)?.is_some() {
                refs.add(side, repository, &worktree, view, trees, &mut budget)?;
            }
        }
        refs.keep_logs_with(&refs.digits());
        Ok(refs)
    }

    /// The lengths of its ids: one in a sound repository, or none if nothing tells.
    pub fn digits(&self) -> BTreeSet<usize> {
        let ids = self.values().map(|(_, id)| id).chain(&self.shallow);
        ids.map(Id::digits).chain(self.table_digits.iter().copied()).collect()
    }

    /// Git passes over a reflog's entry whose ids are of the other hash function.
    pub fn keep_logs_with(&mut self, digits: &BTreeSet<usize>) {
        for log in self.logs.values_mut().filter(|_| !digits.is_empty()) {
            log.retain(|entry| entry.ids().all(|id| digits.contains(&id.digits())));
        }
    }

    pub fn exists(&self, name: &RelPath) -> bool {
        self.loose.contains_key(name) || self.packed.contains_key(name)
    }

    pub fn value(&self, name: &RelPath) -> Option<&Id> {
        self.loose.get(name).map_or_else(|| self.packed.get(name), Option::as_ref)
    }

    pub fn values(&self) -> impl Iterator<Item = (&RelPath, &Id)> {
        let loose = self.loose.iter().filter_map(|(name, id)| Some((name, id.as_ref()?)));
        loose.chain(self.packed.iter().filter(|(name, _)| !self.loose.contains_key(name)))
    }

    /// What `HEAD` leads to, unless its branch has no commit yet.
    pub fn checked_out(&self) -> Option<&Id> {
        self.resolve(&head())
    }

    /// What a ref leads to, through symbolic ones.
    pub fn resolve(&self, name: &RelPath) -> Option<&Id> {
        let chain = std::iter::successors(Some(name), |name| self.symbolic.get(*name));
        self.value(chain.take(MAX_SYMBOLIC_DEPTH + 1).last()?)
    }

    /// Those that name neither an object nor another ref.
    pub fn broken(&self) -> impl Iterator<Item = &RelPath> {
        self.loose.iter().filter(|(name, id)| id.is_none() && !self.symbolic.contains_key(name)).map(|(name, _)| name)
    }

    /// The log of a ref that exists. Git reads no other.
    pub fn log(&self, name: &RelPath) -> &[LogEntry] {
        self.logs.get(name).filter(|_| self.exists(name)).map_or(&[], Vec::as_slice)
    }

    fn add(
        &mut self,
        side: Side,
        repository: &RelPath,
        directory: &RelPath,
        view: View,
        trees: &mut Trees,
        budget: &mut u64,
    ) -> io::Result<()> {
        let prefix = directory.strip(repository).unwrap_or_default();
        let name = |name: &[u8]| parse_name(name).map(|path| prefix.concat(&path)).filter(is_valid);
        if let Some(last_update) = &mut self.last_update {
            let records = read_reftable(side, directory, view, trees, budget)?;
            *last_update = records.last_update.max(*last_update);
            self.table_digits.extend(records.digits);
            self.loose.extend(records.refs.into_iter().filter_map(|(key, id)| Some((name(&key)?, id))));
            self.symbolic.extend(records.symbolic.iter().filter_map(|(key, to)| name(key).zip(parse_name(to))));
            for (name, entry) in records.logs.into_iter().filter_map(|((key, _), entry)| Some((name(&key)?, entry))) {
                self.logs.entry(name).or_default().push(entry);
            }
            return Ok(());
        }
        let name = |path: &RelPath, top| name(&path.strip(top)?.bytes());
        for path in view.files(trees, &directory.join(b"refs"))?.into_iter().chain([directory.join(b"HEAD")]) {
            let Some(name) = name(&path, directory) else { continue };
            let text = view.read(trees, &path, budget)?.unwrap_or_default();
            let target = text.strip_prefix(b"ref:").and_then(|target| parse_name(target.trim_ascii()));
            self.symbolic.extend(target.map(|target| (name.clone(), target)));
            self.loose.insert(name, text.split(|byte| b" \t\r\n".contains(byte)).next().and_then(Id::parse));
        }
        let logs = directory.join(b"logs");
        for path in view.files(trees, &logs)? {
            if let Some((name, text)) = name(&path, &logs).zip(view.read(trees, &path, budget)?) {
                let lines = text.split_inclusive(|byte| *byte == b'\n');
                self.logs.insert(name, lines.filter_map(LogEntry::parse).collect());
            }
        }
        Ok(())
    }
}

pub fn head() -> RelPath {
    RelPath::default().join(b"HEAD")
}

/// The directory of the branches.
pub fn heads() -> RelPath {
    RelPath::default().join(b"refs").join(b"heads")
}

/// `main` for `refs/heads/main`.
pub fn branch_name(name: &RelPath) -> Option<RelPath> {
    name.strip(&heads())
}

/// Whether any of these changes is to a file that [`Refs::read`] looks at.
pub fn are_changed(repository: &RelPath, changes: View) -> bool {
    PARTS.iter().any(|part| !changes.changes_within(&repository.join(part.as_bytes())).is_empty())
}

/// Whether `git gc` sees this name from every worktree, and for good. It does not see the refs that are private to
/// another worktree, and a linked worktree's `HEAD` goes when that is pruned.
pub fn is_shared(name: &RelPath) -> bool {
    let mut names = name.names();
    !matches!(
        (names.next(), names.next()),
        (Some(b"worktrees"), _) | (Some(b"refs"), Some(b"bisect" | b"worktree" | b"rewritten"))
    )
}

/// The file that names a reftable's tables, oldest first.
pub fn table_list(directory: &RelPath) -> RelPath {
    directory.join(b"reftable").join(b"tables.list")
}

pub fn shallow(repository: &RelPath, view: View, trees: &mut Trees) -> io::Result<BTreeSet<Id>> {
    let text = view.read(trees, &repository.join(b"shallow"), &mut { MAX_REFS_BYTES })?.unwrap_or_default();
    Ok(text.split(u8::is_ascii_whitespace).filter_map(Id::parse).collect())
}

fn read_reftable(
    side: Side,
    directory: &RelPath,
    view: View,
    trees: &mut Trees,
    budget: &mut u64,
) -> io::Result<Records> {
    let (mut records, list) = (Records::default(), table_list(directory));
    let damaged = || io::Error::other("its reftable is damaged or too large");
    let names = view.read(trees, &list, budget)?.unwrap_or_default();
    for name in names.split(|byte| *byte == b'\n').filter(|name| !name.is_empty()) {
        let path = list.parent().concat(&RelPath::parse(name).ok_or_else(damaged)?);
        match view.read(trees, &path, budget)? {
            None if side == Side::Sandbox && view.change(&path).is_none() => {}
            table => table.and_then(|table| records.add(&table, budget)).ok_or_else(damaged)?,
        }
    }
    Ok(records)
}

/// `None` if git would refuse the whole file.
pub fn parse_packed(text: &[u8]) -> Option<BTreeMap<RelPath, Id>> {
    let (mut refs, mut follows_ref) = (BTreeMap::new(), false);
    let has_header = text.starts_with(b"# pack-refs with:") && text.ends_with(b"\n");
    for line in text.split_inclusive(|byte| *byte == b'\n').skip(has_header.into()) {
        // Some versions of git end a name at a NUL, and would find a ref that we do not.
        let line = line.strip_suffix(b"\n").filter(|line| !line.contains(&0))?;
        if let Some(peeled) = line.strip_prefix(b"^") {
            (std::mem::take(&mut follows_ref) && Id::is_full_hex(peeled)).then_some(())?;
            continue;
        }
        let (id, name) = line.split_at(line.iter().position(|byte| *byte == b' ')?);
        follows_ref = Id::is_full_hex(id).then_some(true)?;
        let name = parse_name(&name[1..]).filter(|_| name != b" HEAD");
        refs.extend(name.filter(is_valid).zip(Id::parse(id)));
    }
    Some(refs)
}

/// Whether git reads each line of a `shallow` file as [`shallow`] does.
pub fn is_sound_shallow(text: &[u8]) -> bool {
    text.split_inclusive(|byte| *byte == b'\n').all(|line| line.strip_suffix(b"\n").and_then(Id::parse).is_some())
}

/// A ref name that keeps its object reachable, in canonical form. `ORIG_HEAD` and its like do not protect an object
/// from `git gc`.
fn parse_name(name: &[u8]) -> Option<RelPath> {
    RelPath::parse(name).filter(|path| path.bytes() == name && (name == b"HEAD" || name.starts_with(b"refs/")))
}

/// The rules of git-check-ref-format(1).
pub fn is_valid(name: &RelPath) -> bool {
    let is_valid_part = |part: &[u8]| {
        !part.starts_with(b".")
            && !part.ends_with(b".lock")
            && !part.iter().any(|byte| byte.is_ascii_control() || b" ~^:?*[\\".contains(byte))
            && !part.windows(2).any(|pair| matches!(pair, b".." | b"@{"))
    };
    name.names().all(is_valid_part) && !name.name().ends_with(b".")
}
