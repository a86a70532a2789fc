//! Follows a shell through the marks that `hooks.sh` makes it print.

use sandboxd_output::Token;
use sandboxd_protocol::Error;

use crate::capture::Capture;
use crate::launch::{Hooks, Script};

/// What follows `ESC ]` in each mark.
pub const MARK: &str = "7770;";

#[derive(Default)]
pub struct Shell {
    /// Gone once the shell has ended.
    pub hooks: Option<Hooks>,
    prefix: String,
    /// The number of the last prompt; 0 before the first.
    pub prompts: u64,
    /// A prompt has come, and no line has been sent or started since.
    pub at_prompt: bool,
    /// An interrupt was sent, or lines that no prompt was waiting for, so a prompt may not be where the shell stops.
    pub typed_ahead: bool,
    /// Something may have been typed at the prompt.
    pub line_begun: bool,
    /// It has started a job in the background, whose end it may report at any time.
    pub reports_jobs: bool,
    pub status: i32,
    pub cwd: String,
    /// Where the last command's output ends in the clean text.
    pub output_end: u64,
    pub command: Option<Command>,
}

/// The latest command of `shell_exec`.
pub struct Command {
    pub id: String,
    pub phase: Phase,
    pub script: Option<Script>,
    /// Present while a call is waiting for the output.
    pub capture: Option<Capture>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Sent,
    Running,
    /// Its output is complete, and the prompt has yet to come.
    Ended,
    Done {
        status: i32,
        output_end: u64,
    },
}

impl Shell {
    pub fn new(hooks: Hooks) -> Self {
        Self { prefix: format!("{MARK}{};", hooks.key()), hooks: Some(hooks), ..Self::default() }
    }

    /// One that has ended in `cwd`.
    pub fn ended(cwd: String) -> Self {
        Self { cwd, ..Self::default() }
    }

    pub fn sent(&mut self, input: &[u8]) {
        for byte in input {
            // Ctrl-C brings a new prompt, as a line does.
            self.line_begun = !matches!(byte, b'\n' | b'\r' | 0x03);
            if !self.line_begun {
                self.typed_ahead |= !self.at_prompt || *byte == 0x03;
                self.at_prompt &= *byte == 0x03;
            }
        }
    }

    /// Takes a token of output that is at `offset` in the clean text.
    pub fn push(&mut self, token: Token, offset: u64) {
        if let Token::Command(content) = token {
            if let Some(mark) = content.strip_prefix(self.prefix.as_bytes()) {
                self.mark(&String::from_utf8_lossy(mark), offset);
            }
        } else if let Some(Command { phase: Phase::Running, capture: Some(capture), .. }) = &mut self.command {
            capture.push(token);
        }
    }

    fn mark(&mut self, mark: &str, offset: u64) -> Option<()> {
        let (kind, value) = mark.split_once(';')?;
        match (kind, &mut self.command) {
            ("D", _) if value.starts_with('/') => value.clone_into(&mut self.cwd),
            ("S", _) if value.parse() == Ok(self.prompts) => self.at_prompt = false,
            ("B", Some(command)) if command.id == value && command.phase == Phase::Sent => {
                (command.phase, command.script, self.at_prompt) = (Phase::Running, None, false);
            }
            ("E", Some(command)) if command.phase == Phase::Running => {
                let (_, job) = value.split_once(';').filter(|(id, _)| *id == command.id)?;
                (command.phase, self.output_end, self.reports_jobs) = (Phase::Ended, offset, !job.is_empty());
            }
            ("P", command) => {
                let (number, status) = value.split_once(';')?;
                let number = number.parse().ok().filter(|&number| number > self.prompts)?;
                (self.status, self.prompts, self.at_prompt) = (status.parse().ok()?, number, true);
                if command.as_ref().is_none_or(|command| command.phase != Phase::Ended) {
                    self.output_end = offset;
                }
                let command =
                    command.as_mut().filter(|command| matches!(command.phase, Phase::Running | Phase::Ended))?;
                command.phase = Phase::Done { status: self.status, output_end: self.output_end };
            }
            _ => {}
        }
        Some(())
    }
}

pub fn no_shell() -> Error {
    Error::unsupported(
        "this terminal was not opened as an interactive bash or sh, so its commands cannot be told apart",
    )
    .advise("use shell_write, then shell_expect or shell_wait for input")
}
