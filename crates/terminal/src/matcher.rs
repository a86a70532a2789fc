//! Patterns, and the window of unread text that they are searched in.
//!
//! A pattern of bounded length is searched only in new text. Any other needs the whole window again, so the caller
//! spaces those searches out: the work stays in step with the output.

use std::collections::VecDeque;
use std::ops::Range;

use regex::bytes::{Captures, Regex, RegexBuilder};
use regex_syntax::hir::{Class, Hir, HirKind};
use sandboxd_protocol::{Error, Result, text};

use crate::echo::{Echo, Echoes};
use crate::limits::{COMPILED_PATTERN_BYTES, GROUPS, PATTERN_BYTES, TRANSCRIPT_BYTES};
use crate::transcript::{Transcript, View, end_redrawn_lines};

/// An assertion such as `\b` looks at one character beside the match.
const CONTEXT_BYTES: usize = 4;

#[derive(Clone)]
pub struct Pattern {
    pub regex: Regex,
    /// How far before new text a new match can start.
    reach: usize,
    /// About the most steps that a search can take for each byte.
    weight: usize,
}

impl Pattern {
    /// Compiles `source`, taking its size from `budget`.
    pub fn new(source: &str, budget: &mut usize) -> Result<Self> {
        if source.len() > PATTERN_BYTES {
            return Err(Error::limit(format!("a pattern is longer than {PATTERN_BYTES} bytes; match a shorter part")));
        }
        let shown = text::escape(&*text::shorten(source, 80));
        let hir = regex_syntax::ParserBuilder::new().utf8(false).build().parse(source).map_err(|error| {
            let cause = error.to_string();
            let cause = cause.rsplit("error: ").next().unwrap_or_default();
            Error::invalid(format!("pattern `{shown}` is not a regular expression: {cause}"))
                .advise("put a backslash before any of ()[]{}.*+?|^$\\ that stands for itself")
        })?;
        if hir.properties().explicit_captures_len() > GROUPS {
            return Err(Error::limit(format!("pattern `{shown}` has more than {GROUPS} groups; write (?:…) for some")));
        }
        let too_big = || Error::limit(format!("pattern `{shown}` is too big; use fewer or smaller repetitions"));
        let ranges = |class: &Class| if let Class::Unicode(class) = class { class.ranges().len() } else { 1 };
        *budget = budget.checked_sub(size(&hir, &ranges)).ok_or_else(too_big)?;
        let regex = RegexBuilder::new(source).size_limit(COMPILED_PATTERN_BYTES).build().map_err(|_| too_big())?;
        let reach = hir.properties().maximum_len().map_or(usize::MAX, |length| length.saturating_add(CONTEXT_BYTES));
        Ok(Self { regex, reach, weight: size(&hir, &|_| 1) })
    }
}

/// The size of an expression with its repetitions written out. The parser bounds the depth.
fn size(hir: &Hir, class_size: &impl Fn(&Class) -> usize) -> usize {
    let inner = hir.kind().subs().iter().fold(1, |sum: usize, sub| sum.saturating_add(size(sub, class_size)));
    match hir.kind() {
        HirKind::Literal(literal) => literal.0.len(),
        HirKind::Class(class) => class_size(class),
        HirKind::Repetition(repeat) => inner.saturating_mul(repeat.max.unwrap_or(repeat.min).max(1) as usize),
        _ => inner,
    }
}

/// The unread text as patterns see it.
#[derive(Default)]
pub struct Window {
    view: View,
    text: Vec<u8>,
    /// For each unbroken piece, its index in `text` and its offset in the transcript.
    pieces: VecDeque<(usize, u64)>,
    /// Where the unread text starts in the transcript.
    unread: u64,
    /// The transcript has been taken up to here.
    taken: u64,
    /// The text before this index is there only as context.
    floor: usize,
    searched: usize,
}

impl Window {
    pub fn new(view: View, unread: u64) -> Self {
        Self { view, unread, taken: unread, pieces: [(0, unread)].into(), ..Self::default() }
    }

    /// Takes the transcript's new text up to `end`, without the echoes.
    pub fn extend(&mut self, transcript: &Transcript, echoes: Option<&Echoes>, end: u64) {
        let view = self.view;
        if view == View::Clean {
            self.drop_retracted(transcript);
        }
        let in_view = |offset| transcript.convert(View::Clean, offset, view);
        let from = transcript.convert(view, self.taken, View::Clean);
        for Echo { text, ends_line } in echoes.into_iter().flat_map(|echoes| echoes.after(from)) {
            self.take(transcript, in_view(text.start));
            // An echo that has a line to itself takes the line's end with it.
            let alone = *ends_line && self.text.last().is_none_or(|&byte| byte == b'\n');
            self.skip_to(in_view(text.end + u64::from(alone)));
        }
        self.take(transcript, end);
    }

    /// Forgets what an editor has drawn over since it was taken.
    fn drop_retracted(&mut self, transcript: &Transcript) {
        let Some(part) = transcript.retracted.after(self.taken).filter(|part| part.start < self.taken) else { return };
        if part.start < self.unread
            && let Some((line, _)) = transcript.redrawn_line(self.unread)
        {
            // All of it counts as the last byte that is retracted, so a match in it consumes it.
            *self = Self { text: line, pieces: [(0, part.end - 1)].into(), unread: self.unread, ..Self::default() };
        } else {
            let mut length = self.text.len();
            while length > 0 && self.offset(length - 1) >= part.start {
                length -= 1;
            }
            self.text.truncate(length);
            self.pieces.retain(|(index, _)| *index < length);
            (self.floor, self.searched) = (self.floor.min(length), self.searched.min(length));
        }
        self.skip_to(part.end);
    }

