//! Settles conflicts by merging the host's version of a text file with the sandbox's, line by line from their original.
//!
//! It only plans. The journal writes the merged files with the other changes, and checks that the host's are still those
//! that were read here.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use sandboxd_protocol::changes::Merged;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::files::FileType;
use sandboxd_protocol::{Error, Result};
use similar::TextMerge;

use crate::baseline::{Baseline, Seen};
use crate::entry::{Entry, Trees};
use crate::git::start_commit::{CommittedFile, StartCommits};
use crate::layer::Layer;
use crate::limits::{MAX_MERGE_FILE_BYTES, MAX_MERGE_LINES, MAX_MERGED_BYTES, MERGE_TIME};
use crate::originals::{self, Original, read_hosts_text, read_text};
use crate::path::RelPath;
use crate::tree::Node;
use crate::view::View;

#[derive(Default)]
pub struct Merges {
    /// What to write in the place of the change at the same path.
    pub merged: BTreeMap<RelPath, Entry>,
    /// The files among those, for the caller.
    pub files: Vec<Merged>,
    /// Why each of the others is still a conflict.
    pub refused: BTreeMap<RelPath, String>,
}

/// Why a file is not merged.
struct Refusal(String);

impl From<&str> for Refusal {
    fn from(reason: &str) -> Self {
        Self(reason.into())
    }
}

impl From<io::Error> for Refusal {
    fn from(cause: io::Error) -> Self {
        Self(format!("it cannot be read: {cause}"))
    }
}

/// Running out of time or memory is an error and no refusal, or `overwrite` would replace files that can be merged.
pub fn plan(layer: &Layer, conflicts: &[&Entry], trees: &mut Trees, deadline: Instant) -> Result<Merges> {
    let (mut merges, mut bytes) = (Merges::default(), 0);
    if conflicts.is_empty() {
        return Ok(merges);
    }
    let baseline = Baseline::load(layer)?;
    let mut sources = Sources {
        kept: originals::load(layer.directory.as_fd(), View(conflicts)).step("read the sandbox's originals")?,
        commits: StartCommits::new(baseline.since, deadline),
        baseline,
    };
    for entry in conflicts {
        match merge(entry, &mut sources, trees) {
            Ok((merged, base_commit)) => {
                merges.files.extend(merged.new.map(|_| Merged { path: entry.path.lossy(), base_commit }));
                bytes += merged.made.as_ref().map_or(0, |content| content.len());
                merges.merged.insert(entry.path.clone(), merged);
            }
            Err(Refusal(reason)) => _ = merges.refused.insert(entry.path.clone(), reason),
        }
        if bytes > MAX_MERGED_BYTES || Instant::now() > deadline {
            return Err(Error::limit(format!(
                "there is more to merge than one apply takes, which is {} MiB in {} s; name fewer paths at a time",
                MAX_MERGED_BYTES >> 20,
                MERGE_TIME.as_secs()
            )));
        }
    }
    Ok(merges)
}

/// Where originals come from.
struct Sources {
    kept: BTreeMap<RelPath, Option<Original>>,
    baseline: Baseline,
    commits: StartCommits,
}

impl Sources {
    /// The version to merge from, and the id of its commit if that stands in for the original.
    fn base(&mut self, path: &RelPath, trees: &mut Trees) -> Result<(Original, Option<String>), Refusal> {
        let found = match (self.kept.remove(path), self.baseline.seen.get(path)) {
            (Some(kept), _) => kept.map(|original| (original, None)),
            (None, Some(Seen::Absent)) => return Err("both sides added it".into()),
            (None, _) => self
                .commits
                .file(trees, path)
                .map(|CommittedFile { commit, mode, content }| (Original { mode, content }, Some(commit.to_string()))),
        };
        found.ok_or("the version that the sandbox started from is unknown".into())
    }
}

