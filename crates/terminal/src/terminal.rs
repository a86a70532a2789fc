//! The handle on a terminal: its life, the methods that never wait for output, and what the others share.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sandboxd_ipc::{CallId, Json};
use sandboxd_protocol::terminals::{self, Closed, ShellClose, ShellScreen, ShellSignal};
use sandboxd_protocol::{Empty, Error, Result, Seconds, Signal};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

use crate::limits::STALL_TIME;
use crate::messages::{Finished, InputWait, Request, TerminalId};
use crate::patience::Patience;
use crate::pty::Pty;
use crate::pump;
use crate::recording::Recording;
use crate::recording_file::RecordingFile;
use crate::size::Size;
use crate::state::{Shared, State, WorkerLink};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a program has to act on a hang-up before it is killed.
const HANGUP_GRACE: Duration = Duration::from_secs(2);

/// A handle on a terminal. Dropping the last one hangs it up.
///
/// Methods ignore the `session_id` of their parameters. Dropping one's future is safe: the output that it was waiting
/// on stays unread, though input that it had sent stays sent.
#[derive(Clone)]
pub struct Terminal(Arc<Owner>);

struct Owner(Arc<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.update(|state| (state.closed, state.abandoned) = (true, true));
    }
}

impl Terminal {
    pub fn new(id: TerminalId, state: State, worker: Arc<WorkerLink>) -> Self {
        let (changed, pump, writer) = (Notify::new(), Notify::new(), Default::default());
        Self(Arc::new(Owner(Arc::new(Shared { state: Mutex::new(state), changed, pump, writer, id, worker }))))
    }

    /// Reads the PTY from now on, in a task on the current runtime.
    pub fn start(&self, pty: Arc<Pty>, recording: Option<RecordingFile>) {
        let mut state = self.lock();
        state.pty = Some(pty.clone());
        state.recording = recording.is_some().then(|| Recording::new(state.screen.size()));
        tokio::spawn(pump::run(self.0.0.clone(), pty, recording));
    }

    /// Notes that the program has ended, reads what it printed, and hangs the terminal up.
    pub async fn finish(&self, exit_code: i32, last_bytes: usize) -> Finished {
        self.shared().update(|state| _ = state.exit_code.get_or_insert(exit_code));
        self.finished().await;
        let state = self.lock();
        let output_bytes = state.transcript.raw.end();
        let last_output =
            state.transcript.raw.copy(output_bytes.saturating_sub(last_bytes as u64)..output_bytes).into();
        Finished { output_bytes, last_output, warning: state.warning.clone(), last_command: state.ended_command() }
    }

    /// Notes which call has just been answered, for [`Self::take_back`].
    pub fn answered(&self, call: CallId) {
        let state = &mut *self.lock();
        if let Some(before) = state.transcript.unread_before.take_if(|_| !state.claimed) {
            state.last_reader = Some((call, before));
        }
    }

    /// Makes what `call` last read unread again, unless another call has read since.
    pub fn take_back(&self, call: CallId) {
        let state = &mut *self.lock();
        if let Some((_, before)) = state.last_reader.take_if(|(last, _)| *last == call) {
            state.transcript.rewind(before);
        }
    }

    async fn finished(&self) {
        self.until(|state| state.eof.then_some(())).await;
    }

    /// `shell_signal`.
    pub async fn signal(&self, params: ShellSignal) -> Result<Empty> {
        self.send_signal(params.signal).await
    }

    /// `shell_screen`.
    pub async fn screen(&self, _: ShellScreen) -> Result<terminals::Screen> {
        Ok(self.open()?.screen.snapshot())
    }

    /// `shell_close`. Once polled, it runs to its end even if the future is dropped.
    pub async fn close(&self, _: ShellClose) -> Result<Closed> {
        self.open()?.closed = true;
        self.shared().pump.notify_one();
        let terminal = self.clone();
        let closing = tokio::spawn(async move {
            terminal.patiently(HANGUP_GRACE, |state, _| state.eof).await;
            terminal.shared().ask(Request::KillTree, STALL_TIME).await;
            let _ = timeout(STALL_TIME, terminal.finished()).await;
            terminal.shared().update(|state| {
                state.abandoned = true;
                state.exit_code
            })
        });
        Ok(Closed { exit_code: closing.await.ok().flatten() })
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        let pty = self.pty()?;
        self.shared().update(|state| {
            pty.resize(size)?;
            state.screen.resize(size);
            state.transcript.columns = size.cols();
            state.recording.iter_mut().for_each(|recording| recording.resize(size));
            Ok(())
        })
    }

