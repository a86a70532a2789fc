//! The errors for an `old` that is not in a file exactly once. Nothing here does I/O.
//!
//! The first line of each holds none of the file's text, since it goes into the audit log.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use memchr::memmem;
use sandboxd_protocol::{Error, text};

use super::replace::differing;
use crate::files::excerpt::{lines, show, without_bom, without_ending};
use crate::limits;

/// A line that `old` has more often than this votes only for its first places, which bounds the work for each line.
const PLACES_OF_A_LINE: usize = 4;

/// `places` has the line and the byte in it of the first occurrences.
pub fn several(content: &[u8], count: usize, places: &[(usize, usize)]) -> Error {
    let mut message = format!("`old` occurs {count} times; add the text around the one that you mean, or set `all`");
    let last = places.last().map_or(0, |(line, _)| *line);
    for (index, line) in lines(without_bom(content)).enumerate().take(last + 1) {
        let place = places.iter().find(|(line, _)| *line == index);
        message.extend(place.map(|(_, column)| numbered(index, line, *column)));
    }
    Error::conflict(if count > places.len() { message + "\n…" } else { message })
}

pub fn none(content: &[u8], old: &[u8]) -> Error {
    let (content, old) = (without_bom(content), without_bom(old));
    let wanted = Vec::from_iter(lines(old));
    let Some(start) = nearest(content, &wanted) else {
        return Error::conflict("`old` is not in it, and no line is like it; read the file again");
    };
    let found = Vec::from_iter(lines(content).skip(start).take(wanted.len()));
    let misfit = found.iter().zip(&wanted).enumerate().position(|(index, (line, want))| {
        want.ends_with(b"\n") && !line.ends_with(b"\n")
            || !fits(without_ending(line), without_ending(want), &wanted, index)
    });
    let cause = match misfit {
        Some(index) => format!("line {} {}", start + index + 1, difference(found[index], &wanted, index)),
        None if found.len() < wanted.len() => "the file ends before `old` does".to_owned(),
        None => "its line endings or byte order mark differ".to_owned(),
    };
    let mut message = format!("`old` is not in it: {cause}; copy it from the nearest lines");
    let first = misfit.unwrap_or(0).saturating_sub(limits::EXCERPT_LINES / 2);
    for (index, line) in found.iter().enumerate().skip(first).take(limits::EXCERPT_LINES) {
        let start_of_want = &wanted[index].trim_ascii()[..wanted[index].trim_ascii().len().min(8)];
        let focus = memmem::find(line, start_of_want).unwrap_or(0);
        message += &numbered(start + index, line, focus + differing(wanted[index].trim_ascii(), &line[focus..]).start);
    }
    Error::conflict(message)
}

/// On a line of its own. Errors are printed, so it is escaped, but for tabs, which the next `old` must have.
fn numbered(index: usize, line: &[u8], focus: usize) -> String {
    format!("\n{}:{}", index + 1, show(line, focus).split('\t').map(text::escape).collect::<Vec<_>>().join("\t"))
}

/// How a line of the file differs from the line of `old` that it should be, which is `wanted[index]`.
fn difference(whole_line: &[u8], wanted: &[&[u8]], index: usize) -> String {
    let (line, want) = (without_ending(whole_line), without_ending(wanted[index]));
    let has_same_text = fits(&squeezed(line), &squeezed(want), wanted, index);
    // The first line of `old` may leave its indentation out.
    let is_indented = index > 0 || want.first().is_some_and(u8::is_ascii_whitespace);
    if fits(line, want, wanted, index) {
        "is the last, and has no line ending".into()
    } else if line.contains(&b'\r') {
        "has a carriage return alone, which `old` must have as `\\r`".into()
    } else if !has_same_text && str::from_utf8(line).is_err() {
        "has bytes that are not UTF-8, which `old` must leave out".into()
    } else if !has_same_text {
        "has other text".into()
    } else if is_indented && indentation(line) != indentation(want) && !want.trim_ascii().is_empty() {
        format!("has an indentation of {}, and `old` of {}", indentation(line), indentation(want))
    } else if line.trim_ascii_end().ends_with(want.trim_ascii_end()) {
        "differs in trailing whitespace".into()
    } else {
        "differs in whitespace".into()
    }
}

