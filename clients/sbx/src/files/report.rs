//! Changes in words, for a person.

use anyhow::Result;
use sandboxd_protocol::changes::{
    Applied, Change, ChangeKind, Changes, ListChanges, Merged, Rescued, Skipped, Summary, SummaryReason,
};
use sandboxd_protocol::files::{FileType, name_from_wire};
use sandboxd_protocol::text;

use super::commits::{self, ID_DIGITS};
use super::words::count;
use crate::context::Context;
use crate::output;

/// Lines of each sort in the summary after a run.
const SUMMARY_LINES: usize = 10;

/// After a run that left unapplied changes: sums them up, and names the commands to go on with.
///
/// That they cannot be listed does not change how the run ended.
pub fn summarise(context: &Context, sandbox_id: &str) -> Result<()> {
    output::note(format!("the workspace is untouched; the changes are kept in sandbox {sandbox_id}"));
    let request = ListChanges { sandbox_id: Some(sandbox_id.to_owned()), ..ListChanges::default() };
    match context.daemon.connect().and_then(|mut client| client.call(&request)) {
        Ok(changes) => list(changes)?,
        Err(error) => output::note(format!("they cannot be listed: {error}")),
    }
    for (verb, purpose) in [("diff", "read them"), ("apply", "take them"), ("discard", "drop them")] {
        output::note(format!("to {purpose}: sbx {verb} {sandbox_id}"));
    }
    Ok(())
}

fn list(listed: Changes) -> Result<()> {
    let Changes { mut changes, mut summaries, skipped: withheld, mut total, commits: made, repositories, .. } = listed;
    for commit in made.iter().take(SUMMARY_LINES) {
        output::note(format!("  {}", commits::line(commit)));
    }
    if let more @ 1.. = made.len().saturating_sub(SUMMARY_LINES) {
        output::note(format!("  and {}", count(more as u64, "more commit")));
    }
    commits::notes(&repositories).iter().take(SUMMARY_LINES).for_each(|note| output::note(format!("  {note}")));
    summaries.retain(|summary| !commits::covers_summary(&made, summary));
    total -= changes.extract_if(.., |change| commits::covers_conflict(&repositories, &change.path)).count() as u64;
    changes.sort_by_key(|change| !(change.sensitive || change.conflict));
    changes.truncate(SUMMARY_LINES);
    for change in &changes {
        output::note(format!("  {}{}", label(change)?, warnings(change)));
    }
    let mut more = total.saturating_sub(changes.len() as u64);
    for (index, summary) in summaries.iter().enumerate() {
        if index < SUMMARY_LINES {
            output::note(format!("  {}", summed_up(summary)));
        } else {
            more += summary.added + summary.modified + summary.deleted;
        }
    }
    if more > 0 {
        output::note(format!("  and {more} more"));
    }
    skipped("  will not be applied", &withheld[..withheld.len().min(SUMMARY_LINES)]);
    Ok(())
}

/// A letter for the kind of change, as git has it, and the path, escaped.
pub fn label(change: &Change) -> Result<String> {
    let letter = match change.kind {
        ChangeKind::Added => 'A',
        ChangeKind::Modified => 'M',
        ChangeKind::Deleted => 'D',
    };
    let path = text::escape(name_from_wire(&change.path, change.path_base64.as_deref())?);
    Ok(format!("{letter} {path}{}", if change.file_type == FileType::Directory { "/" } else { "" }))
}

/// What stands in the way of applying it, in brackets after a space, or nothing.
pub fn warnings(change: &Change) -> &'static str {
    match (change.sensitive, change.conflict) {
        (true, true) => " (sensitive: the host may execute it; conflict: the host changed it too)",
        (true, false) => " (sensitive: the host may execute it)",
        (false, true) => " (conflict: the host changed it too)",
        (false, false) => "",
    }
}

pub fn summed_up(summary: &Summary) -> String {
    let reason = match summary.reason {
        SummaryReason::Ignored => "ignored by git",
        SummaryReason::Git => "git's own data",
    };
    format!("{} ({reason}): {}", summary.path, counts(summary))
}

pub fn counts(summary: &Summary) -> String {
    let counts = [(summary.added, "added"), (summary.modified, "modified"), (summary.deleted, "deleted")];
    let counts = counts.iter().filter(|(count, _)| *count > 0).map(|(count, kind)| format!("{count} {kind}"));
    counts.collect::<Vec<_>>().join(", ")
}

pub fn skipped(how: &str, skipped: &[Skipped]) {
    for Skipped { path, reason, .. } in skipped {
        output::note(format!("{how}: {path}: {}", name_flags(reason)));
    }
}

/// A line for each file that an apply merged.
pub fn merged(applied: &Applied) {
    for Merged { path, base_commit } in &applied.merged {
        output::note(match base_commit {
            None => format!("merged {path}"),
            Some(id) => format!(
                "merged {path} from commit {id:.ID_DIGITS$}, as the version that the sandbox started from is unknown; \
                 check the result"
            ),
        });
    }
    if applied.more_merged > 0 {
        output::note(format!("merged {} more", applied.more_merged));
    }
}

/// A line for each ref that an apply added, with the command that shows it.
pub fn rescued(applied: &Applied) {
    for Rescued { repository, name, was, reflog, .. } in &applied.rescued {
        let directory =
            if repository == ".git" { String::new() } else { format!(" --git-dir={}", text::quote(repository)) };
        let verb = if *reflog { "reflog" } else { "log" };
        output::note(format!("kept {was}: git{directory} {verb} {}", text::quote(name)));
    }
    if applied.more_rescued > 0 {
        output::note(format!("kept {} more: git for-each-ref refs/sbx", applied.more_rescued));
    }
}

/// The daemon's advice names parameters, which here are flags.
pub fn name_flags(advice: &str) -> String {
    ["force", "overwrite", "merge", "git"]
        .iter()
        .fold(advice.into(), |text, name| text.replace(&format!("`{name}`"), &format!("`--{name}`")))
}
