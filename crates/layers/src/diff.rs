//! Chooses what goes into a patch, reads it, and cuts the patch into pages.

use std::collections::BTreeMap;
use std::io;
use std::time::Instant;

use sandboxd_protocol::changes::{Diff, DiffChanges, FileStat, Skipped, SummaryReason};
use sandboxd_protocol::files::FileType;
use sandboxd_protocol::{Error, Result};
use serde_json::json;

use crate::entry::{Entry, Trees};
use crate::git::locate::Locator;
use crate::git::objects::ObjectFormat;
use crate::git::repository::Kind;
use crate::git::{new_commits, rescue};
use crate::limits::{MAX_DIFF_FILE_BYTES, PAGE_BYTES, PAGE_ENTRIES, PAGE_TIME};
use crate::pages::Unread;
use crate::patch::{Blob, Patch};
use crate::path::{RelPath, Selection};
use crate::plan::Plan;
use crate::scan::Scan;
use crate::tree::{Node, Tree, is_gone};
use crate::view::View;
use crate::{Layer, Workspace, list, sensitive};

/// Whose rights decide which of the host's files a patch may quote.
#[derive(Debug, Clone, Copy)]
pub enum Reader {
    Caller,
    WorkspaceOwner,
    User(u32),
}

impl Layer {
    /// The overlay may be mounted.
    pub fn diff(&self, workspace: Workspace<'_>, request: &DiffChanges, reader: Reader) -> Result<Diff> {
        let selection = Selection::parse(request.paths.as_deref(), request.path_encoding, &self.metadata().workspace)?;
        let cursor = RelPath::from_cursor(request.cursor.as_ref())?;
        let _guard = self.lock();
        let question = (json!({ "diff": DiffChanges { cursor: None, ..request.clone() } }), self.base()?);
        let (mut page, mut unread, mut trees) = match self.resume(workspace.directory, &question, &cursor)? {
            Some((unread, trees)) => (Diff::default(), unread, trees),
            None => self.begin_diff(workspace, request, &selection, &cursor, reader)?,
        };
        // A repository that cannot be read must not keep its user from seeing the changes.
        let format = Locator::new(&self.metadata().workspace).object_format(&mut trees).unwrap_or(ObjectFormat::Sha1);
        let (deadline, mut bytes) = (Instant::now() + PAGE_TIME, 0);
        while page.files.len() + page.skipped.len() < PAGE_ENTRIES
            && (bytes == 0 || bytes <= PAGE_BYTES && Instant::now() <= deadline)
            && let Some(entry) = &unread.entries.pop_front()
        {
            bytes += entry.path.len();
            let renamed = entry.source.as_ref().filter(|_| unread.renamed.contains(&entry.path));
            let patch = match (reason_to_skip(entry, &selection, request), renamed) {
                (_, Some(source)) => Ok(Patch::rename(&source.bytes(), &entry.path.bytes())),
                (Some(reason), _) => Err(reason),
                (None, None) => match compare(entry, &mut trees, reader, format) {
                    Err(cause) if is_gone(&cause) => Err("it changed while it was being read".into()),
                    Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Err("it cannot be read".into()),
                    Err(cause) => return Err(Error::io(format!("read {}", entry.path), cause)),
                    Ok(patch) if patch.text.is_empty() => Err(mode_alone(entry)),
                    Ok(patch) => Ok(patch),
                },
            };
            match patch {
                Ok(Patch { text, insertions, deletions, binary }) => {
                    page.files.push(FileStat { change: list::describe(entry), insertions, deletions, binary });
                    if request.stat != Some(true) {
                        bytes += text.len();
                        page.patch.push_str(&text);
                    }
                }
                Err(reason) => page.skipped.push(not_shown(entry, &reason)),
            }
        }
        Ok(Diff { next: self.pages.keep(question, unread), ..page })
    }

