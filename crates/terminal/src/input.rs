//! Typing into a terminal: when the program is ready for input, and which keys a text is.

use std::borrow::Cow;
use std::time::Duration;

use sandboxd_protocol::processes::Written;
use sandboxd_protocol::terminals::{SendStep, ShellKeys, ShellWrite};
use sandboxd_protocol::{Empty, Encoding, Error, Result};

use crate::echo::Echoer;
use crate::enter::{self, Enter};
use crate::keys::{self, Key};
use crate::limits::{PACED_LINES, SECRET_BYTES, SECRETS};
use crate::messages::InputWait;
use crate::pty;
use crate::state::State;
use crate::terminal::Terminal;
use crate::writer::{Writer, ends_line};

// These count only the program's own time: see `patience`.
/// How long input waits for a new shell that neither shows its prompt nor reads.
const STARTUP_TIME: Duration = Duration::from_secs(2);
/// How long a line waits for a program in raw mode that does not read. It may be polling, or busy for long.
const SETTLE_TIME: Duration = Duration::from_millis(300);
/// How long a secret waits for a program to turn echo off or start reading.
const SECRET_TIME: Duration = Duration::from_secs(5);

/// Input that has been checked.
pub(crate) struct Input {
    pub bytes: Vec<u8>,
    secret: bool,
    /// Its line ends are the Enter key. Otherwise each byte is typed as it is.
    is_text: bool,
}

/// Who will read a line that is typed now.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reader {
    /// The program that set the terminal's modes, and is waiting under them.
    Waiting,
    Undecided,
}

impl Input {
    pub fn new(step: SendStep) -> Result<Self> {
        let bytes = step.encoding.decode("input", step.input)?;
        if step.secret && bytes.len() > SECRET_BYTES {
            return Err(Error::limit(format!("a secret is longer than {SECRET_BYTES} bytes; pass it in a file")));
        }
        if step.secret && bytes.split(ends_line).filter(|line| !line.is_empty()).count() > SECRETS {
            return Err(Error::limit(format!("only {SECRETS} lines of a secret can be masked; pass it in a file")));
        }
        Ok(Self { bytes, secret: step.secret, is_text: step.encoding == Encoding::Utf8 })
    }

    /// With nothing of a secret but its line ends.
    fn masked(&self) -> Cow<'_, [u8]> {
        let mask = |byte: &u8| if ends_line(byte) { *byte } else { 0 };
        if self.secret { self.bytes.iter().map(mask).collect() } else { Cow::Borrowed(&self.bytes) }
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
        self.send_all(&Input { bytes: text.into_bytes(), secret: false, is_text: false }).await.map(|()| Empty {})
    }

    pub(crate) async fn send_all(&self, input: &Input) -> Result<()> {
        all_taken(self.send(input).await?.written, input.bytes.len())
    }

    pub(crate) async fn send(&self, input: &Input) -> Result<Written> {
        // A shell that is still starting would show the input twice, or be killed by a Ctrl-C.
        self.patiently(STARTUP_TIME, has_started).await;
        if input.secret {
            self.patiently(SECRET_TIME, is_ready_for_secret).await;
        }
        self.note_typing(&input.masked());
        // Before the writer is taken, so that a Ctrl-C does not wait behind a line for a stopped program.
        let reader = if input.bytes.iter().any(ends_line) { self.settle().await } else { Reader::Waiting };
        let Some(mut writer) = self.writer().await else { return Ok(Written { written: 0 }) };
        let written = match input.is_text {
            true => self.type_text(&mut writer, input, reader).await?,
            false => self.type_keys(&mut writer, &input.bytes, input, reader).await?,
        };
        Ok(Written { written })
    }

    /// Returns how many bytes of the text were typed.
    async fn type_text(&self, writer: &mut Writer<'_>, input: &Input, mut reader: Reader) -> Result<usize> {
        let (mut typed, mut paced) = (0, 0);
        loop {
            let (mut text, modes) = (&input.bytes[typed..], self.pty()?.modes()?);
            let (first, later) = match Enter::under(modes.input_modes, modes.local_modes) {
                Enter::Return => (b'\r', b'\r'),
                Enter::ReturnIfAwaited if reader == Reader::Waiting => (b'\r', b'\n'),
                Enter::ReturnIfAwaited | Enter::LineFeed => (b'\n', b'\n'),
            };
            // The program may leave raw mode after this line, and a CR would then not end the next.
            if later == b'\r' && reader == Reader::Waiting && paced < PACED_LINES {
                text = &text[..enter::lines(text).next().map_or(0, |line| line.text.len() + line.end.len())];
            }
            let keys = enter::keys(text, first, later);
            let written = self.type_keys(writer, &keys, input, reader).await?;
            typed += enter::bytes_typed(text, written);
            if written < keys.len() || typed == input.bytes.len() {
                return Ok(typed);
            }
            (reader, paced) = (self.settle().await, paced + 1);
            if self.pty().is_err() {
                return Ok(typed);
            }
        }
    }

    /// Waits for a program in raw mode to read again or to leave that mode. Until then it may be a line editor that is
    /// about to give the terminal back, which changes who repeats a line and what ends one.
    async fn settle(&self) -> Reader {
        let is_settled = |state: &State, job| match (state.modes(), job) {
            (None, _) | (_, InputWait::Reading | InputWait::Unknown) => true,
            (_, InputWait::Unanswered) => false,
            (Some(modes), _) => pty::is_canonical(&modes),
        };
        match self.patiently(SETTLE_TIME, is_settled).await {
            Some(InputWait::Reading) => Reader::Waiting,
            _ => Reader::Undecided,
        }
    }

    /// Types `keys`, which are a part of `input`.
    async fn type_keys(&self, writer: &mut Writer<'_>, keys: &[u8], input: &Input, reader: Reader) -> Result<usize> {
        if input.secret {
            // A short secret is masked only as the very next output, so no wait may come between this and the write.
            self.mask(keys)?;
        }
        let echoer = if reader == Reader::Waiting { Echoer::Kernel } else { Echoer::KernelThenEditor };
        writer.write(keys, Some(echoer).filter(|_| !input.secret)).await
    }

    fn mask(&self, secret: &[u8]) -> Result<()> {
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
}

pub(crate) fn all_taken(written: usize, length: usize) -> Result<()> {
    if written < length {
        return Err(Error::busy(format!("the program took only {written} of {length} bytes, as it is not reading"))
            .advise("wait, or use shell_signal"));
    }
    Ok(())
}

/// A shell's start-up file may ask a question, or start another program in its place.
fn has_started(state: &State, job: InputWait) -> bool {
    let Some(pty) = state.pty.as_ref().filter(|_| state.shell_is_starting()) else { return true };
    job == InputWait::Reading && !pty.output_queued()
}

/// Programs print their prompt and only then turn echo off, which also discards what was typed. A line editor has it
/// off too, and may still be busy with the line that starts the program.
fn is_ready_for_secret(state: &State, job: InputWait) -> bool {
    let Some(pty) = &state.pty else { return true };
    match job {
        InputWait::Reading => true,
        InputWait::Unknown => pty.modes().is_ok_and(|modes| !pty::echoes(&modes)),
        _ => pty.at_password_prompt() && !pty.input_queued(),
    }
}
