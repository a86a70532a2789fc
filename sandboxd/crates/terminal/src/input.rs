//! Typing into a terminal: whole, in bounded time, and without the kernel cutting a long line.

use std::time::Duration;

use rustix::io::Errno;
use rustix::termios::{SpecialCodeIndex, Termios};
use sandboxd_protocol::processes::Written;
use sandboxd_protocol::terminals::{SendStep, ShellKeys, ShellWrite};
use sandboxd_protocol::{Empty, Error, Result};
use tokio::time::{Instant, sleep, timeout_at};

use crate::echo::Echoer;
use crate::keys::{self, Key};
use crate::limits::{SECRET_BYTES, WRITE_STALL, WRITE_TIME};
use crate::link::InputWait;
use crate::pty::{self, Pty};
use crate::terminal::Terminal;

/// In canonical mode the kernel silently drops what a line has beyond 4095 bytes.
const LINE_BYTES: usize = 4000;
/// How long input waits for a new shell's first prompt.
const STARTUP_TIME: Duration = Duration::from_secs(2);
/// How long a line waits for a line editor to finish with the one before.
const SETTLE_TIME: Duration = Duration::from_millis(300);
/// How long a secret waits for a program to turn echo off or start reading.
const SECRET_TIME: Duration = Duration::from_secs(5);
/// The kernel has no event for a change of modes, or for input having been read.
const POLL_TIME: Duration = Duration::from_millis(2);

/// Input that has been checked.
pub(crate) struct Input {
    pub bytes: Vec<u8>,
    secret: bool,
}

impl Input {
    pub fn new(step: SendStep) -> Result<Self> {
        let bytes = step.encoding.decode("input", step.input)?;
        if step.secret && bytes.len() > SECRET_BYTES {
            return Err(Error::limit(format!("a secret is longer than {SECRET_BYTES} bytes; pass it in a file")));
        }
        Ok(Self { bytes, secret: step.secret })
    }
}

impl Terminal {
    /// `shell_write`.
    pub async fn write(&self, params: ShellWrite) -> Result<Written> {
        self.send(&Input::new(params.into())?).await
    }

    /// `shell_keys`.
    pub async fn keys(&self, params: ShellKeys) -> Result<Empty> {
        self.press(&keys::parse(&params.keys)?).await
    }

    pub(crate) async fn press(&self, keys: &[Key]) -> Result<Empty> {
        let application = self.open()?.screen.application_cursor();
        let text: String = keys.iter().map(|key| if application { &*key.application } else { &*key.normal }).collect();
        self.send_all(&Input { bytes: text.into_bytes(), secret: false }).await.map(|()| Empty {})
    }

    pub(crate) async fn send_all(&self, input: &Input) -> Result<()> {
        all_taken(self.send(input).await?.written, input.bytes.len())
    }

    pub(crate) async fn send(&self, input: &Input) -> Result<Written> {
        // A shell that is still starting would show the input twice, or be killed by a Ctrl-C.
        self.within(Instant::now() + STARTUP_TIME, |state| state.pty.is_none() || !state.shell_is_starting()).await;
        if input.secret {
            self.prepare_for_secret(&input.bytes).await?;
        }
        let echoer = match input.secret {
            true => None,
            false if input.bytes.iter().any(ends_line) => Some(self.settle().await?),
            false => Some(Echoer::Kernel),
        };
        Ok(Written { written: self.deliver(&input.bytes, echoer).await? })
    }

    /// Tells who would repeat a line if the terminal's echo is on.
    ///
    /// An editor that is busy with the line before may be about to turn it on, and its output would not show whether
    /// it had. So this waits a little for it to read again or to leave.
    async fn settle(&self) -> Result<Echoer> {
        let (deadline, mut pause) = (Instant::now() + SETTLE_TIME, POLL_TIME / 2);
        loop {
            let answer = if self.pty()?.input_queued() { InputWait::NotReading } else { self.probe().await };
            if answer == InputWait::Reading {
                return Ok(Echoer::Kernel);
            }
            if answer == InputWait::Unknown || pty::is_canonical(&self.pty()?.modes()?) || Instant::now() >= deadline {
                return Ok(Echoer::KernelThenEditor);
            }
            sleep(pause).await;
            pause = (pause * 2).min(10 * POLL_TIME);
        }
    }

    /// Programs print their prompt and only then turn echo off, which also discards what was typed. A line editor has
    /// it off too, and may still be busy with the line that starts the program.
    async fn prepare_for_secret(&self, secret: &[u8]) -> Result<()> {
        let (deadline, mut pause) = (Instant::now() + SECRET_TIME, POLL_TIME);
        while Instant::now() < deadline && !self.is_ready_for_secret().await? {
            sleep(pause).await;
            pause = (pause * 2).min(25 * POLL_TIME);
        }
        let is_edited = !pty::is_canonical(&self.pty()?.modes()?);
        let mut state = self.lock();
        if state.at_password_prompt() {
            state.redactor.add_unseen(secret);
        } else {
            state.redactor.add_echoed(secret);
        }
        if is_edited && state.shell.as_ref().is_some_and(|shell| shell.at_prompt) {
            state.redactor.blank_line();
        }
        Ok(())
    }

