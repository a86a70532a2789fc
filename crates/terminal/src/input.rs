//! Typing into a terminal: when the program is ready for input, and which keys a text is.

use std::borrow::Cow;
use std::time::Duration;

use rustix::termios::{LocalModes, Termios};
use sandboxd_protocol::processes::Written;
use sandboxd_protocol::terminals::{SendStep, ShellKeys, ShellWrite};
use sandboxd_protocol::{Empty, Encoding, Error, Result};
use tokio::time::{Instant, sleep};

use crate::echo::Echoer;
use crate::editors::{TELLING_BYTES, is_plain_editor};
use crate::enter::{self, Enter};
use crate::keys::{self, Key};
use crate::limits::{PACED_LINES, SECRET_BYTES, SECRETS};
use crate::messages::InputWait;
use crate::pty;
use crate::redact::LineEnd;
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

/// How long Enter waits after text, for a program that takes a quicker one for part of a paste. Codex allows 120 ms.
const PASTE_TIME: Duration = Duration::from_millis(150);
/// Text that was typed this long ago, and has been read, starts no paste any more.
const RECENT_TEXT: Duration = Duration::from_secs(1);
/// The longest sequence of a key, such as `\x1b[15;5~`.
const KEY_BYTES: usize = 7;

/// Input that has been checked.
pub(crate) struct Input {
    pub bytes: Vec<u8>,
    secret: bool,
    form: Form,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    /// Its line ends are the Enter key.
    Text,
    /// The bytes of keys, with CR for Enter.
    Keys,
    /// It is typed as it is.
    Exact,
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
        let form = if step.encoding == Encoding::Utf8 { Form::Text } else { Form::Exact };
        Ok(Self { bytes, secret: step.secret, form })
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
        self.send_all(&Input { bytes: text.into_bytes(), secret: false, form: Form::Keys }).await.map(|()| Empty {})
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
        self.forget_old_text();
        // Before the writer is taken, so that a Ctrl-C does not wait behind a line for a stopped program.
        let reader = if input.bytes.iter().any(ends_line) { self.settle().await } else { Reader::Waiting };
        let Some(mut writer) = self.writer().await else { return Ok(Written { written: 0 }) };
        let written = match input.form {
            Form::Exact => self.type_keys(&mut writer, &input.bytes, input, reader).await?,
            Form::Text | Form::Keys => self.type_lines(&mut writer, input, reader).await?,
        };
        Ok(Written { written })
    }

    /// Returns how many bytes of the input were typed.
    async fn type_lines(&self, writer: &mut Writer<'_>, input: &Input, mut reader: Reader) -> Result<usize> {
        let is_text = input.form == Form::Text;
        let is_dialogue = input.bytes.iter().filter(|byte| ends_line(byte)).nth(PACED_LINES).is_none();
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
                let length = match is_text {
                    true => enter::lines(text).next().map(|line| line.text.len() + line.end.len()),
                    false => memchr::memchr(b'\r', text).map(|end| end + 1),
                };
                text = &text[..length.unwrap_or(text.len())];
            }
            let keys = if is_text { enter::keys(text, first, later) } else { text.to_vec() };
            let is_last = typed + text.len() == input.bytes.len();
            // After ESC, it is the end of Alt-Enter.
            let written = match keys.strip_suffix(b"\r").filter(|line| !line.ends_with(b"\x1b")) {
                Some(line) if (is_last || is_dialogue) && is_raw(&modes) && !self.is_at_plain_editor() => {
                    let pause = Some(PASTE_TIME).filter(|_| is_last);
                    self.type_and_submit(writer, line, input, reader, pause).await?
                }
                _ => self.type_keys(writer, &keys, input, reader).await?,
            };
            typed += if is_text { enter::bytes_typed(text, written) } else { written };
            if written < keys.len() || is_last {
                return Ok(typed);
            }
            (reader, paced) = (self.settle().await, paced + 1);
            if self.pty().is_err() {
                return Ok(typed);
            }
        }
    }

    /// Types `line` and then Enter, so that the program does not take them for a paste. Some go by what comes in one
    /// read. Others go by time, and get `pause`; they are among those that ask for bracketed pastes.
    async fn type_and_submit(
        &self,
        writer: &mut Writer<'_>,
        line: &[u8],
        input: &Input,
        reader: Reader,
        pause: Option<Duration>,
    ) -> Result<usize> {
        let written = self.type_keys(writer, line, input, reader).await?;
        if written < line.len() {
            return Ok(written);
        }
        let follows_text = self.lock().text_typed_at.is_some();
        if !line.is_empty() {
            // A program that was not seen to wait before may never be.
            let has_read = |state: &State, job| match state.pty.as_ref() {
                Some(pty) if reader == Reader::Undecided => !pty.input_queued(),
                _ => is_settled(state, job),
            };
            self.patiently(SETTLE_TIME, has_read).await;
        }
        if let Some(pause) = pause.filter(|_| follows_text && self.lock().screen.modes().bracketed_paste) {
            sleep(pause).await;
        }
        // A key of the line may have ended the program, as `q` does.
        if !line.is_empty() && self.pty().is_err() {
            return Ok(written + 1);
        }
        Ok(written + self.type_keys(writer, b"\r", input, reader).await?)
    }

    fn forget_old_text(&self) {
        let State { text_typed_at, pty, .. } = &mut *self.lock();
        text_typed_at.take_if(|at| at.elapsed() >= RECENT_TEXT && !pty.as_ref().is_some_and(|pty| pty.input_queued()));
    }

    fn is_at_plain_editor(&self) -> bool {
        let raw = &self.lock().transcript.raw;
        is_plain_editor(&raw.copy(raw.end().saturating_sub(TELLING_BYTES)..raw.end()))
    }

    /// Waits for a program in raw mode to read again or to leave that mode. Until then it may be a line editor that is
    /// about to give the terminal back, which changes who repeats a line and what ends one.
    async fn settle(&self) -> Reader {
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
        let written = writer.write(keys, Some(echoer).filter(|_| !input.secret)).await?;
        if written > 0 {
            self.lock().text_typed_at = ends_in_text(&keys[..written]).then(Instant::now);
        }
        Ok(written)
    }

    fn mask(&self, secret: &[u8]) -> Result<()> {
        let is_edited = !pty::is_canonical(&self.pty()?.modes()?);
        let mut state = self.lock();
        if state.at_password_prompt() {
            state.redactor.add_unseen(secret);
        } else {
            state.redactor.add_echoed(secret);
        }
        if let Some(shell) = state.shell.as_ref().filter(|shell| is_edited && (shell.at_prompt || shell.is_drawing)) {
            let end = if shell.marks_lines() { LineEnd::Mark } else { LineEnd::LineFeed };
            state.redactor.blank_line(end);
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

/// Whether the last of these keys is a character, and not Enter, an arrow or the end of a bracketed paste.
fn ends_in_text(keys: &[u8]) -> bool {
    !keys.last().is_some_and(u8::is_ascii_control) && !keys[keys.len().saturating_sub(KEY_BYTES)..].contains(&0x1b)
}

/// Whether the program gets every key as it comes, Ctrl-C too. A shell's line editor leaves that a signal.
fn is_raw(modes: &Termios) -> bool {
    !modes.local_modes.intersects(LocalModes::ICANON | LocalModes::ISIG)
}

fn is_settled(state: &State, job: InputWait) -> bool {
    match (state.modes(), job) {
        (None, _) | (_, InputWait::Reading | InputWait::Unknown) => true,
        (_, InputWait::Unanswered) => false,
        (Some(modes), _) => pty::is_canonical(&modes),
    }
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
