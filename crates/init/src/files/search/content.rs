//! Finds the lines of one file that match a pattern.

use std::io;

use grep_matcher::Matcher;
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkMatch};
use sandboxd_protocol::{Error, Result, text};

use super::skipped::describe;
use super::walk::Candidate;
use crate::files::excerpt;
use crate::files::messages::Line;
use crate::limits;

pub fn compile(pattern: &str) -> Result<RegexMatcher> {
    let mut builder = RegexMatcherBuilder::new();
    // In this order, `$` matches before `\r\n` too, and a pattern may still name `\r`.
    builder.multi_line(true).crlf(true).line_terminator(Some(b'\n'));
    builder.size_limit(limits::REGEX_BYTES).dfa_size_limit(limits::REGEX_BYTES).build(pattern).map_err(|error| {
        let advice = match error.kind() {
            grep_regex::ErrorKind::NotAllowed(_) => "it is matched against one line at a time",
            _ => "the syntax is ripgrep's, in which `\\` makes a character such as `(` plain",
        };
        // The lines before the last repeat the pattern.
        let error = error.to_string();
        let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
        Error::invalid(format!("`pattern` is refused: {}", text::escape(cause))).advise(advice)
    })
}

/// One thread's buffers.
pub struct Scanner {
    matcher: RegexMatcher,
    searcher: Searcher,
}

impl Scanner {
    pub fn new(matcher: RegexMatcher) -> Self {
        let mut builder = SearcherBuilder::new();
        builder.binary_detection(BinaryDetection::quit(0)).heap_limit(Some(limits::SEARCHED_LINE_BYTES));
        Self { matcher, searcher: builder.build() }
    }

    /// Calls `found` for each line until that returns false. An error says why the file was not read to its end.
    pub fn scan(&mut self, file: &Candidate<'_>, found: impl FnMut(Option<Line>) -> bool) -> Result<(), String> {
        let Some(opened) = file.open().map_err(describe)? else { return Ok(()) };
        let mut sink =
            Lines { matcher: &self.matcher, after: file.after_line, found, has_match: false, is_binary: false };
        match self.searcher.search_reader(&self.matcher, opened, &mut sink) {
            // The searcher's only error of its own.
            Err(cause) if cause.raw_os_error().is_none() => {
                Err(format!("a line is longer than {} MiB", limits::SEARCHED_LINE_BYTES >> 20))
            }
            Err(cause) => Err(describe(cause)),
            // Binary files are many, and worth a word only if this one was taken for text.
            Ok(()) if sink.is_binary && (sink.has_match || file.is_named) => {
                Err("it is binary: it has a NUL byte".into())
            }
            Ok(()) => Ok(()),
        }
    }
}

struct Lines<'a, F> {
    matcher: &'a RegexMatcher,
    /// The lines up to this one were on earlier pages.
    after: u64,
    found: F,
    has_match: bool,
    is_binary: bool,
}

impl<F: FnMut(Option<Line>) -> bool> Sink for Lines<'_, F> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, line: &SinkMatch<'_>) -> io::Result<bool> {
        self.has_match = true;
        let (number, bytes) = (line.line_number().unwrap_or_default(), line.bytes());
        if number <= self.after {
            return Ok(true);
        }
        let is_long = bytes.len() > limits::SHOWN_LINE_BYTES;
        let focus = is_long.then(|| self.matcher.find(bytes).ok().flatten()).flatten().map_or(0, |it| it.start());
        Ok((self.found)(Some(Line { number, text: excerpt::show(bytes, focus) })))
    }

    fn binary_data(&mut self, _: &Searcher, _: u64) -> io::Result<bool> {
        self.is_binary = true;
        Ok(true)
    }
}
