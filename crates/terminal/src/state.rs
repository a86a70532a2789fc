//! All that is known about one terminal. It sits behind one lock, which is never held across a wait.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::termios::Termios;
use sandboxd_init::probe::Leader;
use sandboxd_ipc::{CallId, Link, ReplyTo};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::echo::Echoes;
use crate::limits::READER_LAG_BYTES;
use crate::messages::{FromHelper, InputWait, Request, TerminalId, ToHelper};
use crate::pty::Pty;
use crate::recording::Recording;
use crate::redact::Redactor;
use crate::screen::Screen;
use crate::shell::Shell;
use crate::size::Size;
use crate::transcript::{Transcript, View};

/// How long a probe may take. Whoever needs the answer asks again.
pub const PROBE_TIME: Duration = Duration::from_secs(1);

/// The helper's end of its channel.
pub type WorkerLink = Link<FromHelper, ToHelper>;

pub struct Shared {
    pub state: Mutex<State>,
    /// Wakes every call that is waiting.
    pub changed: Notify,
    /// Wakes the task that reads.
    pub pump: Notify,
    /// Keeps writes whole. Holds the length of the line that is being typed.
    pub writer: tokio::sync::Mutex<usize>,
    pub id: TerminalId,
    pub worker: Arc<WorkerLink>,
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
        self.ask(Request::Probe, PROBE_TIME).await.flatten().into()
    }

    /// The terminal's own program, if it can be inspected.
    pub async fn leader(&self) -> Option<Leader> {
        self.ask(Request::ProbeLeader, PROBE_TIME).await.flatten()
    }

    /// `None` if the worker does not answer within `limit`.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        request: impl FnOnce(ReplyTo<T>) -> Request,
        limit: Duration,
    ) -> Option<T> {
        timeout(limit, self.worker.call(|reply| (self.id, request(reply)))).await.ok()?.ok()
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
    pub warning: Option<String>,
    pub shell: Option<Shell>,
    pub last_command: LastCommand,
    /// When there was last input or output.
    pub active_at: Instant,
    /// When text was last typed, unless a key has followed it.
    pub text_typed_at: Option<Instant>,
    /// A call is using the unread position.
    pub claimed: bool,
    /// The last call that used it, and where it was before that call last moved it.
    pub last_reader: Option<(CallId, (View, u64))>,
    /// The raw offset that a waiting expect has seen.
    pub expect_seen: Option<u64>,
    pub attached: BTreeMap<u64, Attached>,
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

/// The command that a shell was last given.
#[derive(Default)]
pub struct LastCommand {
    /// Its text. `None` if that is too long, or was edited with keys.
    pub line: Option<String>,
    /// Some of it was secret input.
    pub has_secret: bool,
    /// What has been typed at the prompt for the next, with a NUL for each byte of a secret.
    pub typing: Vec<u8>,
    /// Where it begins in the clean text.
    pub start: u64,
    /// The number of the prompt at which it was given.
    pub prompt: u64,
}

/// What the terminal knows of one attachment.
pub struct Attached {
    pub answers_queries: bool,
    pub lossless_at: Option<u64>,
    pub read_only: bool,
    /// `None` until the first redraw.
    pub offset: Option<u64>,
}

impl State {
    /// With no PTY, shell or recording yet.
    pub fn new(size: Size) -> Self {
        Self {
            pty: None,
            transcript: Transcript::new(size.cols()),
            screen: Screen::new(size),
            echoes: Echoes::default(),
            redactor: Redactor::default(),
            recording: None,
            warning: None,
            shell: None,
            last_command: LastCommand::default(),
            active_at: Instant::now(),
            text_typed_at: None,
            claimed: false,
            last_reader: None,
            expect_seen: None,
            attached: BTreeMap::new(),
            handed_back: false,
            exit_code: None,
            closed: false,
            abandoned: false,
            eof: false,
        }
    }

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
        self.echoes.follow(&self.transcript, &text);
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
        // What is read after the program's end fits in the transcript, so a slow person does not hold that up.
        let lossless =
            self.attached.values().filter_map(|person| person.lossless_at.filter(|_| self.exit_code.is_none()));
        lossless.chain(self.expect_seen).any(|seen| self.transcript.raw.end().saturating_sub(seen) > READER_LAG_BYTES)
    }

    /// The exit code, once all output is in.
    pub fn final_code(&self) -> Option<i32> {
        self.exit_code.filter(|_| self.eof)
    }

    /// Whether it is a shell that has yet to show its first prompt.
    pub fn shell_is_starting(&self) -> bool {
        self.shell.as_ref().is_some_and(|shell| shell.is_starting)
    }

    /// `None` once the terminal is hung up.
    pub fn modes(&self) -> Option<Termios> {
        self.pty.as_ref()?.modes().ok()
    }

    pub fn at_password_prompt(&self) -> bool {
        self.pty.as_ref().is_some_and(|pty| pty.at_password_prompt())
    }
}