/// Whether `want` can be `line`, given that the first line of `old` may be the end of one, and its last the start.
fn fits(line: &[u8], want: &[u8], wanted: &[&[u8]], index: usize) -> bool {
    match (index == 0, wanted[index].ends_with(b"\n")) {
        (true, false) => memmem::find(line, want).is_some(),
        (false, false) => line.starts_with(want),
        (true, true) => line.ends_with(want),
        (false, true) => line == want,
    }
}

fn indentation(line: &[u8]) -> String {
    let indent = &line[..line.len() - line.trim_ascii_start().len()];
    let amount = |byte: u8, name: &str| match indent.iter().filter(|found| **found == byte).count() {
        0 => None,
        1 => Some(format!("1 {name}")),
        count => Some(format!("{count} {name}s")),
    };
    match (amount(b'\t', "tab"), amount(b' ', "space")) {
        (Some(tabs), Some(spaces)) => format!("{tabs} and {spaces}"),
        (tabs, spaces) => tabs.or(spaces).unwrap_or_else(|| "0".into()),
    }
}

fn squeezed(line: &[u8]) -> Vec<u8> {
    line.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).collect()
}

/// The line of the file at which `wanted` most likely starts. It takes time in proportion to the two sizes.
fn nearest(content: &[u8], wanted: &[&[u8]]) -> Option<usize> {
    let wanted = Vec::from_iter(wanted.iter().map(|line| squeezed(line)));
    let (anchor, longest) = wanted.iter().enumerate().max_by_key(|(index, line)| (line.len(), Reverse(*index)))?;
    let by_lines = most_equal_lines(content, &wanted);
    // A closing brace alone says less than a long line that is nearly the same.
    let convincing = by_lines.filter(|(weight, _)| weight * 2 >= longest.len()).map(|(_, start)| start);
    convincing.or_else(|| Some(most_similar_line(content, longest)?.saturating_sub(anchor)))
}

/// Each line that equals one of `wanted`, but for whitespace, votes with its length for the start that this implies.
/// Returns the most votes, and that start.
fn most_equal_lines(content: &[u8], wanted: &[Vec<u8>]) -> Option<(usize, usize)> {
    let mut places = HashMap::<&[u8], Vec<usize>>::new();
    wanted.iter().enumerate().for_each(|(index, line)| places.entry(line).or_default().push(index));
    let (mut votes, mut best) = (BTreeMap::new(), None);
    for (index, line) in lines(content).map(squeezed).enumerate().filter(|(_, line)| !line.is_empty()) {
        for place in places.get(&line[..]).into_iter().flatten().take(PLACES_OF_A_LINE) {
            let start = index.saturating_sub(*place);
            let weight = votes.entry(start).or_insert(0);
            *weight += line.len();
            best = best.max(Some((*weight, Reverse(start))));
        }
        while votes.first_key_value().is_some_and(|(start, _)| start + wanted.len() <= index) {
            votes.pop_first();
        }
    }
    best.map(|(weight, Reverse(start))| (weight, start))
}

/// The shortest line that has the most of the n-grams of `wanted`, if that is at least a third of them.
fn most_similar_line(content: &[u8], wanted: &[u8]) -> Option<usize> {
    // One wrong byte spoils every trigram of a short text, so it gets shorter n-grams.
    let size = (wanted.len() / 4 + 1).min(3);
    let mut last_seen: BTreeMap<&[u8], usize> = wanted.windows(size).map(|gram| (gram, usize::MAX)).collect();
    let grams = last_seen.len();
    let scores = lines(content).map(squeezed).enumerate().map(|(index, line)| {
        let is_new =
            |gram: &&[u8]| last_seen.get_mut(*gram).is_some_and(|seen| std::mem::replace(seen, index) != index);
        (line.windows(size).filter(is_new).count(), Reverse((line.len(), index)))
    });
    scores.max().filter(|(common, _)| *common > 0 && common * 3 >= grams).map(|(_, Reverse((_, index)))| index)
}
