//! `shell_expect` and `shell_expect_cases`: waiting for patterns, and answering them.

use std::ops::Range;
use std::time::Duration;

use regex::bytes::Captures;
use sandboxd_protocol::terminals::{
    Case, CasesStep, ExpectStep, Expected, Miss, SendStep, ShellExpect, ShellExpectCases, Tag,
};
use sandboxd_protocol::{Encoding, Error, ErrorKind, Result, Seconds, text};
use tokio::time::{Instant, timeout_at};

use crate::input::Input;
use crate::matcher::{Pattern, Window};
use crate::messages::Request;
use crate::terminal::{Terminal, deadline};
use crate::transcript::View;
use crate::{limits, threads};

const DEFAULT_RETRIES: u32 = 10;
/// A search that could take more steps than this runs on another thread.
const INLINE_STEPS: usize = 1 << 20;
/// How long past its deadline a call waits for such a search.
const SEARCH_GRACE: Duration = Duration::from_secs(2);
/// A search that is mostly over old text waits this many times as long as the last one took.
const SEARCH_SPACING: u32 = 8;

/// Cases that have been checked and compiled.
pub(crate) struct Cases {
    step: CasesStep,
    patterns: Vec<Pattern>,
    /// They stand for a lone pattern, so the result names no case.
    lone: bool,
}

impl Cases {
    pub fn lone(step: ExpectStep, budget: &mut usize) -> Result<Self> {
        let ExpectStep { pattern, timeout_secs, raw, match_echo } = step;
        let cases = vec![Case { pattern, ..Case::default() }];
        Ok(Self { lone: true, ..Self::new(CasesStep { cases, timeout_secs, raw, match_echo }, budget)? })
    }

    pub fn new(step: CasesStep, budget: &mut usize) -> Result<Self> {
        if step.cases.is_empty() {
            return Err(Error::invalid("cases is empty; give at least one pattern and tag"));
        }
        if step.cases.len() > limits::CASES {
            return Err(Error::limit(format!("more than {} cases; join patterns with |", limits::CASES)));
        }
        let compile = |case: &Case| {
            if case.retries.is_some_and(|retries| retries > limits::RETRIES) {
                return Err(Error::limit(format!("retries is above {}; lower it", limits::RETRIES)));
            }
            let pattern = Pattern::new(&case.pattern, budget)?;
            check_response(case, &pattern).map(|()| pattern)
        };
        Ok(Self { patterns: step.cases.iter().map(compile).collect::<Result<_>>()?, step, lone: false })
    }
}

/// Runs `work`, which compiles patterns, where it cannot hold up other terminals.
pub(crate) async fn compile<T: Send + 'static>(
    work: impl FnOnce(&mut usize) -> Result<T> + Send + 'static,
) -> Result<T> {
    let compiled = threads::run(|| work(&mut { limits::PATTERN_RANGES })).await;
    compiled.ok_or_else(|| Error::io("compile the patterns", rustix::io::Errno::NOTRECOVERABLE))?
}

struct Hit {
    case: usize,
    range: Range<u64>,
    captures: Vec<String>,
}

impl Terminal {
    /// `shell_expect`.
    pub async fn expect(&self, params: ShellExpect) -> Result<Expected> {
        let _claim = self.claim()?;
        self.run_cases(&compile(|budget| Cases::lone(params.into(), budget)).await?, None).await
    }

    /// `shell_expect_cases`.
    pub async fn expect_cases(&self, params: ShellExpectCases) -> Result<Expected> {
        let _claim = self.claim()?;
        self.run_cases(&compile(|budget| Cases::new(params.into(), budget)).await?, None).await
    }