    /// Scans, and returns a page with all but its files.
    fn begin_diff(
        &self,
        workspace: Workspace<'_>,
        request: &DiffChanges,
        selection: &Selection,
        cursor: &RelPath,
        reader: Reader,
    ) -> Result<(Diff, Unread, Trees)> {
        let Scan { entries, repositories, mut trees } = self.scan(workspace)?;
        let plan = Plan::new(&entries, &repositories, selection);
        let summed = [(SummaryReason::Git, request.git), (SummaryReason::Ignored, request.all)];
        let summed = Vec::from_iter(summed.into_iter().filter(|(_, shown)| *shown != Some(true)).map(|(why, _)| why));
        let (shown, summaries) = list::review(self, &entries, &plan, &mut trees, selection, &summed);
        let mut page = Diff::default();
        if cursor.is_top() {
            page.summaries = summaries;
            page.skipped = plan.skipped;
            (page.commits, page.repositories) =
                new_commits::list(&repositories, View(&plan.taken), &entries, &mut trees);
            let (after, sandbox) = (View(&plan.taken), Vec::from_iter(&entries));
            // The refs that the rescue names may be read from files that the sandbox could only move into a repository.
            let hosts = repositories.iter().filter(|it| it.kind != Kind::New);
            let mut changes = hosts.flat_map(|it| after.changes_within(&it.path));
            let may_quote = changes.all(|entry| check_new_access(entry, &mut trees, reader).is_ok());
            match rescue::plan(self.metadata(), &repositories, after, View(&sandbox), &mut trees) {
                Ok(rescue) if may_quote => (page.rescued, page.more_rescued) = (rescue.rescued, rescue.more),
                Ok(rescue) => page.more_rescued = rescue.rescued.len() as u64 + rescue.more,
                Err(error) if may_quote => page.refusal = Some(error.message),
                Err(_) => page.refusal = Some("applying could break a repository that files were moved into".into()),
            }
        }
        let (renames, mut unread) = (renames(&shown), Unread::new(&shown, cursor, &mut trees.upper));
        unread.entries.retain(|entry| !renames.contains_key(&entry.path));
        unread.renamed = renames.into_values().cloned().collect();
        Ok((page, unread, trees))
    }
}

/// Files that only moved with their directory: from the old path to the new.
fn renames<'a>(shown: &[&'a Entry]) -> BTreeMap<&'a RelPath, &'a RelPath> {
    let rename = |entry: &&'a Entry| {
        let source = entry.source.as_ref().filter(|_| entry.old.is_none() && blob(entry.new).is_some())?;
        let left = shown[shown.binary_search_by(|other| other.path.cmp(source)).ok()?];
        // `git apply` takes a rename for a file in the way of whatever replaces it or its directories.
        let is_clear = |path: &RelPath| {
            path.parent().prefixes().all(|above| shown.binary_search_by(|other| other.path.cmp(&above)).is_err())
        };
        let plain = |path| !git_refuses(path, entry.new) && is_clear(path);
        // A warning about the old path needs a line of its own.
        let is_bare = left.new.is_none() && !left.conflict && !left.sensitive;
        (is_bare && plain(source) && plain(&entry.path)).then_some((source, &entry.path))
    };
    shown.iter().filter_map(rename).collect()
}

fn not_shown(entry: &Entry, reason: &str) -> Skipped {
    let warning = match (entry.sensitive, entry.conflict) {
        (true, true) => "it is sensitive and in conflict, but ",
        (true, false) => "it is sensitive, but ",
        (false, true) => "it is in conflict, but ",
        (false, false) => "",
    };
    Skipped { path: entry.path.lossy(), reason: format!("{warning}{reason}"), withheld: false }
}

