//! The changed lines of an edited file, with their neighbours. Nothing here does I/O.

use memchr::memchr_iter;

use super::replace::Edited;
use crate::files::excerpt::{lines, show, without_bom};
use crate::limits;

/// The unchanged lines on each side of a change.
const NEIGHBOURS: usize = 2;

/// Each line as `NUMBER:TEXT`, with `…` between groups and where the rest is left out.
pub fn around(Edited { content, count, first_changes: changes }: &Edited) -> String {
    let line_at = |offset: usize| memchr_iter(b'\n', &content[..offset]).count();
    let wanted = Vec::from_iter(changes.iter().map(|change| {
        line_at(change.start).saturating_sub(NEIGHBOURS)
            ..=line_at(change.start.max(change.end.saturating_sub(1))) + NEIGHBOURS
    }));
    let last = wanted.last().map_or(0, |lines| *lines.end());
    let body = without_bom(content);
    let (mut shown, mut previous, mut end) = (Vec::new(), None, content.len() - body.len());
    for (index, line) in lines(body).enumerate().take(last + 1) {
        let start = end;
        end += line.len();
        if !wanted.iter().any(|lines| lines.contains(&index)) {
            continue;
        }
        if shown.len() >= limits::EXCERPT_LINES {
            return shown.join("\n") + "\n…";
        }
        if previous.replace(index).is_some_and(|previous| previous + 1 < index) {
            shown.push("…".to_owned());
        }
        let focus = changes.iter().find(|change| (start..end).contains(&change.start));
        shown.push(format!("{}:{}", index + 1, show(line, focus.map_or(0, |change| change.start - start))));
    }
    shown.extend((*count > changes.len() as u64).then(|| "…".to_owned()));
    shown.join("\n")
}
