//! Sorts the changes into those that a person reads one by one and those that are summed up.

use std::collections::BTreeMap;

use sandboxd_protocol::Result;
use sandboxd_protocol::changes::{Change, ChangeKind, Changes, ListChanges, Summary, SummaryReason};
use sandboxd_protocol::files::{Mode, name_to_wire};
use serde_json::json;

use crate::entry::{Entry, Trees};
use crate::git::ignored::Ignored;
use crate::git::new_commits;
use crate::limits::{MAX_NOTES, PAGE_BYTES, PAGE_ENTRIES};
use crate::pages::Unread;
use crate::path::{RelPath, Selection};
use crate::plan::Plan;
use crate::scan::Scan;
use crate::view::View;
use crate::{Layer, Workspace, sensitive};

impl Layer {
    /// The overlay may be mounted.
    pub fn list(&self, workspace: Workspace<'_>, request: &ListChanges) -> Result<Changes> {
        let selection = Selection::parse(request.paths.as_deref(), request.path_encoding, &self.metadata().workspace)?;
        let cursor = RelPath::from_cursor(request.cursor.as_ref())?;
        let _guard = self.lock();
        let question = (json!({ "list": ListChanges { cursor: None, ..request.clone() } }), self.base()?);
        let (mut page, mut unread) = match self.resume(workspace.directory, &question, &cursor)? {
            Some((unread, _)) => (Changes { total: unread.total, ..Changes::default() }, unread),
            None => self.begin_list(workspace, request, selection, &cursor)?,
        };
        let mut bytes = 0;
        while page.changes.len() < PAGE_ENTRIES
            && bytes <= PAGE_BYTES
            && let Some(entry) = unread.entries.pop_front()
        {
            bytes += entry.path.len() + entry.source.as_ref().map_or(0, RelPath::len);
            page.changes.push(describe(&entry));
        }
        Ok(Changes { next: self.pages.keep(question, unread), ..page })
    }

    /// Scans, and returns a page with all but its changes.
    fn begin_list(
        &self,
        workspace: Workspace<'_>,
        request: &ListChanges,
        selection: Selection,
        cursor: &RelPath,
    ) -> Result<(Changes, Unread)> {
        let Scan { entries, repositories, mut trees } = self.scan(workspace)?;
        let plan = Plan::new(&entries, &repositories, &selection);
        let summed: &[_] = if request.all == Some(true) { &[] } else { &[SummaryReason::Git, SummaryReason::Ignored] };
        let (shown, summaries) = review(self, &entries, &plan, &mut trees, &selection, summed);
        let mut page = Changes { total: shown.len() as u64, ..Changes::default() };
        if cursor.is_top() {
            page.summaries = summaries;
            page.skipped = plan.skipped;
            (page.commits, page.repositories) =
                new_commits::list(&repositories, View(&plan.taken), &entries, &mut trees);
        }
        Ok((page, Unread::new(&shown, cursor, &mut trees.upper)))
    }
}

/// Of what a plan takes, the entries to show, and the rest summed up for one of the reasons in `summed`.
pub fn review<'a>(
    layer: &Layer,
    entries: &[Entry],
    plan: &Plan<'a>,
    trees: &mut Trees,
    selection: &Selection,
    summed: &[SummaryReason],
) -> (Vec<&'a Entry>, Vec<Summary>) {
    let entries = Vec::from_iter(entries);
    let mut ignored = Ignored::new(&layer.metadata().workspace, View(&entries));
    let (mut shown, mut summaries) = (Vec::new(), BTreeMap::new());
    for entry in plan.taken.iter().copied().filter(|entry| entry.counts()) {
        let group = match sensitive::git_directory(&entry.path) {
            _ if entry.sensitive || entry.conflict => None,
            Some(git) => Some((git, SummaryReason::Git)),
            None if !summed.contains(&SummaryReason::Ignored) => None,
            None => ignored.group(entry, trees).map(|group| (group, SummaryReason::Ignored)),
        };
        let group = group.filter(|(path, why)| summed.contains(why) && !selection.reaches_into(path, &entry.path));
        let Some((mut path, reason)) = group else {
            shown.push(entry);
            continue;
        };
        if summaries.len() >= MAX_NOTES && !summaries.contains_key(&(path.clone(), reason)) {
            path = RelPath::default();
        }
        let summary = summaries.entry((path, reason)).or_insert_with_key(|(path, _)| Summary {
            path: if path.is_top() { ".".into() } else { path.lossy() },
            reason,
            ..Summary::default()
        });
        match kind(entry) {
            ChangeKind::Added => summary.added += 1,
            ChangeKind::Modified => summary.modified += 1,
            ChangeKind::Deleted => summary.deleted += 1,
        }
        let size = entry.applied().filter(|new| !new.is_dir()).map_or(0, |new| new.size);
        summary.bytes = summary.bytes.saturating_add(size);
    }
    (shown, summaries.into_values().collect())
}

pub fn describe(entry: &Entry) -> Change {
    let node = entry.applied().or(entry.old).unwrap_or_default();
    let (path, path_base64) = name_to_wire(&entry.path.bytes());
    Change {
        path,
        path_base64,
        kind: kind(entry),
        file_type: node.kind,
        old_type: entry.old.map(|old| old.kind).filter(|old| *old != node.kind),
        mode: Mode::from_bits(node.mode),
        old_mode: entry.old.filter(|old| old.mode != node.mode).map(|old| Mode::from_bits(old.mode)),
        size: if node.is_dir() { 0 } else { node.size },
        renamed_from: entry.source.as_ref().map(RelPath::lossy),
        sensitive: entry.sensitive,
        conflict: entry.conflict,
    }
}

fn kind(entry: &Entry) -> ChangeKind {
    match (entry.old, entry.applied()) {
        (None, _) => ChangeKind::Added,
        (_, None) => ChangeKind::Deleted,
        _ => ChangeKind::Modified,
    }
}