    pub(crate) async fn run_cases(&self, cases: &Cases, default_timeout: Option<Seconds>) -> Result<Expected> {
        let (view, deadline) = (View::of(cases.step.raw), deadline(cases.step.timeout_secs.or(default_timeout)));
        let _watch = Watch(self);
        let start = self.lock().transcript.unread(view);
        let retries = |case: &Case| if case.tag == Tag::Continue { case.retries.unwrap_or(DEFAULT_RETRIES) } else { 1 };
        let mut left: Vec<u32> = cases.step.cases.iter().map(retries).collect();
        let outcome = loop {
            let live = cases.patterns.iter().cloned().enumerate().filter(|(number, _)| left[*number] > 0);
            let hit = match self.find(&cases.step, live.collect(), deadline).await {
                Ok(hit) => hit,
                Err(miss) => break Err(miss),
            };
            let case = &cases.step.cases[hit.case];
            self.respond(case, &cases.patterns[hit.case], &hit.captures).await?;
            self.lock().transcript.consume(view, if case.tag == Tag::Next { hit.range.start } else { hit.range.end });
            if case.tag != Tag::Continue {
                break Ok(hit);
            }
            left[hit.case] -= 1;
            tokio::task::yield_now().await;
        };
        let mut result = {
            let state = self.lock();
            let end = outcome.as_ref().map_or(state.transcript.end(view), |hit| hit.range.end);
            let (output, dropped_bytes) = state.transcript.read(view, start..end);
            let output = Encoding::Utf8.encode(&output);
            Expected { output, dropped_bytes, exit_code: state.final_code(), ..Expected::default() }
        };
        let hit = match outcome {
            Ok(hit) => hit,
            Err(miss) => {
                let pattern = cases.lone.then(|| cases.step.cases[0].pattern.clone());
                return Ok(Expected { reason: Some(miss), pattern, ..result });
            }
        };
        let case = &cases.step.cases[hit.case];
        if case.tag == Tag::NeedsUser {
            self.shared().update(|state| state.handed_back = false);
            let prompt = text::shorten(&hit.captures[0], 200).into_owned();
            self.shared().worker.notify((self.shared().id, Request::NeedsUser { label: case.label.clone(), prompt }));
        }
        if !cases.lone {
            (result.matched_case, result.tag, result.label) = (Some(hit.case), Some(case.tag), case.label.clone());
        }
        Ok(Expected { matched: true, pattern: Some(case.pattern.clone()), captures: hit.captures, ..result })
    }

    async fn respond(&self, case: &Case, pattern: &Pattern, captures: &[String]) -> Result<()> {
        let Some(template) = &case.respond else { return Ok(()) };
        let input = expand(template, |name| Some(captures.get(group(pattern, name)?)?.as_str()))?;
        match self.send_all(&Input::new(SendStep { input, secret: case.secret, ..SendStep::default() })?).await {
            // The program has ended since it asked. That is a result, and the match stands.
            Err(error) if matches!(error.kind, ErrorKind::Conflict | ErrorKind::NotFound) => Ok(()),
            result => result,
        }
    }

    /// Waits for the first of `patterns` that matches the unread text.
    async fn find(&self, step: &CasesStep, patterns: Vec<(usize, Pattern)>, deadline: Instant) -> Result<Hit, Miss> {
        let view = View::of(step.raw);
        let mut search = Search { window: Window::new(view, self.lock().transcript.unread(view)), patterns };
        let mut due = Instant::now();
        loop {
            let (seen, eof) = {
                let mut state = self.lock();
                let echoes = Some(&state.echoes).filter(|_| !step.match_echo);
                let undecided = echoes.filter(|_| !state.eof).and_then(|echoes| echoes.undecided());
                let end = undecided.map(|start| state.transcript.convert(View::Clean, start, view));
                search.window.extend(&state.transcript, echoes, end.unwrap_or_else(|| state.transcript.end(view)));
                if state.reader_lags() {
                    self.shared().pump.notify_one();
                }
                state.expect_seen = Some(state.transcript.raw.end());
                (state.transcript.raw.end(), state.eof)
            };
            let now = Instant::now();
            let last = eof || now >= deadline;
            let mostly_new = search.patterns.iter().all(|(_, it)| search.window.span(it) <= 3 * search.window.fresh());
            let searching = last || mostly_new || now >= due;
            if searching {
                let hit;
                (search, hit) =
                    timeout_at(deadline + SEARCH_GRACE, search.run()).await.ok().flatten().ok_or(Miss::Timeout)?;
                if let Some(hit) = hit {
                    return Ok(hit);
                }
                due = Instant::now() + now.elapsed() * SEARCH_SPACING;
            }
            if last {
                return Err(if eof { Miss::Eof } else { Miss::Timeout });
            }
            let wake_at = if searching { deadline } else { due.min(deadline) };
            self.within(wake_at, |state| state.eof || state.transcript.raw.end() > seen).await;
        }
    }
}

