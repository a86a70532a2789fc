//! Lists the commits that the sandbox's refs lead to and the host does not have.
//!
//! Only refs and objects that the sandbox itself wrote are read, so the list quotes nothing of the host's.

use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::io;
use std::time::Instant;

use sandboxd_protocol::changes::{self as wire, RepositoryStatus};

use super::object_reader::ObjectReader;
use super::objects::Id;
use super::refs::{self, Refs};
use super::repository::{Kind, Repository};
use crate::entry::{Entry, Trees};
use crate::limits::{COMMITS_TIME, MAX_LISTED_COMMITS, MAX_NOTES};
use crate::path::RelPath;
use crate::view::View;

/// For the repositories whose refs are among the `taken` changes. `sandbox` has all the changes.
pub fn list(
    repositories: &[Repository],
    taken: View,
    sandbox: &[Entry],
    trees: &mut Trees,
) -> (Vec<wire::Commit>, Vec<RepositoryStatus>) {
    let (mut commits, mut statuses, deadline) = (Vec::new(), Vec::new(), Instant::now() + COMMITS_TIME);
    let has_refs = |it: &&Repository| it.kind != Kind::HostWorktree && refs::are_changed(&it.path, taken);
    for repository in repositories.iter().filter(has_refs).take(MAX_NOTES) {
        let changes = Vec::from_iter(&sandbox[crate::entry::range(sandbox, &repository.path)]);
        let mut status = RepositoryStatus { path: repository.path.lossy_or_dot(), ..RepositoryStatus::default() };
        if let Err(cause) = add(&repository.path, View(&changes), trees, deadline, &mut commits, &mut status) {
            status.unreadable = Some(cause.to_string());
        }
        let conflicts = repository.state(taken).filter(|entry| entry.conflict && !entry.sensitive);
        status.conflicts = conflicts.take(MAX_NOTES).map(|entry| entry.path.lossy()).collect();
        statuses.push(status);
    }
    (commits, statuses)
}

fn add(
    repository: &RelPath,
    sandbox: View,
    trees: &mut Trees,
    deadline: Instant,
    commits: &mut Vec<wire::Commit>,
    status: &mut RepositoryStatus,
) -> io::Result<()> {
    // What a renamed directory shows is the host's too.
    let (moved, own): (Vec<&Entry>, Vec<_>) = sandbox.0.iter().partition(|entry| entry.source.is_some());
    let mut walk = Walk {
        hosts: ObjectReader::open(repository, View(&moved), trees, deadline)?,
        own: ObjectReader::open(repository, View(&own), trees, deadline)?,
        seen: BTreeSet::new(),
    };
    walk.own.check_time()?;
    let (old, new) = (Refs::read(repository, View::HOST, trees)?, Refs::of_sandbox(repository, View(&own), trees)?);
    let mut named = Vec::from_iter(new.values().filter(|(name, id)| old.value(name) != Some(id)));
    let head = new.symbolic.get(&refs::head());
    named.sort_by_key(|(name, _)| (Some(*name) != head, rank(name)));

    // One ref that cannot be read does not hide the commits of the others.
    let mut failure = new.broken().find(|name| View(&own).change(&repository.concat(name)).is_some()).map(damaged_ref);
    let mut tips = Vec::new();
    for (name, id) in named {
        match walk.tip(trees, id) {
            Ok(tip) => tips.extend(tip.map(|id| (id, name))),
            Err(cause) => failure = failure.or_else(|| Some(io::Error::other(format!("{name}: {cause}")))),
        }
    }
    // A commit is listed under the ref that names it, or else under that of its child. A tag names only what no branch
    // leads to.
    let names = BTreeMap::from_iter(tips.iter().rev().filter(|(_, name)| rank(name) < TAG).cloned());
    for (tip, name) in tips {
        let (mut waiting, mut found, mut next) = (BinaryHeap::new(), BTreeMap::new(), (vec![tip], name));
        loop {
            for id in next.0 {
                match walk.commit(trees, &id) {
                    Ok(Some(commit)) => {
                        waiting.push((commit.time, id.clone(), *names.get(&id).unwrap_or(&next.1)));
                        found.insert(id, commit);
                    }
                    Ok(None) => {}
                    Err(cause) => failure = failure.or(Some(cause)),
                }
            }
            let Some((id, name, commit)) =
                waiting.pop().and_then(|(_, id, name)| Some((id.clone(), name, found.remove(&id)?)))
            else {
                break;
            };
            if commits.len() == MAX_LISTED_COMMITS {
                status.more_commits = true;
                return failure.map_or(Ok(()), Err);
            }
            commits.push(wire::Commit {
                id: id.to_string(),
                subject: commit.subject,
                branch: refs::branch_name(name).map(|branch| branch.lossy()),
                ref_name: name.lossy(),
                repository: status.path.clone(),
            });
            next = (if new.shallow.contains(&id) { Vec::new() } else { commit.parents }, name);
        }
    }
    failure.map_or(Ok(()), Err)
}

const TAG: u8 = 4;

/// The order in which refs are followed, so that a large fetch cannot crowd out the sandbox's own commits.
fn rank(name: &RelPath) -> u8 {
    match name.names().nth(1) {
        Some(b"heads") => 0,
        _ if name.name() == b"HEAD" => 1,
        Some(b"remotes") => 3,
        Some(b"tags") => TAG,
        _ => 2,
    }
}

fn damaged_ref(name: &RelPath) -> io::Error {
    io::Error::other(format!("{name} is damaged"))
}

struct Walk<'a> {
    hosts: ObjectReader<'a>,
    own: ObjectReader<'a>,
    seen: BTreeSet<Id>,
}

impl Walk<'_> {
    fn tip(&mut self, trees: &mut Trees, id: &Id) -> io::Result<Option<Id>> {
        if self.is_hosts(trees, id)? { Ok(None) } else { self.own.peel(trees, id) }
    }

    /// `None` if it has been seen, or is the host's.
    fn commit(&mut self, trees: &mut Trees, id: &Id) -> io::Result<Option<super::commit::Commit>> {
        if !self.seen.insert(id.clone()) || self.is_hosts(trees, id)? {
            return Ok(None);
        }
        self.own.commit(trees, id).map(Some)
    }

    fn is_hosts(&mut self, trees: &mut Trees, id: &Id) -> io::Result<bool> {
        Ok(self.hosts.has(trees, id)? || self.hosts.has_alternates(trees)? && !self.own.has(trees, id)?)
    }
}
