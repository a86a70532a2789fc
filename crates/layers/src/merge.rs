//! Settles conflicts by merging the host's version of a text file with the sandbox's, line by line from their original.
//!
//! It only plans. The journal writes the merged files with the other changes, and checks that the host's are still those
//! that were read here.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use sandboxd_protocol::Result;
use sandboxd_protocol::changes::Merged;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::files::FileType;
use similar::TextMerge;

use crate::baseline::{Baseline, Seen};
use crate::entry::{Entry, Trees};
use crate::git::start_commit::{CommittedFile, StartCommits};
use crate::layer::Layer;
use crate::limits::{MAX_MERGE_FILE_BYTES, MAX_MERGE_LINES, MAX_MERGED_BYTES};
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
        let merged = if bytes > MAX_MERGED_BYTES || Instant::now() > deadline {
            Err("there is too much to merge in one apply".into())
        } else {
            merge(entry, &mut sources, trees)
        };
        match merged {
            Ok((merged, base_commit)) => {
                merges.files.extend(merged.new.map(|_| Merged { path: entry.path.lossy(), base_commit }));
                bytes += merged.made.as_ref().map_or(0, |content| content.len());
                merges.merged.insert(entry.path.clone(), merged);
            }
            Err(Refusal(reason)) => _ = merges.refused.insert(entry.path.clone(), reason),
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