fn merge(entry: &Entry, sources: &mut Sources, trees: &mut Trees) -> Result<(Entry, Option<String>), Refusal> {
    const BINARY: &str = "it is binary";
    const REMOVED: &str = "the sandbox removed it";
    let old = entry.old.ok_or("the host removed it")?;
    for node in [Some(old), entry.new].into_iter().flatten() {
        if node.kind != FileType::File {
            return Err(Refusal(format!("it is a {}", node.kind)));
        } else if node.size > MAX_MERGE_FILE_BYTES {
            return Err(Refusal(format!("it is larger than {} MiB", MAX_MERGE_FILE_BYTES >> 20)));
        }
    }
    let ours = read_hosts_text(&mut trees.host, &entry.path, &old)?.ok_or(BINARY)?;
    let Some(new) = entry.new else {
        let base = sources.kept.remove(&entry.path).flatten().ok_or(REMOVED)?;
        let is_unchanged = (base.mode, &base.content) == (old.mode, &ours);
        return is_unchanged.then(|| (Entry::new(entry.path.clone(), entry.old, None), None)).ok_or(REMOVED.into());
    };
    // The result gets the owner of the host's file, who may have no right to read one that the sandbox only moved. What the
    // sandbox wrote is stored as ours.
    let is_moved = entry.source.is_some() || new.owner.0 != rustix::process::geteuid().as_raw();
    if is_moved && new.owner != old.owner {
        return Err("the sandbox moved a file with another owner there".into());
    }
    let (tree, path) = trees.of(entry);
    let theirs = read_text(&tree.file(path)?, new.size)?.ok_or(BINARY)?;
    let (base, commit) = sources.base(&entry.path, trees)?;
    let mode = match (old.mode, new.mode) {
        (ours, theirs) if ours == base.mode || ours == theirs => theirs,
        (ours, theirs) if theirs == base.mode => ours,
        _ => return Err("both sides changed its mode".into()),
    };
    let content = merge_lines(&base.content, &ours, &theirs)?;
    let node = Node { mode, size: content.len() as u64, ..old };
    Ok((Entry::made(entry.path.clone(), entry.old, node, content), commit))
}

fn merge_lines(base: &[u8], ours: &[u8], theirs: &[u8]) -> Result<Vec<u8>, Refusal> {
    // The library ends a line at a lone carriage return too.
    let lines = |text: &&[u8]| {
        let is_end = |(at, byte): (usize, &u8)| *byte == b'\n' || *byte == b'\r' && text.get(at + 1) != Some(&b'\n');
        text.iter().enumerate().filter(|it| is_end(*it)).count()
    };
    if base.contains(&0) {
        return Err("it was binary".into());
    } else if [base, ours, theirs].iter().any(|text| lines(text) > MAX_MERGE_LINES) {
        return Err(Refusal(format!("it has more than {MAX_MERGE_LINES} lines")));
    }
    let merge = TextMerge::from_lines(base, ours, theirs);
    if let Some(clash) = merge.conflicts().next() {
        return Err(Refusal(format!("the changes clash at line {} of the host's", clash.ours_range().start + 1)));
    }
    let mut content = Vec::new();
    merge.to_writer(&mut content)?;
    Ok(content)
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use sandboxd_protocol::ErrorKind;

    use super::*;
    use crate::tree::Access;
    use crate::{Metadata, Store};

    #[test]
    fn a_conflict_past_the_deadline_is_an_error_and_not_left_to_overwrite() {
        let top = tempfile::tempdir().unwrap();
        let (host, workspace) = (File::open(&top).unwrap(), top.path().to_str().unwrap().into());
        let metadata = Metadata { id: "s1".into(), name: None, workspace, created_ms: 0, spec: Default::default() };
        let layer = Store::open(&top.path().join("state")).unwrap().create(metadata, &host).unwrap();
        let mut trees = layer.trees(host.as_fd(), Access::Read).unwrap();
        let entry = Entry::new(RelPath::default().join(b"f"), None, Some(Node::default()));
        let mut refused = |deadline| plan(&layer, &[&entry], &mut trees, deadline).map(|merges| merges.refused.len());
        assert_eq!(refused(Instant::now() + MERGE_TIME), Ok(1));
        assert_eq!(refused(Instant::now()).unwrap_err().kind, ErrorKind::LimitExceeded);
    }
}
