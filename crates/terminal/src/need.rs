//! Tells when a terminal's program is waiting for input.
//!
//! The kernel shows what a program is blocked on. Where that leaves a doubt, its output decides, and the result says so.

use std::time::Duration;

use sandboxd_init::probe::{Doubt, InputNeed};
use tokio::time::Instant;

use crate::messages::{InputWait, Request};
use crate::state::{PROBE_TIME, State};
use crate::terminal::Terminal;

/// The silence before the first probe.
pub const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// The longest time between probes.
pub const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// How long a program must be silent after what looks like a prompt. A spinner turns faster.
const PROMPT_SILENCE: Duration = Duration::from_millis(500);
/// The same for one that has set the terminal up for a line editor or a whole screen.
const EDITOR_SILENCE: Duration = Duration::from_millis(300);

#[derive(Clone, Copy)]
pub(crate) enum Question {
    /// Whether the job would read input now.
    Takes,
    /// Whether it can go on only with input.
    Needs,
}

#[derive(Clone, Copy)]
pub(crate) enum Woken {
    Done,
    WantsInput { uncertain: bool },
    Timeout { uncertain: bool },
}

impl Woken {
    pub fn is_uncertain(self) -> bool {
        matches!(self, Self::WantsInput { uncertain: true } | Self::Timeout { uncertain: true })
    }
}

impl Terminal {
    /// Waits until `done` holds or the answer is yes.
    pub(crate) async fn ask_until(
        &self,
        question: Question,
        deadline: Instant,
        done: impl Fn(&State) -> bool,
    ) -> Woken {
        let mut pause = FIRST_PAUSE;
        loop {
            let active_at = self.lock().active_at;
            if self.within(deadline.min(Instant::now() + pause), |state| done(state)).await {
                return Woken::Done;
            }
            let last = Instant::now() >= deadline;
            // A program may redraw a clock while it waits, so output only puts the probe off for a while.
            let quiet = self.lock().active_at == active_at;
            if last || quiet || pause >= LONGEST_PAUSE {
                match self.answer(question).await {
                    _ if done(&self.lock()) => return Woken::Done,
                    Woken::Timeout { .. } if !last => {}
                    woken => return woken,
                }
            }
            pause = (pause * 3 / 2).min(LONGEST_PAUSE);
        }
    }

    /// Yes only if the job has taken all that was sent, and has no output on its way to us.
    async fn answer(&self, question: Question) -> Woken {
        let active_at = self.lock().active_at;
        if !self.pty().is_ok_and(|pty| !pty.input_queued()) {
            return Woken::Timeout { uncertain: false };
        }
        let need = match question {
            Question::Needs => self.shared().ask(Request::ProbeNeed, PROBE_TIME).await.flatten(),
            Question::Takes => match self.shared().probe().await {
                InputWait::Reading => Some(InputNeed::Certain),
                InputWait::Unknown => Some(InputNeed::Doubtful(Doubt::Hidden)),
                _ => None,
            },
        };
        let state = &mut *self.lock();
        let (wanted, uncertain) = match need {
            None | Some(InputNeed::No) => (false, false),
            Some(InputNeed::Certain) => (true, false),
            Some(InputNeed::Doubtful(doubt)) => judge(state, doubt),
        };
        let settled = state.active_at == active_at
            && state.redactor.patience().is_none()
            && state.pty.as_ref().is_some_and(|pty| !pty.output_queued());
        if wanted && settled { Woken::WantsInput { uncertain } } else { Woken::Timeout { uncertain } }
    }
}

/// Whether the output shows a program that waits for input, and whether that is a guess.
fn judge(state: &mut State, doubt: Doubt) -> (bool, bool) {
    let (silence, modes) = (state.active_at.elapsed(), state.screen.modes());
    let is_mid_line = state.transcript.clean.last().is_some_and(|byte| byte != b'\n');
    match doubt {
        // Editors, pagers and monitors all have timers.
        Doubt::Timer if modes.alternate => (true, false),
        _ if is_mid_line && state.at_password_prompt() => (true, false),
        _ if modes.bracketed_paste || modes.alternate => (silence >= EDITOR_SILENCE, doubt != Doubt::Timer),
        Doubt::Child => (false, true),
        // A menu hides the cursor, and may leave it on a new line.
        _ => ((is_mid_line || modes.hidden_cursor) && silence >= PROMPT_SILENCE, true),
    }
}
