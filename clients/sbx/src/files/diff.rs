//! `sbx diff`: an exact patch for a pipe, and one that is safe to look at for a terminal.

use std::io::{self, IsTerminal};

use anyhow::Result;
use clap::ColorChoice;
use sandboxd_protocol::changes::{self as wire, Change, ChangeKind, DiffChanges, FileStat, Rescued, SummaryReason};
use sandboxd_protocol::files::FileType;
use sandboxd_protocol::text;

use super::changes::Selection;
use super::words::count;
use super::{commits, report};
use crate::context::Context;
use crate::output;

/// The most signs in one row of `--stat`.
const BAR_WIDTH: u64 = 30;
/// A longer path does not widen the other rows of `--stat`.
const PATH_WIDTH: usize = 60;

const BOLD: &str = "1";
const RED: &str = "31";
const GREEN: &str = "32";
const CYAN: &str = "36";

#[derive(clap::Args)]
pub struct Diff {
    #[command(flatten)]
    selection: Selection,
    /// Count the changed lines of each file in place of showing them
    #[arg(long)]
    stat: bool,
    /// Include the files that git ignores
    #[arg(long)]
    all: bool,
    /// Include what is under .git; `git apply` refuses such a patch
    #[arg(long)]
    git: bool,
    /// When to use colour; `auto` means on a terminal, unless NO_COLOR is set
    #[arg(long, value_name = "WHEN", default_value = "auto", alias = "colour")]
    color: ColorChoice,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Style {
    Exact,
    Escaped,
    Coloured,
}

impl Diff {
    pub fn run(self, context: &Context) -> Result<()> {
        let style = Style::choose(self.color);
        let (paths, path_encoding) = self.selection.paths();
        let (all, stat, sandbox_id) = (Some(self.all), Some(self.stat), Some(self.selection.sandbox));
        // An earlier daemon does not know this parameter.
        let git = self.git.then_some(true);
        let mut request = DiffChanges { paths, path_encoding, all, git, stat, sandbox_id, cursor: None };
        let mut client = context.daemon.connect()?;
        let mut whole = wire::Diff::default();
        loop {
            let page = client.call(&request)?;
            match style {
                _ if context.json => whole.patch.push_str(&page.patch),
                Style::Exact => output::print(&page.patch)?,
                _ => output::print(for_reading(&page.patch, style))?,
            }
            whole.files.extend(page.files);
            whole.summaries.extend(page.summaries);
            whole.skipped.extend(page.skipped);
            whole.commits.extend(page.commits);
            whole.repositories.extend(page.repositories);
            whole.rescued.extend(page.rescued);
            whole.more_rescued += page.more_rescued;
            whole.refusal = whole.refusal.or(page.refusal);
            request.cursor = page.next;
            if request.cursor.is_none() {
                break;
            }
        }
        if context.json {
            return output::json(&whole);
        }
        if self.stat {
            whole.commits.iter().try_for_each(|commit| output::line(commits::line(commit)))?;
            output::print(statistics(&whole.files, style)?)?;
        } else {
            whole.commits.iter().for_each(|commit| output::note(commits::line(commit)));
            for FileStat { change, .. } in whole.files.iter().filter(|file| !report::warnings(&file.change).is_empty())
            {
                output::note(format!("{}{}", report::label(change)?, report::warnings(change)));
            }
            if let modes @ 1.. = whole.files.iter().filter(|file| unusual_mode(&file.change).is_some()).count() {
                output::note(format!("not shown: the mode of {}; see --stat", count(modes as u64, "file")));
            }
        }
        commits::notes(&whole.repositories).iter().for_each(output::note);
        whole.skipped.retain(|it| it.withheld || !commits::covers_conflict(&whole.repositories, &it.path));
        for summary in &whole.summaries {
            let flag = match summary.reason {
                SummaryReason::Ignored => "--all",
                SummaryReason::Git => "--git",
            };
            let what = if commits::covers_summary(&whole.commits, summary) {
                format!("the commits' objects, refs and index: {}", report::counts(summary))
            } else {
                report::summed_up(summary)
            };
            output::note(format!("not shown: {what}; see {flag}"));
        }
        let (withheld, not_shown): (Vec<_>, _) = whole.skipped.into_iter().partition(|skipped| skipped.withheld);
        report::skipped("not shown", &not_shown);
        report::skipped("will not be applied", &withheld);
        for Rescued { repository, was, name, .. } in &whole.rescued {
            let has_moved = whole.repositories.iter().any(|it| it.path == *repository && !it.conflicts.is_empty());
            output::note(format!("{}will keep {was} as {name}", if has_moved { "`--overwrite` " } else { "" }));
        }
        if whole.more_rescued > 0 {
            output::note(format!("will keep {} more under refs/sbx", whole.more_rescued));
        }
        whole.refusal.iter().for_each(|why| output::note(format!("cannot be applied: {}", report::name_flags(why))));
        Ok(())
    }
}

impl Style {
    fn choose(choice: ColorChoice) -> Self {
        let unwanted = || {
            std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
                || std::env::var_os("TERM").is_some_and(|name| name == "dumb")
        };
        match choice {
            ColorChoice::Always => Self::Coloured,
            _ if !io::stdout().is_terminal() => Self::Exact,
            ColorChoice::Auto if !unwanted() => Self::Coloured,
            _ => Self::Escaped,
        }
    }