    async fn is_ready_for_secret(&self) -> Result<bool> {
        let pty = self.pty()?;
        Ok(!pty.input_queued()
            && (pty.at_password_prompt()
                || match self.probe().await {
                    InputWait::Reading => true,
                    InputWait::NotReading => false,
                    InputWait::Unknown => !pty::echoes(&pty.modes()?),
                }))
    }

    /// Writes as much as the program takes in time. `echoer` is who repeats it if the terminal's echo is on; with
    /// `None`, nothing of the input is remembered.
    pub(crate) async fn deliver(&self, bytes: &[u8], echoer: Option<Echoer>) -> Result<usize> {
        let deadline = Instant::now() + WRITE_TIME;
        let Ok(mut line) = timeout_at(deadline, self.shared().writer.lock()).await else { return Ok(0) };
        let (mut written, mut progress_at) = (0, Instant::now());
        let pty = self.pty()?;
        while written < bytes.len() && self.pty().is_ok() && Instant::now() < deadline {
            let give_up_at = deadline.min(progress_at + WRITE_STALL);
            match self.write_piece(&pty, &bytes[written..], &mut line, echoer)? {
                // Only after a try, or a stall of our own would count as the program's.
                0 if Instant::now() >= give_up_at => break,
                0 if *line >= LINE_BYTES => sleep(POLL_TIME).await,
                0 => tokio::select! {
                    Ok(mut ready) = pty.master.writable() => ready.clear_ready(),
                    _ = self.within(give_up_at, |state| state.pty.is_none()) => {}
                },
                count => {
                    (written, progress_at) = (written + count, Instant::now());
                    if written < bytes.len() {
                        tokio::task::yield_now().await;
                    }
                }
            }
        }
        Ok(written)
    }

    /// Writes without waiting, at most to where the line would be too long. `line` is its length so far.
    fn write_piece(&self, pty: &Pty, bytes: &[u8], line: &mut usize, echoer: Option<Echoer>) -> Result<usize> {
        let modes = pty.modes()?;
        if *line >= LINE_BYTES && !break_line(pty, &modes)? {
            return Ok(0);
        }
        *line %= LINE_BYTES;
        let mut length = *line;
        let fitting = bytes.iter().take(LINE_BYTES).take_while(|&&byte| {
            let fits = length < LINE_BYTES;
            length = line_after(length, byte, &modes);
            fits
        });
        let piece = &bytes[..fitting.count()];
        let mut state = self.lock();
        let piece = &piece[..write(pty, piece)?];
        if piece.is_empty() {
            return Ok(0);
        }
        *line = piece.iter().fold(*line, |length, &byte| line_after(length, byte, &modes));
        // Now, while the line is known not to be empty: on an empty one the same character means end of file.
        if *line >= LINE_BYTES && break_line(pty, &modes)? {
            *line = 0;
        }
        state.active_at = Instant::now();
        state.shell.iter_mut().for_each(|shell| shell.sent(piece));
        if pty::is_canonical(&modes) && !pty::echoes(&modes) {
            state.recording.iter_mut().for_each(|recording| recording.typed_unseen(piece, &modes));
        }
        let by_editor = (!pty::is_canonical(&modes)).then_some(Echoer::Editor);
        if let Some(echoer) = echoer.and_then(|echoer| if pty::echoes(&modes) { Some(echoer) } else { by_editor }) {
            let offset = state.transcript.clean.end();
            state.echoes.sent(piece, echoer, offset);
        }
        Ok(piece.len())
    }
}

pub(crate) fn all_taken(written: usize, length: usize) -> Result<()> {
    if written < length {
        return Err(Error::busy(format!("the program took only {written} of {length} bytes, as it is not reading"))
            .advise("wait, or use shell_signal"));
    }
    Ok(())
}

/// Makes room for more of a long line, and tells whether there is room.
///
/// In canonical mode the end-of-file character hands over the line so far and adds nothing to it. Otherwise the program
/// has to catch up first, as it may be about to switch to that mode.
fn break_line(pty: &Pty, modes: &Termios) -> Result<bool> {
    match modes.special_codes[SpecialCodeIndex::VEOF] {
        _ if !pty::is_canonical(modes) => Ok(!pty.input_queued()),
        0 => Ok(false),
        eof => Ok(write(pty, &[eof])? == 1),
    }
}

fn line_after(length: usize, byte: u8, modes: &Termios) -> usize {
    let is = |code| byte != 0 && pty::is_canonical(modes) && byte == modes.special_codes[code];
    let clearing = [SpecialCodeIndex::VEOF, SpecialCodeIndex::VKILL, SpecialCodeIndex::VINTR, SpecialCodeIndex::VQUIT];
    if ends_line(&byte) || clearing.into_iter().any(is) {
        0
    } else if is(SpecialCodeIndex::VERASE) || is(SpecialCodeIndex::VWERASE) {
        length.saturating_sub(1)
    } else {
        length + 1
    }
}

fn ends_line(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

fn write(pty: &Pty, bytes: &[u8]) -> Result<usize> {
    match rustix::io::retry_on_intr(|| rustix::io::write(&pty.master, bytes)) {
        Err(Errno::AGAIN) => Ok(0),
        result => result.map_err(|cause| Error::io("write to the terminal", cause)),
    }
}
