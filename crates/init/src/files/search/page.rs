//! One page of a search: collects what threads find, in the order of the walk, until it is full or the time is up.
//!
//! A page holds only what lies before the first unfinished file, so its cursor neither loses nor repeats a match.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use sandboxd_protocol::{Error, Result, text};
use serde_bytes::ByteBuf;

use super::skipped;
use super::walk::Batch;
use crate::files::messages::{Cursor, Found, Line};
use crate::limits;

pub struct Page {
    state: Mutex<State>,
    complete: Condvar,
    started: Instant,
}

#[derive(Default)]
struct State {
    max_matches: usize,
    /// The batches from the first unfinished one on. Its number is `first`.
    open: VecDeque<Part>,
    first: usize,
    /// Matches in all batches, also those that must wait for earlier ones.
    found: usize,
    /// What is in its final order.
    matches: Vec<(ByteBuf, Option<Line>)>,
    /// Their paths and lines.
    bytes: usize,
    skipped: Vec<String>,
    more_skipped: usize,
    /// How far that reaches: a batch, a file in it, and a line of that.
    reached: Option<(Arc<Batch>, usize, u64)>,
    /// There is a match that did not fit.
    is_full: bool,
    has_last_batch: bool,
    is_answered: bool,
}

/// What a batch has given and the page has not yet taken.
struct Part {
    batch: Arc<Batch>,
    events: Vec<(usize, Event)>,
    /// The last file that was read to its end.
    last_finished: Option<usize>,
    is_finished: bool,
}

enum Event {
    /// A line, or in a search by name the file itself.
    Match(Option<Line>),
    Skipped(String),
}

/// The threads that fill a page call these. Each `bool` says whether to go on with that batch.
impl Page {
    pub fn new(max_matches: usize) -> Self {
        let state = Mutex::new(State { max_matches, ..State::default() });
        Self { state, complete: Condvar::new(), started: Instant::now() }
    }

    /// Whether a further batch could be on this page.
    pub fn wants_more(&self) -> bool {
        let mut state = self.state.lock();
        // Behind one slow file, finished batches would pile up with their directories' descriptors.
        while state.open.len() >= limits::SEARCH_BATCHES && !state.is_answered {
            self.complete.wait(&mut state);
        }
        !state.is_answered && !state.has_last_batch && state.found <= state.max_matches
    }

    /// Gives the batch its number. `None` stands for the end of the walk.
    pub fn add_batch(&self, batch: Option<Arc<Batch>>) -> Option<(usize, Arc<Batch>)> {
        let mut state = self.state.lock();
        let Some(batch) = batch else {
            state.has_last_batch = true;
            self.complete.notify_all();
            return None;
        };
        let events = Vec::from_iter(batch.problems.iter().map(|problem| (0, Event::Skipped(problem.clone()))));
        state.open.push_back(Part { batch: batch.clone(), events, last_finished: None, is_finished: false });
        Some((state.first + state.open.len() - 1, batch))
    }

    pub fn add_match(&self, batch: usize, file: usize, line: Option<Line>) -> bool {
        self.update(batch, |part| part.events.push((file, Event::Match(line))), 1)
    }

    pub fn finish_file(&self, batch: usize, file: usize, problem: Option<String>) -> bool {
        let change = |part: &mut Part| {
            let named = problem.map(|problem| skipped::problem(&part.batch.path(file), &problem));
            part.events.extend(named.map(|problem| (file, Event::Skipped(problem))));
            part.last_finished = Some(file);
        };
        self.update(batch, change, 0)
    }

    pub fn finish_batch(&self, batch: usize) {
        self.update(batch, |part| part.is_finished = true, 0);
    }

    fn update(&self, batch: usize, change: impl FnOnce(&mut Part), matches: usize) -> bool {
        let mut state = self.state.lock();
        let (index, was_blocked) = (batch - state.first, state.open.len() >= limits::SEARCH_BATCHES);
        change(&mut state.open[index]);
        state.found += matches;
        let events = &state.open[index].events;
        // With this many, the page is full before the rest of the batch could matter.
        let has_enough = events.len() > state.max_matches
            && events.iter().filter(|(_, event)| matches!(event, Event::Match(_))).count() > state.max_matches;
        if index == 0 {
            let is_first_step = state.reached.is_none();
            state.take_ordered();
            if state.is_complete() || was_blocked || is_first_step {
                self.complete.notify_all();
            }
        }
        !(has_enough || state.is_full || state.is_answered)
    }

    /// Returns the page once it is complete, or what there is of it after `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<Found> {
        let mut state = self.state.lock();
        self.complete.wait_while_until(&mut state, |state| !state.is_complete(), self.started + timeout);
        let has_not_moved = |state: &mut State| !state.is_complete() && state.reached.is_none();
        self.complete.wait_while_until(&mut state, has_not_moved, self.started + limits::FIRST_STEP_TIME);
        state.is_answered = true;
        self.complete.notify_all();
        if has_not_moved(&mut state) {
            let slow = state.open.front().and_then(|part| Some(part.batch.path(part.batch.files().next()?.0)));
            let what = slow.map_or("the first directory".into(), text::escape);
            let advice = "raise `timeout_secs`, simplify `pattern`, or leave that out with `glob`";
            return Err(Error::limit(format!("all the time went on {what}")).advise(advice));
        }
        let truncated = state.is_full || !state.is_complete();
        let cursor =
            |(batch, file, line): &(Arc<Batch>, usize, u64)| Cursor { path: batch.path(*file).into(), line: *line };
        let more = (state.more_skipped > 0).then(|| format!("and {} more", state.more_skipped));
        Ok(Found {
            next: state.reached.as_ref().filter(|_| truncated).map(cursor),
            timed_out: !state.is_complete(),
            matches: std::mem::take(&mut state.matches),
            skipped: state.skipped.drain(..).chain(more).collect(),
        })
    }
}

impl State {
    fn is_complete(&self) -> bool {
        self.is_full || self.has_last_batch && self.open.is_empty()
    }

    /// Takes all that no unfinished file comes before.
    fn take_ordered(&mut self) {
        while let Some(part) = self.open.front_mut().filter(|_| !self.is_full) {
            for (file, event) in part.events.drain(..) {
                match event {
                    Event::Match(_) if self.matches.len() == self.max_matches || self.bytes >= limits::PAGE_BYTES => {
                        return self.is_full = true;
                    }
                    Event::Match(line) => {
                        let number = line.as_ref().map_or(Cursor::WHOLE_FILE, |line| line.number);
                        let path = part.batch.path(file);
                        self.bytes += path.len() + line.as_ref().map_or(0, |line| line.text.len());
                        self.matches.push((path.into(), line));
                        self.reached = Some((part.batch.clone(), file, number));
                    }
                    Event::Skipped(problem) => {
                        match self.skipped.len() < limits::SKIPPED_PATHS {
                            true => self.skipped.push(problem),
                            false => self.more_skipped += 1,
                        }
                        self.reached = Some((part.batch.clone(), file, Cursor::WHOLE_FILE));
                    }
                }
            }
            let finished = if part.is_finished { Some(part.batch.last_index()) } else { part.last_finished.take() };
            let is_behind = |file: &usize| {
                self.reached
                    .as_ref()
                    .is_some_and(|(batch, reached, _)| Arc::ptr_eq(batch, &part.batch) && reached > file)
            };
            if let Some(file) = finished.filter(|file| !is_behind(file)) {
                self.reached = Some((part.batch.clone(), file, Cursor::WHOLE_FILE));
            }
            if !part.is_finished {
                return;
            }
            self.open.pop_front();
            self.first += 1;
        }
    }
}
