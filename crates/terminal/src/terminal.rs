//! The handle on a terminal: its life, the methods that never wait for output, and what the others share.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sandboxd_protocol::terminals::{self, Closed, ShellResize, ShellSignal};
use sandboxd_protocol::{Empty, Error, Result, Seconds, Signal};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, timeout, timeout_at};

use crate::launch::Hooks;
use crate::limits::{RECORDING_BYTES, STALL_TIME};
use crate::link::{NeedsUser, Request};
use crate::pty::{Pty, Size};
use crate::pump;
use crate::recording::Recording;
use crate::recording_file::RecordingFile;
use crate::screen::Screen;
use crate::shell::Shell;
use crate::state::{Shared, State};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a program has to act on a hang-up before it is killed.
const HANGUP_GRACE: Duration = Duration::from_secs(2);

pub struct Options {
    pub size: Size,
    /// From [`crate::Integration::install`]. Without them there is no `shell_exec`.
    pub hooks: Option<Hooks>,
    /// An empty file to record in.
    pub recording: Option<OwnedFd>,
    /// Where the engine asks for what only the sandbox can do.
    pub requests: mpsc::Sender<Request>,
    pub on_needs_user: Box<dyn Fn(NeedsUser) + Send + Sync>,
}

/// What `list_shells` shows of a terminal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Summary {
    pub size: Size,
    pub exit_code: Option<i32>,
    pub attached: usize,
    pub needs_user: bool,
    pub closed: bool,
}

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
    /// Sizes the PTY and reads it from now on, in a task on the current runtime.
    pub fn start(master: OwnedFd, options: Options) -> Result<Self> {
        let pty = Arc::new(Pty::new(master)?);
        pty.resize(options.size)?;
        let state = State {
            pty: Some(pty.clone()),
            transcript: Default::default(),
            screen: Screen::new(options.size),
            echoes: Default::default(),
            redactor: Default::default(),
            recording: options.recording.is_some().then(|| Recording::new(options.size)),
            warnings: Vec::new(),
            shell: options.hooks.map(Shell::new),
            active_at: Instant::now(),
            claimed: false,
            expect_seen: None,
            attached: Default::default(),
            needs_user: false,
            handed_back: false,
            exit_code: None,
            closed: false,
            abandoned: false,
            eof: false,
        };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            changed: Notify::new(),
            pump: Notify::new(),
            writer: Default::default(),
            requests: options.requests,
            on_needs_user: options.on_needs_user,
        });
        let file = options.recording.map(|file| RecordingFile::new(file, RECORDING_BYTES));
        tokio::spawn(pump::run(shared.clone(), pty, file));
        Ok(Self(Arc::new(Owner(shared))))
    }

    /// Reports that the program has ended. What it printed is still read, and then the terminal is hung up.
    pub fn exited(&self, exit_code: i32) {
        self.shared().update(|state| _ = state.exit_code.get_or_insert(exit_code));
    }

    /// Waits until the program has ended and its output is in the transcript and the recording.
    pub async fn finished(&self) -> Option<i32> {
        self.until(|state| state.eof.then_some(state.exit_code)).await
    }

    /// What a person should know. It is complete once the terminal has [finished](Self::finished).
    pub fn warnings(&self) -> Vec<String> {
        self.lock().warnings.clone()
    }

    pub fn summary(&self) -> Summary {
        let state = self.lock();
        Summary {
            size: state.screen.size(),
            exit_code: state.exit_code,
            attached: state.attached.len(),
            needs_user: state.needs_user,
            closed: state.closed,
        }
    }

    /// `shell_signal`.
    pub async fn signal(&self, params: ShellSignal) -> Result<Empty> {
        self.send_signal(params.signal).await
    }

    /// About what its output takes up in memory, once the screen has been looked at.
    pub fn bytes_held(&self) -> usize {
        let state = self.lock();
        let kept =
            [&state.transcript.raw, &state.transcript.clean].map(|ring| (ring.end() - ring.tail_start()) as usize);
        kept.iter().sum::<usize>() + state.screen.bytes_held()
    }

    /// `shell_screen`.
    pub fn screen(&self) -> Result<terminals::Screen> {
        Ok(self.open()?.screen.snapshot())
    }

    /// `shell_resize`.
    pub fn resize(&self, params: ShellResize) -> Result<Empty> {
        self.set_size(Size::new(params.rows, params.cols)?).map(|()| Empty {})
    }

    /// `shell_close`. Once polled, it runs to its end even if the future is dropped.
    pub async fn close(&self) -> Result<Closed> {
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

    /// Closes a terminal whose program has ended, and lets what that left behind live on.
    pub fn retire(&self) {
        self.shared().update(|state| state.closed |= state.eof);
    }

    pub(crate) fn set_size(&self, size: Size) -> Result<()> {
        let pty = self.pty()?;
        self.shared().update(|state| {
            pty.resize(size)?;
            state.screen.resize(size);
            state.recording.iter_mut().for_each(|recording| recording.resize(size));
            Ok(())
        })
    }

    pub(crate) async fn send_signal(&self, signal: Option<Signal>) -> Result<Empty> {
        self.pty()?;
        self.lock().shell.iter_mut().for_each(|shell| shell.typed_ahead = true);
        let sent = self.shared().ask(|reply| Request::Signal(signal.unwrap_or(Signal::INT), reply), STALL_TIME).await;
        let silent = || Error::io("signal the foreground job", rustix::io::Errno::TIMEDOUT).advise("try shell_close");
        sent.ok_or_else(silent)?.map(|()| Empty {})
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
            return Err(Error::not_found("the terminal is closed; start another with open_shell"));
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
        if std::mem::replace(&mut self.open()?.claimed, true) {
            return Err(Error::busy("another call is reading this terminal; wait for it, or cancel it"));
        }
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
            command.capture = None;
        }
    }
}

pub(crate) fn deadline(timeout: Option<Seconds>) -> Instant {
    Instant::now() + timeout.map_or(DEFAULT_TIMEOUT, |seconds| seconds.0)
}

pub(crate) fn ended(exit_code: Option<i32>) -> Error {
    let code = exit_code.map(|code| format!(" with code {code}")).unwrap_or_default();
    Error::conflict(format!("the terminal's program has ended{code}; start another with open_shell"))
}
