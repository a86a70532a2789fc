//! `shell_read` and `shell_wait`.

use std::time::Duration;

use sandboxd_protocol::terminals::{Miss, Reached, ShellRead, ShellWait, Unread, Until};
use sandboxd_protocol::{Encoding, Result};
use tokio::time::Instant;

use crate::need::{FIRST_PAUSE, Question, Woken};
use crate::shell::no_shell;
use crate::terminal::{Terminal, deadline};
use crate::transcript::View;

const DEFAULT_IDLE: Duration = Duration::from_millis(500);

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
        let mut uncertain = false;
        let reached = match params.until {
            Until::Input => {
                let woken = self.ask_until(Question::Needs, deadline, |state| state.eof).await;
                uncertain = woken.is_uncertain();
                matches!(woken, Woken::WantsInput { .. })
            }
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
            uncertain,
            dropped_bytes,
            denials: Vec::new(),
        })
    }

    async fn idle(&self, silence: Duration, deadline: Instant) -> bool {
        loop {
            let (now, is_unread) = (Instant::now(), self.pty().is_ok_and(|pty| pty.output_queued()));
            // Output that we have yet to read shows that the silence was ours.
            let quiet_at = if is_unread { now + silence.max(FIRST_PAUSE) } else { self.lock().active_at + silence };
            if now >= quiet_at || now >= deadline {
                return now >= quiet_at;
            }
            if self.within(quiet_at.min(deadline), |state| state.eof).await {
                return true;
            }
        }
    }
}