/// Lets the output run free again when an expect ends.
struct Watch<'a>(&'a Terminal);

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.0.shared().update(|state| state.expect_seen = None);
    }
}

struct Search {
    window: Window,
    patterns: Vec<(usize, Pattern)>,
}

impl Search {
    async fn run(mut self) -> Option<(Self, Option<Hit>)> {
        let cost =
            self.patterns.iter().fold(0, |sum: usize, (_, pattern)| sum.saturating_add(self.window.cost(pattern)));
        let search = move || {
            let found = self.window.search(&self.patterns);
            let hit = found.map(|(case, captures, range)| Hit { case, range, captures: groups(&captures) });
            self.window.advance();
            (self, hit)
        };
        if cost <= INLINE_STEPS { Some(search()) } else { threads::run(search).await }
    }
}

/// The text of each group. Nested groups could multiply a long match, so together they get a few times its limit.
fn groups(captures: &Captures) -> Vec<String> {
    let mut room = 4 * limits::TRANSCRIPT_BYTES;
    let text = |group: Option<regex::bytes::Match>| {
        let bytes = group.map_or(&[][..], |group| &group.as_bytes()[..group.len().min(room)]);
        room -= bytes.len();
        Encoding::Utf8.encode(bytes)
    };
    captures.iter().map(text).collect()
}

fn group(pattern: &Pattern, name: &str) -> Option<usize> {
    let number = name.parse().ok().filter(|&number| number < pattern.regex.captures_len());
    number.or_else(|| pattern.regex.capture_names().position(|known| known == Some(name)))
}

fn check_response(case: &Case, pattern: &Pattern) -> Result<()> {
    let input = expand(case.respond.as_deref().unwrap_or_default(), |name| group(pattern, name).map(|_| ""))?;
    Input::new(SendStep { input, secret: case.secret, ..SendStep::default() }).map(drop)
}

/// Expands `$1`, `${name}` and `$$` in one pass. An error never quotes the template, which may be a secret.
fn expand<'a>(template: &str, group: impl Fn(&str) -> Option<&'a str>) -> Result<String> {
    let unknown = || Error::invalid("respond names a group that its pattern does not have; write $$ for a dollar sign");
    let (mut expanded, mut rest) = (String::new(), template);
    while expanded.len() <= limits::COMMAND_BYTES {
        let Some((before, after)) = rest.split_once('$') else { return Ok(expanded + rest) };
        expanded += before;
        let digits = after.bytes().take_while(u8::is_ascii_digit).count();
        let braced = after.strip_prefix('{').map(|inside| inside.split_once('}').ok_or_else(unknown)).transpose()?;
        let value;
        (value, rest) = match braced.or((digits > 0).then(|| after.split_at(digits))) {
            Some((name, after)) => (group(name).ok_or_else(unknown)?, after),
            None => ("$", after.strip_prefix('$').unwrap_or(after)),
        };
        expanded += value;
    }
    Err(Error::limit(format!("respond expands to more than {} bytes; use smaller groups", limits::COMMAND_BYTES)))
}
