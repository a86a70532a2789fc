//! Finds the lines of one file that match a pattern.

use std::convert::Infallible;
use std::io::{self, Read};

use grep_matcher::Matcher;
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkMatch};
use regex_syntax::ast::{self, AssertionKind, Ast};
use sandboxd_protocol::{Error, Result, text};

use super::skipped::describe;
use super::walk::Candidate;
use crate::files::excerpt;
use crate::files::messages::Line;
use crate::limits;

/// Such a file fits the 64 KiB that a searcher starts with, even once it is decoded from UTF-16.
const SMALL_FILE_BYTES: u64 = 32 << 10;

pub fn compile(pattern: &str) -> Result<RegexMatcher> {
    let mut builder = RegexMatcherBuilder::new();
    builder.multi_line(true).line_terminator(Some(b'\n')).ban_byte(Some(0));
    let pattern = &with_either_ending(pattern);
    builder.size_limit(limits::REGEX_BYTES).dfa_size_limit(limits::REGEX_BYTES).build(pattern).map_err(|error| {
        let message = error.to_string();
        let advice = match error.kind() {
            grep_regex::ErrorKind::NotAllowed(_) => "it is matched against one line at a time",
            grep_regex::ErrorKind::Banned(_) => "files with a NUL byte are not searched",
            _ if message.contains("size limit") => "make its repetitions smaller",
            _ => "the syntax is ripgrep's, in which `\\` makes a character such as `(` plain",
        };
        // The lines before the last repeat the pattern.
        let cause = message.lines().last().unwrap_or_default().trim_start_matches("error: ");
        Error::invalid(format!("`pattern` is refused: {}", text::escape(cause))).advise(advice)
    })
}

/// Lets each `$` match before `\r\n` too. The regex crate's own mode for that would hide `\r` from `.` and from `\r$`.
fn with_either_ending(pattern: &str) -> String {
    struct LineEnds(Vec<usize>);

    impl ast::Visitor for LineEnds {
        type Output = Vec<usize>;
        type Err = Infallible;

        fn visit_pre(&mut self, node: &Ast) -> Result<(), Infallible> {
            if let Ast::Assertion(assertion) = node {
                self.0.extend((assertion.kind == AssertionKind::EndLine).then_some(assertion.span.start.offset));
            }
            Ok(())
        }

        fn finish(self) -> Result<Vec<usize>, Infallible> {
            Ok(self.0)
        }
    }

    let mut pattern = pattern.to_owned();
    // Building it will say what is wrong with one that does not parse.
    if let Ok(parsed) = ast::parse::Parser::new().parse(&pattern) {
        let Ok(ends) = ast::visit(&parsed, LineEnds(Vec::new()));
        ends.into_iter().rev().for_each(|at| pattern.replace_range(at..=at, r"(?:\r?$)"));
    }
    pattern
}

/// One thread's buffers.
pub struct Scanner {
    matcher: RegexMatcher,
    searcher: Searcher,
    small_file: Vec<u8>,
}

impl Scanner {
    pub fn new(matcher: RegexMatcher) -> Self {
        Self { matcher, searcher: new_searcher(), small_file: Vec::with_capacity(SMALL_FILE_BYTES as usize) }
    }

    /// Calls `found` for each line until that returns false. An error says why the file was not read to its end.
    pub fn scan(&mut self, file: &Candidate<'_>, found: impl FnMut(Option<Line>) -> bool) -> Result<(), String> {
        let Some((opened, size)) = file.open().map_err(describe)? else { return Ok(()) };
        let mut sink = Lines { matcher: &self.matcher, after: file.after_line, found, has_match: false, nul_at: None };
        let result = if (1..=SMALL_FILE_BYTES).contains(&size) {
            // Most files: this takes one system call in place of three, and counts no lines unless one matches.
            self.small_file.clear();
            opened.take(size).read_to_end(&mut self.small_file).map_err(describe)?;
            self.searcher.search_slice(&self.matcher, &self.small_file, &mut sink)
        } else {
            self.searcher.search_reader(&self.matcher, opened, &mut sink)
        };
        // A searcher drops the whole buffer that has a NUL. One that a long line has grown would drop more of the next
        // file, so results would depend on which thread took it.
        if size > SMALL_FILE_BYTES {
            self.searcher = new_searcher();
        }
        match (result, sink.nul_at) {
            // The searcher's only error of its own.
            (Err(cause), _) if cause.raw_os_error().is_none() => {
                Err(format!("a line is longer than {} MiB", limits::SEARCHED_LINE_BYTES >> 20))
            }
            (Err(cause), _) => Err(describe(cause)),
            // Binary files are many, and worth a word only if this one could be taken for text.
            (Ok(()), Some(offset)) if sink.has_match || file.is_named || offset > SMALL_FILE_BYTES => {
                Err(format!("it counts as binary, as byte {offset} is NUL"))
            }
            (Ok(()), _) => Ok(()),
        }
    }
}

fn new_searcher() -> Searcher {
    let mut builder = SearcherBuilder::new();
    builder.binary_detection(BinaryDetection::quit(0)).heap_limit(Some(limits::SEARCHED_LINE_BYTES)).build()
}

struct Lines<'a, F> {
    matcher: &'a RegexMatcher,
    /// The lines up to this one were on earlier pages.
    after: u64,
    found: F,
    has_match: bool,
    nul_at: Option<u64>,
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

    fn binary_data(&mut self, _: &Searcher, offset: u64) -> io::Result<bool> {
        self.nul_at = Some(offset);
        Ok(true)
    }
}