    fn take(&mut self, transcript: &Transcript, end: u64) {
        let buffer = transcript.buffer(self.view);
        if self.taken < buffer.tail_start() {
            self.skip_to(buffer.tail_start());
        }
        let length = self.text.len();
        while let Some(part) =
            transcript.retracted.after(self.taken).filter(|it| self.view == View::Clean && it.start < end)
        {
            buffer.copy_to(self.taken..part.start, &mut self.text);
            self.skip_to(part.end);
        }
        buffer.copy_to(self.taken..end, &mut self.text);
        self.taken = self.taken.max(end);
        if self.view == View::Clean {
            end_redrawn_lines(&mut self.text[length..]);
        }
    }

    fn skip_to(&mut self, offset: u64) {
        self.taken = self.taken.max(offset);
        self.pieces.push_back((self.text.len(), self.taken));
    }

    /// How many bytes no search has seen.
    pub fn fresh(&self) -> usize {
        self.text.len() - self.searched
    }

    /// How many bytes a search for `pattern` would cover.
    pub fn span(&self, pattern: &Pattern) -> usize {
        self.text.len() - self.searched.saturating_sub(pattern.reach).max(self.floor)
    }

    /// About the most steps that a search for `pattern` can take.
    pub fn cost(&self, pattern: &Pattern) -> usize {
        self.span(pattern).saturating_mul(pattern.weight)
    }

    /// The first of `patterns` that matches: its number, its groups, and where it is in the transcript.
    pub fn search(&self, patterns: &[(usize, Pattern)]) -> Option<(usize, Captures<'_>, Range<u64>)> {
        patterns.iter().find_map(|(number, pattern)| {
            let start = pattern.regex.find_at(&self.text, self.text.len() - self.span(pattern))?.start();
            let captures = pattern.regex.captures_at(&self.text, start)?;
            let whole = captures.get(0)?;
            let end = if whole.is_empty() { self.offset(start) } else { self.offset(whole.end() - 1) + 1 };
            Some((*number, captures, self.offset(start)..end))
        })
    }

    /// Notes that nothing matched, and forgets old text.
    pub fn advance(&mut self) {
        if self.text.len() > TRANSCRIPT_BYTES + TRANSCRIPT_BYTES / 2 {
            let excess = self.text.len() - TRANSCRIPT_BYTES - CONTEXT_BYTES;
            let first = (excess, self.offset(excess));
            self.pieces.retain(|(index, _)| *index > excess);
            self.pieces.push_front(first);
            self.pieces.iter_mut().for_each(|(index, _)| *index -= excess);
            self.text.drain(..excess);
            self.floor = CONTEXT_BYTES;
        }
        self.searched = self.text.len();
    }

    fn offset(&self, index: usize) -> u64 {
        let next = self.pieces.partition_point(|(start, _)| *start <= index);
        let (start, offset) = self.pieces[next - 1];
        (offset + (index - start) as u64)
            .min(self.pieces.get(next).map_or(u64::MAX, |(_, next)| next.saturating_sub(1)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PARTS: [&[u8]; 28] = [
        b"a",
        b"word ",
        b"\r",
        b"\n",
        b"\r\n",
        b"\x1b[1;3",
        b"1m",
        b"\x1b",
        b"\x1b]0;title",
        b"\x07",
        b"\x1b\\",
        b"\xe2\x82",
        b"\xac",
        b"\xff",
        b"\xf0\x9f\x98\x80",
        b"\x1b[G",
        b"\x08",
        b"\x1b[A",
        b"\x1b[B",
        b"\x1b[2C",
        b"\x1b[3D",
        b"\x1b[K",
        b"\x1b[J",
        b"\x1b[P",
        b"\x1b[2@",
        b"       ",
        b"\t",
        b"\x1bP",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn chunking_changes_neither_the_text_nor_a_match(
            parts in prop::collection::vec(prop::sample::select(&PARTS[..]), 0..60),
            sizes in prop::collection::vec(1..9usize, 1..20),
            (from, length, unbounded) in (0..40usize, 1..12usize, any::<bool>()),
        ) {
            let bytes = [b"x", &*parts.concat()].concat();
            let mut whole = Transcript::new(8);
            whole.push(&bytes, |_, _| {});
            let text = String::from_utf8(whole.read(View::Clean, 0..whole.clean.end()).0).unwrap();
            prop_assert!(!text.contains(['\x1b', '\r']));
            prop_assume!(!text.is_empty());
            let part: String = text.chars().skip(from % text.chars().count()).take(length).collect();
            let source = format!("{}{}", if unbounded { "(?s)^x?.*" } else { "" }, regex::escape(&part));
            let patterns = [(0, Pattern::new(&source, &mut 10_000).unwrap())];

            let (mut cut, mut window, mut found) = (Transcript::new(8), Window::new(View::Clean, 0), None);
            let (mut rest, mut sizes) = (&bytes[..], sizes.iter().cycle());
            while !rest.is_empty() {
                cut.push(rest.split_off(..rest.len().min(*sizes.next().unwrap())).unwrap(), |_, _| {});
                window.extend(&cut, None, cut.clean.end());
                if let Some((_, _, range)) = window.search(&patterns).filter(|_| found.is_none()) {
                    found = Some(cut.read(View::Clean, 0..range.end).0);
                }
                window.advance();
            }
            prop_assert_eq!(cut.read(View::Clean, 0..cut.clean.end()).0, text.as_bytes());
            prop_assert_eq!(&window.text, text.as_bytes());
            prop_assert!(found.unwrap().ends_with(part.as_bytes()));
        }
    }
}
