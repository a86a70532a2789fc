//! `shell_read` and `shell_wait`, and telling when a program wants input.

use std::time::Duration;

use sandboxd_protocol::terminals::{Miss, Reached, ShellRead, ShellWait, Unread, Until};
use sandboxd_protocol::{Encoding, Result};
use tokio::time::Instant;

use crate::messages::InputWait;
use crate::shell::no_shell;
use crate::state::State;
use crate::terminal::{Terminal, deadline};
use crate::transcript::View;

const DEFAULT_IDLE: Duration = Duration::from_millis(500);
/// The silence before the first probe, and the longest time between probes.
const PROBE_PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(250));
/// How long a job that cannot be inspected must be silent after what looks like a prompt.
const PROMPT_SILENCE: Duration = Duration::from_millis(500);

pub(crate) enum Woken {
    Done,
    WantsInput,
    Timeout,
}

impl Terminal {
    /// `shell_read`.
    pub async fn read(&self, params: ShellRead) -> Result<Unread> {
        let (_claim, view) = (self.claim()?, View::of(params.raw));
        let start = self.lock().transcript.unread(view);
        if let Some(wait) = params.wait_ms {
            self.within(Instant::now() + wait.0, |state| state.eof || state.transcript.end(view) > start).await;
        }
        let mut state = self.lock();
        let end = state.transcript.end(view);
        let (output, dropped_bytes) = state.transcript.read(view, start..end);
        state.transcript.consume(view, end);
        Ok(Unread {
            output: params.encoding.encode(&output),
            dropped_bytes,
            eof: state.eof,
            exit_code: state.final_code(),
        })
    }

    /// `shell_wait`.
    pub async fn wait(&self, params: ShellWait) -> Result<Reached> {
        let (_claim, view, deadline) = (self.claim()?, View::of(params.raw), deadline(params.timeout_secs));
        let reached = match params.until {
            Until::Input => matches!(self.input_wanted_or(deadline, |state| state.eof).await, Woken::WantsInput),
            Until::Idle => self.idle(params.idle_ms.map_or(DEFAULT_IDLE, |idle| idle.0), deadline).await,
            Until::Command if self.lock().shell.is_none() => return Err(no_shell()),
            Until::Command => self.prompt(deadline).await || self.lock().eof,
            Until::Exit => self.within(deadline, |state| state.eof).await,
            Until::Handback => {
                self.within(deadline, |state| state.eof || state.handed_back).await;
                std::mem::take(&mut self.lock().handed_back)
            }
        };
        let mut state = self.lock();
        let (mut end, mut exit_code) = (state.transcript.end(view), state.final_code());
        if let Some(shell) = state.shell.as_ref().filter(|_| reached && params.until == Until::Command && !state.eof) {
            (end, exit_code) = (state.transcript.convert(View::Clean, shell.output_end, view), Some(shell.status));
        }
        let (output, dropped_bytes) = state.transcript.read(view, state.transcript.unread(view)..end);
        if reached {
            state.transcript.consume(view, end);
        }
        Ok(Reached {
            reached,
            output: Encoding::Utf8.encode(&output),
            exit_code,
            password_prompt: state.at_password_prompt(),
            reason: (!reached).then_some(if state.eof { Miss::Eof } else { Miss::Timeout }),
            dropped_bytes,
            denials: Vec::new(),
        })
    }

    async fn idle(&self, silence: Duration, deadline: Instant) -> bool {
        loop {
            let (now, is_unread) = (Instant::now(), self.pty().is_ok_and(|pty| pty.output_queued()));
            // Output that we have yet to read shows that the silence was ours.
            let quiet_at = if is_unread { now + silence.max(PROBE_PAUSES.0) } else { self.lock().active_at + silence };
            if now >= quiet_at || now >= deadline {
                return now >= quiet_at;
            }
            if self.within(quiet_at.min(deadline), |state| state.eof).await {
                return true;
            }
        }
    }

    /// Waits until the shell is at its prompt with nothing left to run, and tells whether it is.
    pub(crate) async fn prompt(&self, deadline: Instant) -> bool {
        let at_prompt = |state: &State| state.shell.as_ref().is_some_and(|shell| shell.at_prompt);
        loop {
            if !self.within(deadline, |state| state.eof || at_prompt(state)).await || self.lock().eof {
                return false;
            }
            if self.lock().shell.as_ref().is_some_and(|shell| !shell.typed_ahead) {
                return true;
            }
            let woken = self.input_wanted_or(deadline, |state| state.eof || !at_prompt(state)).await;
            if matches!(woken, Woken::WantsInput) && self.pty().is_ok_and(|pty| !pty.job_in_foreground()) {
                let mut state = self.lock();
                if let Some(shell) = state.shell.as_mut().filter(|shell| shell.at_prompt) {
                    shell.typed_ahead = false;
                    return true;
                }
            }
            if Instant::now() >= deadline {
                return false;
            }
        }
    }

    /// Waits until `done` holds or the foreground job wants input.
    pub(crate) async fn input_wanted_or(&self, deadline: Instant, done: impl Fn(&State) -> bool) -> Woken {
        let mut pause = PROBE_PAUSES.0;
        loop {
            let active_at = self.lock().active_at;
            if self.within(deadline.min(Instant::now() + pause), |state| done(state)).await {
                return Woken::Done;
            }
            let last = Instant::now() >= deadline;
            // A program may redraw a spinner or a clock while it waits, so output only puts the probe off for a while.
            let quiet = self.lock().active_at == active_at;
            if (last || quiet || pause >= PROBE_PAUSES.1) && self.wants_input().await {
                return if done(&self.lock()) { Woken::Done } else { Woken::WantsInput };
            }
            if last {
                return Woken::Timeout;
            }
            pause = (pause * 3 / 2).min(PROBE_PAUSES.1);
        }
    }

    /// Whether the job is blocked reading, has taken all that was sent, and has no output on its way to us.
    async fn wants_input(&self) -> bool {
        let active_at = self.lock().active_at;
        if !self.pty().is_ok_and(|pty| !pty.input_queued()) {
            return false;
        }
        let answer = self.shared().probe().await;
        let state = self.lock();
        let settled = state.active_at == active_at
            && state.redactor.patience().is_none()
            && state.pty.as_ref().is_some_and(|pty| !pty.output_queued());
        let after_prompt = || state.transcript.clean.last().is_some_and(|byte| byte != b'\n');
        settled
            && match answer {
                InputWait::Reading => true,
                InputWait::NotReading | InputWait::Busy(_) | InputWait::Unanswered => false,
                InputWait::Unknown => {
                    after_prompt() && (state.at_password_prompt() || active_at.elapsed() >= PROMPT_SILENCE)
                }
            }
    }
}
