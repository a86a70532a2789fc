//! Finds `old` in a file's bytes and puts `new` there, keeping every other byte. Nothing here does I/O.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::ops::Range;
use std::time::Instant;

use memchr::{memchr, memchr_iter, memmem, memrchr};
use similar::Algorithm;

use crate::files::excerpt::{BOM, lines, without_ending};
use crate::files::messages::{Edit, Endings};
use crate::limits;

pub struct Edited {
    pub content: Vec<u8>,
    pub count: u64,
    /// Where in `content` the first replacements differ from what was there.
    pub first_changes: Vec<Range<usize>>,
}

pub enum Refusal {
    NoMatch,
    /// With the line and the byte in it at which each of the first ones starts, both from 0.
    Several {
        count: usize,
        lines: Vec<(usize, usize)>,
    },
    TooLarge,
    /// `old` and `new` differ only in what an edit keeps.
    NoChange,
}

pub fn replace(content: &[u8], edit: &Edit) -> Result<Edited, Refusal> {
    match replace_with(content, edit, edit.endings) {
        // It may end between the two bytes of a line ending.
        Err(Refusal::NoMatch) if edit.old.contains(&b'\r') => replace_with(content, edit, Endings::Exact),
        result => result,
    }
}

/// `text` with `\n` for each `\r\n`.
fn with_lf(text: &[u8]) -> Cow<'_, [u8]> {
    if memchr(b'\r', text).is_none() {
        return text.into();
    }
    let mut plain = Vec::with_capacity(text.len());
    for line in lines(text) {
        plain.extend_from_slice(without_ending(line));
        plain.extend(line.ends_with(b"\n").then_some(b'\n'));
    }
    plain.into()
}

fn replace_with(content: &[u8], edit: &Edit, endings: Endings) -> Result<Edited, Refusal> {
    let comparable = |text| if endings == Endings::OfFile { with_lf(text) } else { Cow::Borrowed(text) };
    let (haystack, old, new) = (comparable(content), comparable(&edit.old), comparable(&edit.new));
    let finder = memmem::Finder::new(&old);
    let first = finder.find(&haystack).ok_or(Refusal::NoMatch)?;
    if !edit.all
        && let Some(second) = finder.find(&haystack[first + 1..])
    {
        return Err(several(&haystack, &finder, [first, first + 1 + second]));
    }

    let mut edited = Edited { content: Vec::with_capacity(content.len() + new.len()), count: 0, first_changes: vec![] };
    // A read returns the byte order mark, so `old` may start with it.
    if endings == Endings::OfFile && first == 0 && old.starts_with(BOM) && !new.starts_with(BOM) {
        edited.content.extend_from_slice(BOM);
    }
    let last_newline = memrchr(b'\n', content).filter(|_| endings == Endings::OfFile);
    let origins = LazyCell::new(|| line_origins(&old, &new));
    let mut offsets = Offsets { original: content, comparable: &haystack, reached: (0, 0) };
    let (mut copied, mut next_newline) = (0, 0);
    for at in finder.find_iter(&haystack) {
        let (start, end) = (offsets.original(at), offsets.original(at + old.len()));
        edited.content.extend_from_slice(&content[copied..start]);
        let from = edited.content.len();
        if let Some(last_newline) = last_newline {
            // Searching again for each match in one long line would take quadratic time.
            if next_newline <= end {
                next_newline = memchr(b'\n', &content[end..]).map_or(content.len(), |at| end + at);
            }
            let newlines = memchr_iter(b'\n', &content[start..end]).map(|at| start + at);
            let found =
                Vec::from_iter(newlines.chain([next_newline.min(last_newline)]).map(|at| ending_at(content, at)));
            let is_mixed = found.iter().any(|ending| *ending != found[0]);
            for (index, line) in lines(&new).enumerate() {
                let text = line.strip_suffix(b"\n");
                edited.content.extend_from_slice(text.unwrap_or(line));
                edited.content.extend(text.map_or(&[][..], |_| found[if is_mixed { origins[index] } else { 0 }]));
            }
        } else {
            edited.content.extend_from_slice(&edit.new);
        }
        if edited.content.len() > limits::EDITED_FILE_BYTES {
            return Err(Refusal::TooLarge);
        }
        if edited.first_changes.len() < limits::EXCERPT_LINES {
            let differing = differing(&content[start..end], &edited.content[from..]);
            edited.first_changes.push(from + differing.start..from + differing.end);
        }
        (copied, edited.count) = (end, edited.count + 1);
    }
    edited.content.extend_from_slice(&content[copied..]);
    match edited.content.len() {
        length if length > limits::EDITED_FILE_BYTES => Err(Refusal::TooLarge),
        _ if edited.content == content => Err(Refusal::NoChange),
        _ => Ok(edited),
    }
}

fn ending_at(text: &[u8], newline: usize) -> &'static [u8] {
    if text[..newline].ends_with(b"\r") { b"\r\n" } else { b"\n" }
}

/// Translates rising offsets in a text that may have lost its carriage returns into those of the original.
struct Offsets<'a> {
    original: &'a [u8],
    comparable: &'a [u8],
    /// The last offset, in each of them.
    reached: (usize, usize),
}

impl Offsets<'_> {
    fn original(&mut self, offset: usize) -> usize {
        if self.original.len() == self.comparable.len() {
            return offset;
        }
        let (mut original, comparable) = self.reached;
        for _ in comparable..offset {
            original += if self.original[original..].starts_with(b"\r\n") { 2 } else { 1 };
        }
        self.reached = (original, offset);
        original
    }
}

/// For each line of `new`, the line of `old` whose ending it takes: the one that it keeps or replaces, or a neighbour.
fn line_origins(old: &[u8], new: &[u8]) -> Vec<usize> {
    let [old, new] = [old, new].map(|text| Vec::from_iter(lines(text).map(without_ending)));
    let deadline = Some(Instant::now() + limits::EDIT_DIFF_TIME);
    let mut origins = vec![0; new.len()];
    for step in similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline) {
        let from = step.old_range();
        for (index, origin) in origins[step.new_range()].iter_mut().enumerate() {
            *origin = (from.start + index).min(from.end.saturating_sub(1));
        }
    }
    origins
}

/// The part of `after` that is left without what it starts and ends with as `before` does.
pub fn differing(before: &[u8], after: &[u8]) -> Range<usize> {
    let start = before.iter().zip(after).take_while(|(a, b)| a == b).count();
    let ends = before[start..].iter().rev().zip(after[start..].iter().rev());
    start..after.len() - ends.take_while(|(a, b)| a == b).count()
}

/// `first_two` may overlap, and then count as two although `all` would replace one.
fn several(haystack: &[u8], finder: &memmem::Finder<'_>, first_two: [usize; 2]) -> Refusal {
    let count = finder.find_iter(haystack).count();
    let starts = match count {
        1 => first_two.to_vec(),
        _ => finder.find_iter(haystack).take(limits::EXCERPT_LINES / 2).collect(),
    };
    let position = |start: usize| {
        let before = &haystack[..start];
        (memchr_iter(b'\n', before).count(), start - memrchr(b'\n', before).map_or(0, |newline| newline + 1))
    };
    Refusal::Several { count: count.max(2), lines: starts.into_iter().map(position).collect() }
}