/// For a change that git sees no difference in.
fn mode_alone(entry: &Entry) -> String {
    let what = match (entry.old, entry.applied()) {
        (Some(old), Some(new)) if old.kind == new.kind => {
            format!("a change of mode from {:o} to {:o}", old.mode, new.mode)
        }
        (_, Some(new)) => format!("a new {} with mode {:o}", new.kind, new.mode),
        (old, None) => format!("the removal of a {}", old.unwrap_or_default().kind),
    };
    format!("a patch cannot show {what}")
}

fn reason_to_skip(entry: &Entry, selection: &Selection, request: &DiffChanges) -> Option<String> {
    let sides = [blob(entry.old), blob(entry.new)];
    let named = || {
        let group = sensitive::git_directory(&entry.path).unwrap_or_else(|| entry.path.clone());
        selection.reaches_into(&group, &entry.path)
    };
    if sides == [None, None] {
        Some(mode_alone(entry))
    } else if git_refuses(&entry.path, entry.new) && request.git != Some(true) && !named() {
        Some("`git apply` refuses this path; name it, or ask for `git`, to see its diff".into())
    } else if sides.iter().flatten().any(|node| node.size > MAX_DIFF_FILE_BYTES) {
        Some(format!("it is larger than {} MiB; `sbx cp` copies it out", MAX_DIFF_FILE_BYTES >> 20))
    } else {
        None
    }
}

/// Git refuses `.git` however Windows might spell it, and a `.gitmodules` that is a link.
fn git_refuses(path: &RelPath, new: Option<Node>) -> bool {
    let is_link = new.is_some_and(|new| new.kind == FileType::Symlink);
    path.lossy().to_ascii_lowercase().split(['/', '\\']).any(|name| {
        let name = name.split(':').next().unwrap_or(name).trim_end_matches(['.', ' ']);
        matches!(name, ".git" | "git~1") || is_link && name == ".gitmodules"
    })
}

fn blob(node: Option<Node>) -> Option<Node> {
    node.filter(|node| matches!(node.kind, FileType::File | FileType::Symlink))
}

/// Groups are left out, so it may refuse what the kernel would allow.
fn check_access(tree: &mut Tree, path: &RelPath, reader: Reader) -> io::Result<()> {
    let uid = match reader {
        Reader::Caller => return Ok(()),
        Reader::WorkspaceOwner => tree.node(&RelPath::default())?.unwrap_or_default().owner.0,
        Reader::User(uid) => uid,
    };
    for part in path.prefixes() {
        let node = tree.node(&part)?.ok_or(io::ErrorKind::NotFound)?;
        let needed = if node.is_dir() { 0o011 } else { 0o044 };
        // An owner can change the mode.
        if node.owner.0 != uid && node.mode & needed != needed {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
    }
    Ok(())
}

/// For the sandbox's version. Renaming another user's file copies it into a layer, with its owner and mode. What the
/// sandbox's user owns is stored there as ours.
fn check_new_access(entry: &Entry, trees: &mut Trees, reader: Reader) -> io::Result<()> {
    let reader = match reader {
        _ if entry.new.is_none() => return Ok(()),
        Reader::WorkspaceOwner | Reader::User(_) if entry.source.is_none() => {
            Reader::User(rustix::process::geteuid().as_raw())
        }
        reader => reader,
    };
    let (tree, path) = trees.of(entry);
    check_access(tree, path, reader)
}

fn compare(entry: &Entry, trees: &mut Trees, reader: Reader, format: ObjectFormat) -> io::Result<Patch> {
    if entry.old.is_some() {
        check_access(&mut trees.host, &entry.path, reader)?;
    }
    check_new_access(entry, trees, reader)?;
    let old = blob(entry.old).map(|node| trees.host.content(&entry.path, &node).map(|bytes| Blob::new(&node, bytes)));
    let (tree, path) = trees.of(entry);
    let new = blob(entry.new).map(|node| tree.content(path, &node).map(|bytes| Blob::new(&node, bytes)));
    Ok(Patch::between(&entry.path.bytes(), old.transpose()?.as_ref(), new.transpose()?.as_ref(), format))
}
