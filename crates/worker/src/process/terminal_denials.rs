//! Gives each denial in a terminal to the command that met it, once.
//!
//! The sandbox's counters are read as each command begins, and compared for each result. The complaints of a command
//! that has ended come from the helper as clean text. A command that met nothing costs only those readings.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sandboxd_protocol::Pid;
use sandboxd_protocol::processes::Denial;
use sandboxd_terminal::limits::STEPS;
use sandboxd_terminal::messages::EndedCommand;
use tokio::sync::SetOnce;

use super::denials::{self, Ended};
use super::hints::{self, Ending};
use super::observed;
use crate::events::Events;
use crate::instance::{Counts, Instance};
use crate::{blocking, limits};

/// How many denials are remembered as published, so that the terminal's own end does not repeat them.
const PUBLISHED: usize = 4 * limits::DENIALS;

pub struct TerminalDenials {
    origin: Origin,
    state: Mutex<State>,
    /// Set once the terminal has ended, and its last command has been examined.
    complete: SetOnce<()>,
}

/// The terminal whose denials they are.
pub struct Origin {
    pub instance: Weak<Instance>,
    pub events: Events,
    pub sandbox_id: String,
    pub pid: Pid,
    /// The sandbox's name, if it lives on.
    pub lasting: Option<String>,
    /// The terminal's program as a command line, and its directory.
    pub program: String,
    pub cwd: PathBuf,
}

#[derive(Default)]
struct State {
    current: Command,
    /// The earlier exec steps of the batch that is running.
    steps: Vec<Command>,
    published: VecDeque<Denial>,
}

#[derive(Default)]
struct Command {
    number: u64,
    /// Its index in the batch that is running.
    step: Option<usize>,
    since: Counts,
    /// What was observed, once the next has begun.
    observed: Option<Vec<Denial>>,
    /// As they were found, before any offer to widen.
    found: Vec<Denial>,
    /// Those that no result has carried yet.
    untold: Vec<Denial>,
    is_examined: bool,
}

/// A command that is on its way to the shell. When this is dropped, it is the one that denials belong to.
pub struct Beginning<'a> {
    denials: &'a TerminalDenials,
    since: Option<Counts>,
}

impl TerminalDenials {
    /// `since` is from before the program started.
    pub fn new(origin: Origin, since: Counts) -> Arc<Self> {
        let state = State { current: Command { since, ..Command::default() }, ..State::default() };
        Arc::new(Self { origin, state: Mutex::new(state), complete: SetOnce::new() })
    }