    fn paint(self, colour: &str, text: &str) -> String {
        if self == Self::Coloured && !text.is_empty() { format!("\x1b[{colour}m{text}\x1b[m") } else { text.into() }
    }
}

/// Escapes all but tabs and line ends, and leaves out the data of binary patches.
fn for_reading(patch: &str, style: Style) -> String {
    #[derive(PartialEq)]
    enum Part {
        Header,
        Hunks,
        Binary,
    }
    let (mut shown, mut part) = (String::new(), Part::Header);
    // A file's own lines have a sign or a space in front, so none can pass for one of these.
    for line in patch.split_terminator('\n') {
        if line.starts_with("diff --git ") {
            part = Part::Header;
        } else if part == Part::Binary {
            continue;
        } else if line.starts_with("@@ ") {
            part = Part::Hunks;
        } else if line == "GIT binary patch" {
            part = Part::Binary;
        }
        let escaped = line.split('\t').map(text::escape).collect::<Vec<_>>().join("\t");
        shown += &match (&part, line.as_bytes().first()) {
            (Part::Binary, _) => "Binary files differ".into(),
            (Part::Header, _) => style.paint(BOLD, &escaped),
            (_, Some(b'@')) => style.paint(CYAN, &escaped),
            (_, Some(b'+')) => style.paint(GREEN, &escaped),
            (_, Some(b'-')) => style.paint(RED, &escaped),
            _ => escaped,
        };
        shown.push('\n');
    }
    shown
}

/// A mode that an apply sets and a patch cannot tell, since git knows only 644 and 755.
fn unusual_mode(change: &Change) -> Option<String> {
    let is_set = change.kind == ChangeKind::Added || change.old_mode.is_some();
    let is_told = [change.mode].iter().chain(&change.old_mode).all(|mode| matches!(mode.bits(), 0o644 | 0o755));
    (is_set && !is_told && change.file_type == FileType::File).then(|| format!(" (mode {:o})", change.mode.bits()))
}

fn statistics(files: &[FileStat], style: Style) -> Result<String> {
    let label = |file: &FileStat| {
        let from = file.change.renamed_from.as_ref().map(|from| format!(" (from {})", text::escape(from)));
        Ok(report::label(&file.change)? + &from.unwrap_or_default() + &unusual_mode(&file.change).unwrap_or_default())
    };
    let labels = files.iter().map(label).collect::<Result<Vec<_>>>()?;
    let Some(width) = labels.iter().map(|label| label.chars().count().min(PATH_WIDTH)).max() else {
        return Ok(String::new());
    };
    let most = files.iter().map(|file| file.insertions + file.deletions).max().unwrap_or(0);
    let digits = most.to_string().len();
    let bar = |sign: &str, lines: u64| sign.repeat((lines * BAR_WIDTH).div_ceil(most.max(BAR_WIDTH)) as usize);
    let mut shown = String::new();
    for (file, label) in files.iter().zip(labels) {
        let bars = style.paint(GREEN, &bar("+", file.insertions)) + &style.paint(RED, &bar("-", file.deletions));
        let lines = file.insertions + file.deletions;
        let amount = if file.binary { "binary".into() } else { format!("{lines:digits$} {bars}") };
        shown += &format!("{label:width$} | {}{}\n", amount.trim_end(), report::warnings(&file.change));
    }
    let changed = count(files.len() as u64, "file");
    let insertions = count(files.iter().map(|file| file.insertions).sum(), "insertion");
    let deletions = count(files.iter().map(|file| file.deletions).sum(), "deletion");
    Ok(format!("{shown}{changed} changed, {insertions}(+), {deletions}(-)\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_files_lines_cannot_pass_for_headers_or_move_the_cursor() {
        let patch = "diff --git a/b b/b\nGIT binary patch\nliteral 1\nIc\n\n\
            diff --git a/f b/f\n--- a/f\n@@ -1 +1 @@\n--- a/g\n+\tx\x1b[2K\r\n GIT binary patch\n";
        let expected = "<1mdiff --git a/b b/b<m\nBinary files differ\n<1mdiff --git a/f b/f<m\n<1m--- a/f<m\n\
            <36m@@ -1 +1 @@<m\n<31m--- a/g<m\n<32m+\tx\\u{1b}[2K\\r<m\n GIT binary patch\n";
        assert_eq!(for_reading(patch, Style::Coloured).replace("\x1b[", "<"), expected);
        assert!(!for_reading(patch, Style::Escaped).contains('\x1b'));
    }
}
