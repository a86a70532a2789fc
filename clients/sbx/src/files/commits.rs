//! A sandbox's git commits in words, for a person. They stand for the files under `.git` that hold them.

use sandboxd_protocol::changes::{Branch, Commit, RepositoryStatus, Summary, SummaryReason};
use sandboxd_protocol::text;

use super::words::count;
use crate::output;

/// As many as git shows by default.
pub const ID_DIGITS: usize = 7;

/// As `git log --oneline --decorate` has it, escaped.
pub fn line(Commit { id, subject, branch, ref_name, repository }: &Commit) -> String {
    let name = branch.as_deref().unwrap_or_else(|| match ref_name.strip_prefix("refs/") {
        None if ref_name == "HEAD" => "detached HEAD",
        short => short.map_or(ref_name, |name| name.strip_prefix("remotes/").unwrap_or(name)),
    });
    text::escape(format!("commit {id:.ID_DIGITS$} ({name}{}) {subject}", place(repository)))
}

/// What the lines of the commits leave unsaid.
pub fn notes(repositories: &[RepositoryStatus]) -> Vec<String> {
    let mut notes = Vec::new();
    for RepositoryStatus { path, more_commits, unreadable, conflicts } in repositories {
        let place = place(path);
        if *more_commits {
            notes.push(format!("more commits{place} are not listed; `git log --all` in the sandbox has them"));
        }
        notes.extend(unreadable.iter().map(|cause| format!("not all commits{place} can be read: {cause}")));
        if !conflicts.is_empty() {
            notes.push(format!(
                "conflict: the host's repository{place} has changed too; `sbx apply --merge` brings commits over as a branch"
            ));
        }
    }
    notes
}

/// Whether [`notes`] speaks for the conflict at this path.
pub fn covers_conflict(repositories: &[RepositoryStatus], path: &str) -> bool {
    repositories.iter().flat_map(|repository| &repository.conflicts).any(|conflict| conflict == path)
}

/// Whether this sums up the files of some of the commits.
pub fn covers_summary(commits: &[Commit], summary: &Summary) -> bool {
    let is_within = |commit: &Commit| std::path::Path::new(&commit.repository).starts_with(&summary.path);
    summary.reason == SummaryReason::Git && commits.iter().any(is_within)
}

/// Says where an apply has put the commits, and how to take them.
pub fn report_branches(branches: &[Branch]) {
    for Branch { repository, work_tree, name, was, files, .. } in branches {
        let place = place(repository);
        output::note(format!(
            "the host's repository{place} has changed too, so the sandbox's {was} is now the branch {name}"
        ));
        let name = text::quote(name);
        let command = match work_tree.as_deref() {
            Some(".") => format!("git merge {name}"),
            Some(top) => format!("git -C {} merge {name}", text::quote(top)),
            None => format!("git --git-dir={} log {name}", text::quote(repository)),
        };
        output::note(match files {
            0 => format!("to take its commits: {command}"),
            _ => format!("its changes to {} are not in your files yet; to take them: {command}", count(*files, "file")),
        });
    }
}

/// Nothing for the workspace's own repository.
fn place(repository: &str) -> String {
    match repository {
        ".git" => String::new(),
        _ => format!(" in {}", repository.strip_suffix("/.git").unwrap_or(repository)),
    }
}
