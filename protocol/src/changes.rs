//! What a copy-on-write sandbox changed in its workspace: list it, read it, take it or drop it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Encoding;
use crate::files::{FileType, Mode};
use crate::method::methods;

methods! {
    "list_changes": ListChanges => Changes, for All;
    "diff_changes": DiffChanges => Diff, for All;
    "apply_changes": ApplyChanges => Applied, for Unrestricted("apply its changes to the host");
    "discard_changes": DiscardChanges => Discarded, for All;
}

/// Lists how a copy-on-write sandbox's workspace differs from the host's. Files that git ignores and git's own data
/// are summed up, unless they are sensitive or in conflict.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListChanges {
    /// Only these files and directories, from the workspace. What is named is listed, not summed up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paths: Option<Vec<String>>,
    /// Sum nothing up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub all: Option<bool>,
    /// The `next` of an earlier call, to go on from there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cursor: Option<String>,
    /// Of the paths in this request: `base64` for names that are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_encoding: Option<Encoding>,
    /// The sandbox: an id or a name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Changes {
    /// Sorted by path. A directory is listed only if the changes beneath it do not imply its own.
    pub changes: Vec<Change>,
    /// The changes that are not listed one by one. They are applied with the rest.
    pub summaries: Vec<Summary>,
    /// What an apply leaves out, such as a FIFO or the removal of a repository.
    pub skipped: Vec<Skipped>,
    /// On the first page, the commits that the sandbox has and the host lacks: at most 200, each branch's newest first.
    /// Their files under `.git` are counted in `summaries`.
    #[serde(default)]
    pub commits: Vec<Commit>,
    /// On the first page, the git repositories whose refs the sandbox changed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub repositories: Vec<RepositoryStatus>,
    /// How many `changes` there are on all pages together.
    pub total: u64,
    /// If more follow, the `cursor` that gets them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    /// From the workspace.
    pub path: String,
    /// The exact path, if it is not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_base64: Option<String>,
    pub kind: ChangeKind,
    /// What is there now; if deleted, what was.
    #[serde(rename = "type")]
    pub file_type: FileType,
    /// What the host has there, if it is of another type.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub old_type: Option<FileType>,
    pub mode: Mode,
    /// The host's mode, if it differs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub old_mode: Option<Mode>,
    /// Of a file or link, in bytes.
    pub size: u64,
    /// Where it was before its directory was renamed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_from: Option<String>,
    /// The host may later execute it, so applying it needs `force`.
    pub sensitive: bool,
    /// The host changed it too, so applying it needs `merge` or `overwrite`.
    pub conflict: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    #[default]
    Modified,
    Deleted,
}

/// The changes at or beneath one path, counted.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    pub path: String,
    pub reason: SummaryReason,
    pub added: u64,
    pub modified: u64,
    pub deleted: u64,
    /// Of what was added or modified.
    pub bytes: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SummaryReason {
    /// Git ignores the path, and does not track it.
    #[default]
    Ignored,
    /// A repository's objects, references and index, such as a commit made in the sandbox.
    Git,
}

/// A git commit that was made in the sandbox, or fetched there.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Commit {
    /// In full.
    pub id: String,
    /// At most 200 characters. It may hold control characters, so escape it for a terminal.
    pub subject: String,
    /// Such as `main`, if `ref` is a branch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<String>,
    /// The nearest ref that leads to it, such as `refs/heads/main`, `refs/stash`, or `HEAD` if that is detached.
    #[serde(rename = "ref")]
    pub ref_name: String,
    /// The git directory, from the workspace.
    pub repository: String,
}

/// What `commits` does not tell of a repository.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RepositoryStatus {
    /// The git directory, from the workspace.
    pub path: String,
    /// It has more commits than there was room to list.
    pub more_commits: bool,
    /// Why some of its commits, or all, could not be read. An apply takes them all the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unreadable: Option<String>,
    /// The files of refs, reflogs and the index that the host changed too. `merge` settles them, by bringing the commits
    /// over as a branch.
    pub conflicts: Vec<String>,
}

/// A path that was left out, and why.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Skipped {
    pub path: String,
    pub reason: String,
    /// An apply leaves it out. Otherwise it is one change that a patch lacks and an apply writes.
    #[serde(default)]
    pub withheld: bool,
}