    pub async fn beginning(&self) -> Beginning<'_> {
        let since = match self.origin.instance.upgrade() {
            Some(instance) => Some(instance.counts_if_quiet().await),
            None => None,
        };
        Beginning { denials: self, since }
    }

    /// A command begins now. `step` is its index, if it is an exec step of a batch.
    pub fn begin(&self, step: Option<usize>) {
        let Some(instance) = self.origin.instance.upgrade() else { return };
        let (now, state) = (instance.counts_so_far(), &mut *self.state.lock());
        let mut last = state.begin(now, step);
        // Steps with this index or a later one are left from a batch whose caller has gone.
        let is_earlier = |command: &Command| command.step.is_some_and(|it| step.is_none_or(|step| it < step));
        state.steps.retain(is_earlier);
        if is_earlier(&last) && state.steps.len() < STEPS {
            last.observed = Some(observed::denials(&instance, last.since, now));
            state.steps.push(last);
        }
    }

    pub fn end_batch(&self) {
        let state = &mut *self.state.lock();
        (state.steps, state.current.step) = (Vec::new(), None);
    }

    /// Whether the latest command has been seen to end.
    pub fn is_examined(&self) -> bool {
        self.state.lock().current.is_examined
    }

    /// Looks for new denials of the latest command, or of a `step` of the batch. `ended` is `None` while it runs.
    pub async fn examine(&self, step: Option<usize>, ended: Option<EndedCommand>) {
        let Some(instance) = self.origin.instance.upgrade() else { return };
        let command = self.state.lock().command(step).filter(|it| !it.is_examined).map(|it| it.readings());
        let Some((number, since, observed)) = command else { return };
        // The kernel refuses a connection before the proxy hears of it, so a command that may have met that waits.
        let is_suspect = |it: &EndedCommand| it.exit_code != 0 || hints::mentions_connecting(it.output.as_bytes());
        let mut found = match observed {
            Some(observed) => observed,
            None if ended.as_ref().is_some_and(is_suspect) => {
                observed::denials(&instance, since, instance.counts().await)
            }
            None => observed::denials(&instance, since, instance.counts_if_quiet().await),
        };
        let is_examined = ended.is_some();
        if let Some(ended) = ended {
            found.extend(observed::foreign_call(Some(ended.exit_code)));
            if let Some(ended) = self.complaints(ended).await {
                denials::add_inferred(&mut found, &instance, ended).await;
            }
        }

        let state = &mut *self.state.lock();
        let Some(command) = state.command(step).filter(|command| command.number == number) else { return };
        found.retain(|denial| !command.found.contains(denial));
        found.truncate(limits::DENIALS.saturating_sub(command.untold.len()));
        command.found.extend(found.iter().cloned());
        command.found.drain(..command.found.len().saturating_sub(PUBLISHED));
        denials::complete(&mut found, &instance, self.origin.lasting.as_deref());
        command.untold.extend(found.iter().cloned());
        command.is_examined = is_examined;
        // From then on the terminal's own outcome publishes them.
        if !self.complete.initialized() {
            denials::publish(&found, &self.origin.events, &self.origin.sandbox_id, self.origin.pid);
            state.published.extend(found.iter().cloned());
        }
        state.published.drain(..state.published.len().saturating_sub(PUBLISHED));
    }

    /// The denials for a result that is about to be sent.
    pub fn take(&self, step: Option<usize>) -> Vec<Denial> {
        self.state.lock().command(step).map(|command| std::mem::take(&mut command.untold)).unwrap_or_default()
    }

    pub fn was_published(&self, denial: &Denial) -> bool {
        self.state.lock().published.contains(denial)
    }

    /// The terminal has ended, and nothing more will be found.
    pub fn complete(&self) {
        self.state.lock().current.is_examined = true;
        let _ = self.complete.set(());
    }

    pub async fn completed(&self) {
        self.complete.wait().await;
    }

    /// What to infer denials from. A terminal has one output, so a complaint may be text that a command only shows. That
    /// is so if the command succeeded and is known only to read.
    async fn complaints(&self, ended: EndedCommand) -> Option<Ended> {
        let EndedCommand { line, cwd, exit_code, output } = ended;
        let complaints = hints::examined(output.as_bytes());
        let ending = if exit_code == 0 { Ending::Success } else { Ending::Failure };
        if !ending.has_complaint(complaints) {
            return None;
        }
        if ending == Ending::Success {
            let line = if cwd.is_some() { line? } else { self.origin.program.clone() };
            let is_short = line.len() <= hints::EXAMINED_BYTES;
            if is_short && blocking::run(move || Ok(sandboxd_approval::only_reads(&line))).await.ok()? {
                return None;
            }
        }
        // The helper may send anything, and each part of the path is looked up on the host.
        let cwd = cwd.filter(|cwd| cwd.starts_with('/') && cwd.len() < libc::PATH_MAX as usize);
        let cwd = cwd.map_or_else(|| self.origin.cwd.clone(), PathBuf::from);
        Some(Ended { ending, cwd, complaints: complaints.to_vec(), only_as_reader: false })
    }
}

impl State {
    /// Returns the command before.
    fn begin(&mut self, since: Counts, step: Option<usize>) -> Command {
        let next = Command { number: self.current.number + 1, step, since, ..Command::default() };
        std::mem::replace(&mut self.current, next)
    }

    fn command(&mut self, step: Option<usize>) -> Option<&mut Command> {
        let mut all = std::iter::once(&mut self.current).chain(&mut self.steps);
        all.find(|command| step.is_none() || command.step == step)
    }
}

impl Command {
    fn readings(&self) -> (u64, Counts, Option<Vec<Denial>>) {
        (self.number, self.since, self.observed.clone())
    }
}

impl Beginning<'_> {
    /// The shell did not take it, so the command before is still the latest.
    pub fn refused(mut self) {
        self.since = None;
    }
}

impl Drop for Beginning<'_> {
    fn drop(&mut self) {
        if let Some(since) = self.since {
            self.denials.state.lock().begin(since, None);
        }
    }
}