    pub(crate) async fn send_signal(&self, signal: Option<Signal>) -> Result<Empty> {
        let (signal, is_for_shell) = (signal.unwrap_or(Signal::INT), !self.pty()?.job_in_foreground());
        if let Some(shell) = &mut self.lock().shell {
            shell.typed_ahead = true;
            shell.is_interrupted = is_for_shell && signal == Signal::INT;
        }
        let sent = self.shared().ask(|reply| Request::Signal(Json(signal), reply), STALL_TIME).await;
        let silent = || Error::io("signal the foreground job", rustix::io::Errno::TIMEDOUT).advise("try shell_close");
        sent.ok_or_else(silent).map(|()| Empty {})
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.0.0
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.shared().lock()
    }

    /// The state, unless the terminal was closed.
    pub(crate) fn open(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.lock();
        if state.closed {
            return Err(closed());
        }
        Ok(state)
    }

    /// The PTY, while the program runs.
    pub(crate) fn pty(&self) -> Result<Arc<Pty>> {
        let state = self.open()?;
        state.pty.clone().filter(|_| state.exit_code.is_none()).ok_or_else(|| ended(state.exit_code))
    }

    /// Takes the unread position for one call.
    pub(crate) fn claim(&self) -> Result<Claim<'_>> {
        let mut state = self.open()?;
        if std::mem::replace(&mut state.claimed, true) {
            return Err(Error::busy("another call is reading this terminal; wait for it, or cancel it"));
        }
        (state.last_reader, state.transcript.unread_before) = (None, None);
        Ok(Claim(self))
    }

    /// Waits until `check` gives a value. It is called after every change.
    pub(crate) async fn until<T>(&self, mut check: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.shared().changed.notified();
            if let Some(value) = check(&mut self.lock()) {
                return value;
            }
            changed.await;
        }
    }

    /// Waits until `done` holds, and returns what the job was doing then. `None` if the job used up `limit` first.
    ///
    /// Between probes `done` is asked with `Unanswered`. A job counts as `Reading` only once it has taken all input.
    pub(crate) async fn patiently(
        &self,
        limit: Duration,
        done: impl Fn(&State, InputWait) -> bool,
    ) -> Option<InputWait> {
        let mut patience = Patience::new(limit);
        while !done(&self.lock(), InputWait::Unanswered) {
            let is_behind = self.pty().is_ok_and(|pty| pty.input_queued());
            let job = match self.shared().probe().await {
                InputWait::Reading | InputWait::Unknown if is_behind => InputWait::NotReading,
                job => job,
            };
            if done(&self.lock(), job) {
                return Some(job);
            }
            self.within(patience.next_look(job)?, |state| done(state, InputWait::Unanswered)).await;
        }
        Some(InputWait::Unanswered)
    }

    /// Whether `check` came true by the deadline.
    pub(crate) async fn within(&self, deadline: Instant, mut check: impl FnMut(&mut State) -> bool) -> bool {
        timeout_at(deadline, self.until(|state| check(state).then_some(()))).await.is_ok()
    }
}

/// The right to move the unread position.
pub(crate) struct Claim<'a>(&'a Terminal);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.claimed = false;
        if let Some(command) = state.shell.as_mut().and_then(|shell| shell.command.as_mut()) {
            command.output = None;
        }
    }
}

pub(crate) fn deadline(timeout: Option<Seconds>) -> Instant {
    Instant::now() + timeout.map_or(DEFAULT_TIMEOUT, |seconds| seconds.0)
}

/// The error of a call on a terminal that has been closed.
pub fn closed() -> Error {
    Error::not_found("the terminal is closed; start another with open_shell")
}

pub(crate) fn ended(exit_code: Option<i32>) -> Error {
    let code = exit_code.map(|code| format!(" with code {code}")).unwrap_or_default();
    Error::conflict(format!("the terminal's program has ended{code}; start another with open_shell"))
}
