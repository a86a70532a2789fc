//! All that is known about one terminal. It sits behind one lock, which is never held across a wait.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::termios::Termios;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{Instant, timeout};

use crate::attach::Attached;
use crate::echo::Echoes;
use crate::limits::READER_LAG_BYTES;
use crate::link::{InputWait, NeedsUser, Request};
use crate::pty::Pty;
use crate::recording::Recording;
use crate::redact::Redactor;
use crate::screen::Screen;
use crate::shell::Shell;
use crate::transcript::Transcript;

/// How long a probe may take. Whoever needs the answer asks again.
const PROBE_TIME: Duration = Duration::from_secs(1);

pub struct Shared {
    pub state: Mutex<State>,
    /// Wakes every call that is waiting.
    pub changed: Notify,
    /// Wakes the task that reads.
    pub pump: Notify,
    /// Keeps writes whole. Holds the length of the line that is being typed.
    pub writer: tokio::sync::Mutex<usize>,
    pub requests: mpsc::Sender<Request>,
    pub on_needs_user: Box<dyn Fn(NeedsUser) + Send + Sync>,
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and wakes all that may be waiting for that.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.changed.notify_waiters();
        self.pump.notify_one();
        result
    }

    pub async fn probe(&self) -> InputWait {
        self.ask(Request::Probe, PROBE_TIME).await.unwrap_or(InputWait::Unanswered)
    }

    pub async fn ask<T>(&self, request: impl FnOnce(oneshot::Sender<T>) -> Request, limit: Duration) -> Option<T> {
        let (sender, reply) = oneshot::channel();
        let exchange = async {
            self.requests.send(request(sender)).await.ok()?;
            reply.await.ok()
        };
        timeout(limit, exchange).await.ok()?
    }
}

pub struct State {
    /// Gone once the terminal is hung up.
    pub pty: Option<Arc<Pty>>,
    pub transcript: Transcript,
    pub screen: Screen,
    pub echoes: Echoes,
    pub redactor: Redactor,
    pub recording: Option<Recording>,
    /// Why the recording was cut short.
    pub warnings: Vec<String>,
    pub shell: Option<Shell>,
    /// When there was last input or output.
    pub active_at: Instant,
    /// A call is using the unread position.
    pub claimed: bool,
    /// The raw offset that a waiting expect has seen.
    pub expect_seen: Option<u64>,
    pub attached: BTreeMap<u64, Attached>,
    pub needs_user: bool,
    /// A person has left, and no wait has reported it yet.
    pub handed_back: bool,
    pub exit_code: Option<i32>,
    /// `close` was called, or every handle was dropped.
    pub closed: bool,
    /// There is no point in waiting for an exit code any more.
    pub abandoned: bool,
    /// The program has ended, and all its output is in the transcript.
    pub eof: bool,
}

impl State {
    /// Takes output that has passed the redactor.
    pub fn ingest(&mut self, bytes: &[u8]) {
        if let Some(recording) = &mut self.recording {
            recording.output(bytes);
        }
        let text = self.transcript.push(bytes, |token, offset| {
            self.screen.push(token);
            if let Some(shell) = &mut self.shell {
                shell.push(token, offset);
            }
        });
        self.echoes.output(&text);
        self.active_at = Instant::now();
        let answers = self.screen.take_answers();
        if let Some(pty) = &self.pty
            && !answers.is_empty()
            && !self.attached.values().any(|person| person.answers_queries)
        {
            // A program whose input is full is not waiting for an answer.
            let _ = rustix::io::write(&pty.master, &answers);
            // If the program does not read it, it ends up at the prompt.
            self.shell.iter_mut().for_each(|shell| shell.line_begun = true);
        }
    }

    /// Whether reading must pause for a reader that may lose nothing.
    pub fn reader_lags(&self) -> bool {
        let lossless = self.attached.values().filter_map(|person| person.lossless_at);
        lossless.chain(self.expect_seen).any(|seen| self.transcript.raw.end().saturating_sub(seen) > READER_LAG_BYTES)
    }

    /// The exit code, once all output is in.
    pub fn final_code(&self) -> Option<i32> {
        self.exit_code.filter(|_| self.eof)
    }

    /// Whether it is a shell that has yet to show its first prompt.
    pub fn shell_is_starting(&self) -> bool {
        self.shell.as_ref().is_some_and(|shell| shell.prompts == 0)
    }

    /// `None` once the terminal is hung up.
    pub fn modes(&self) -> Option<Termios> {
        self.pty.as_ref()?.modes().ok()
    }

    pub fn at_password_prompt(&self) -> bool {
        self.pty.as_ref().is_some_and(|pty| pty.at_password_prompt())
    }
}