/// Shows a copy-on-write sandbox's changes as a patch that `git apply` takes. It leaves out what `list_changes` sums
/// up and all under `.git`, unless `paths` names it.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DiffChanges {
    /// Only these files and directories, from the workspace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paths: Option<Vec<String>>,
    /// Include the files that git ignores.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub all: Option<bool>,
    /// Include what is under `.git`. `git apply` refuses such a patch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub git: Option<bool>,
    /// Return `files` and an empty `patch`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stat: Option<bool>,
    /// The `next` of an earlier call, to go on from there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cursor: Option<String>,
    /// Of the paths in this request: `base64` for names that are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_encoding: Option<Encoding>,
    /// The sandbox: an id or a name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Diff {
    /// Exact: names are quoted as git does, and content that is not UTF-8 is a binary patch. It may hold control
    /// characters, so escape it for a terminal.
    pub patch: String,
    /// The files in `patch`.
    pub files: Vec<FileStat>,
    /// As in `list_changes`, on the first page.
    pub summaries: Vec<Summary>,
    /// Changes that a patch cannot carry, and on the first page what an apply leaves out.
    pub skipped: Vec<Skipped>,
    /// As in `list_changes`, on the first page.
    #[serde(default)]
    pub commits: Vec<Commit>,
    /// As in `list_changes`, on the first page.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub repositories: Vec<RepositoryStatus>,
    /// On the first page, the refs that an apply would add, as in its result.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rescued: Vec<Rescued>,
    #[serde(default)]
    pub more_rescued: u64,
    /// On the first page, why an apply would be refused even with `force` and `overwrite`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
    /// If more follows, the `cursor` that gets it. The pages, joined, are one patch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FileStat {
    #[serde(flatten)]
    pub change: Change,
    /// In lines.
    pub insertions: u64,
    /// In lines.
    pub deletions: u64,
    /// If true, no lines are counted.
    pub binary: bool,
}

/// Writes a copy-on-write sandbox's changes to the host's workspace: all of those asked for, or none. It is a
/// `conflict` if the host changed one of the files since the sandbox was made, and `busy` while commands run.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ApplyChanges {
    /// Only these files and directories, from the workspace. The other changes stay in the sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paths: Option<Vec<String>>,
    /// Apply sensitive changes too: files that the host may later execute, such as git hooks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub force: Option<bool>,
    /// In a conflict, replace the host's version, which is then lost. Commits are kept: see `rescued`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overwrite: Option<bool>,
    /// Merge the text files that both sides changed. Where the host's repository has changed too, bring the commits over
    /// as a branch: see `branches`. With `overwrite`, only what cannot be merged is replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub merge: Option<bool>,
    /// Of the paths in this request: `base64` for names that are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_encoding: Option<Encoding>,
    /// The sandbox: an id or a name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
    /// The id from an `approval_required` error, when repeating that call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval_id: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Applied {
    /// How many changes were written, counting those that are summed up.
    pub applied: u64,
    /// How many are left in the sandbox.
    pub remaining: u64,
    pub skipped: Vec<Skipped>,
    /// The refs that the apply added, so that no commit became unreachable.
    #[serde(default)]
    pub rescued: Vec<Rescued>,
    /// How many it added beyond those. All are under `refs/sbx`.
    #[serde(default)]
    pub more_rescued: u64,
    /// The files that now hold both sides' changes, at most 200.
    #[serde(default)]
    pub merged: Vec<Merged>,
    /// How many were merged beyond those.
    #[serde(default)]
    pub more_merged: u64,
    /// The branches that `merge` made for the sandbox's commits.
    #[serde(default)]
    pub branches: Vec<Branch>,
}

/// A text file that an apply merged.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Merged {
    /// From the workspace.
    pub path: String,
    /// Set if the version that the sandbox started from is unknown, and the one in this git commit stood in for it. An
    /// edit that was not in that commit, and that one side took back, is then in the file again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base_commit: Option<String>,
}

/// A new git branch on the host, with commits of the sandbox's.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Branch {
    /// The git directory, from the workspace.
    pub repository: String,
    /// The top of its work tree, from the workspace, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub work_tree: Option<String>,
    /// Such as `sbx/NAME`.
    pub name: String,
    /// The id of its last commit.
    pub commit: String,
    /// What it was in the sandbox: a branch, or `HEAD`.
    pub was: String,
    /// How many changed files the apply did not write, because `git merge` of this branch does.
    pub files: u64,
}

/// A git ref for what would otherwise have lost its name.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Rescued {
    /// The git directory, from the workspace.
    pub repository: String,
    /// In full, such as `refs/sbx/ID/heads/main`.
    pub name: String,
    /// The id of the commit or tag.
    pub object: String,
    /// What named it before, in words.
    pub was: String,
    /// The ref's reflog holds more commits.
    pub reflog: bool,
}

/// Drops a copy-on-write sandbox's changes for good, so that it sees the host's files again. It is `busy` while
/// commands run.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DiscardChanges {
    /// Only these files and directories, from the workspace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paths: Option<Vec<String>>,
    /// If bringing a path back needs a directory that the sandbox replaced with a file, drop that file too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub force: Option<bool>,
    /// Of the paths in this request: `base64` for names that are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_encoding: Option<Encoding>,
    /// The sandbox: an id or a name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
    /// The id from an `approval_required` error, when repeating that call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval_id: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Discarded {
    /// How many changes were dropped. Null if all were dropped and they could not be counted.
    pub discarded: Option<u64>,
    /// How many are left in the sandbox.
    pub remaining: u64,
}
