//! Follows a shell through the marks that its hooks print.
//!
//! A mark is `ESC ] 7770 ; KEY ; KIND ; PROMPT ; VALUE BEL`. It carries the number of the prompt that it belongs to, so
//! old output that is printed again forges none.
//!
//! | Kind | Meaning | Value |
//! |---|---|---|
//! | `H` | The hooks are being installed | The program's image |
//! | `V` | The command goes through `eval` | |
//! | `S` | A line starts to run | |
//! | `W` | The shell stops until its pipes have been emptied | |
//! | `T` | zsh shows whether the output ended its line | |
//! | `X` | The output ends, and the user's own hooks run | |
//! | `D` | | The directory |
//! | `E` | A new prompt comes | The status, the last job, `key` or `alias`, and `drawn` if `P` follows |
//! | `P` | The prompt has been drawn | |

use std::os::fd::OwnedFd;
use std::sync::Arc;

use sandboxd_output::Token;
use sandboxd_protocol::{Error, Result};

use crate::command_output::CommandOutput;
use crate::dialect::{Dialect, Way};
use crate::messages::Hooks;
use crate::script::Script;

/// What follows `ESC ]` in each mark.
pub const MARK: &str = "7770;";

#[derive(Default)]
pub struct Shell {
    /// Where its scripts go. Gone once the shell has ended.
    directory: Option<Arc<OwnedFd>>,
    key: String,
    /// The file that it was last told to read, until it has.
    script: Option<Script>,
    dialect: Dialect,
    way: Way,
    /// [`sandboxd_init::probe::Leader::image`] of the program that has the hooks.
    pub image: Option<u64>,
    /// It reads its hooks as it starts, and has yet to show a prompt.
    pub is_starting: bool,
    /// The number of the last prompt; 0 before the first.
    pub prompts: u64,
    /// A prompt has come, and no line has been sent or started since.
    pub at_prompt: bool,
    /// A prompt has been announced, and its last mark has yet to come.
    pub is_drawing: bool,
    /// An interrupt was sent, or lines that no prompt was waiting for, so a prompt may not be where the shell stops.
    pub typed_ahead: bool,
    /// The shell itself was sent `SIGINT`, and neither a prompt nor a line has followed.
    pub is_interrupted: bool,
    /// How often hooks have been typed since the last prompt.
    pub offers: u8,
    /// Something may have been typed at the prompt.
    pub line_begun: bool,
    /// It may have stopped itself for its pipes, or be about to. The pump clears this as it starts a `drain` task.
    pub awaits_drain: bool,
    /// It has stopped for its pipes before, so it may do so at any prompt.
    is_piped: bool,
    pub status: i32,
    pub cwd: String,
    /// The process that it last started in the background.
    pub last_job: Option<u32>,
    /// Where the last line's output starts in the clean text, if the shell has said so, and where it ends.
    pub output_start: u64,
    pub output_end: u64,
    /// Where the current command's output ended, if a mark has said so ahead of the next prompt.
    ending_at: Option<u64>,
    pub command: Option<Command>,
}

/// The latest command of `shell_exec`.
pub struct Command {
    pub phase: Phase,
    /// Present while a call is waiting for it.
    pub output: Option<CommandOutput>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// With [`Way::Alias`], the shell has yet to run the first of our two lines. The prompt between them is skipped.
    Loading,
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
    pub fn new(Hooks { key, at_start }: Hooks, directory: Arc<OwnedFd>) -> Self {
        Self {
            key,
            is_starting: at_start.is_some(),
            dialect: at_start.unwrap_or_default(),
            directory: Some(directory),
            ..Self::default()
        }
    }

    /// One that has ended in `cwd`.
    pub fn ended(cwd: String) -> Self {
        Self { cwd, ..Self::default() }
    }

    pub fn end(&mut self) {
        (self.directory, self.script) = (None, None);
    }

    /// Returns what to type to run a command.
    pub fn offer_command(&mut self, command: &str, columns: u16) -> Result<String> {
        let keys = match self.dialect.paste(command, self.way).filter(|_| !self.line_begun) {
            Some(keys) => keys,
            None => {
                // A key that is read late, at another prompt, finds no file of that prompt's.
                let name = format!("{}.{}", self.key, self.prompts);
                let path = self.store(name, &self.dialect.script(command, self.way))?;
                self.on_a_new_line(&self.way.keys(&path))
            }
        };
        let phase = if self.way == Way::Alias { Phase::Loading } else { Phase::Sent };
        self.command = Some(Command { phase, output: Some(CommandOutput::new(command, self.last_job, columns)) });
        Ok(keys)
    }

    /// Stores hooks for a shell that is at a prompt of its own, and returns what to type to install them. That prompt
    /// starts at `offset` in the clean text.
    pub fn offer_hooks(&mut self, dialect: Dialect, offset: u64) -> Result<String> {
        let path = self.store(format!("{}.hooks", self.key), &dialect.hooks(&self.key, self.prompts, ""))?;
        (self.dialect, self.at_prompt, self.offers) = (dialect, false, self.offers + 1);
        if let Some(Command { phase: Phase::Running, output: Some(output) }) = &mut self.command {
            output.drop_prompt();
        }
        self.end_output(offset);
        Ok(self.on_a_new_line(&dialect.line_for_hooks(&path)))
    }

    pub fn sent(&mut self, input: &[u8]) {
        // A key that sends a signal also discards output, which may hold the mark of a shell that then stops.
        self.awaits_drain |= self.is_piped && input.iter().any(|key| matches!(key, 0x03 | 0x1a | 0x1c));
        for byte in input {
            match byte {
                b'\n' | b'\r' => {
                    self.typed_ahead |= !self.at_prompt;
                    (self.at_prompt, self.line_begun, self.is_interrupted) = (false, false, false);
                }
                // Ctrl-C brings a new prompt, as a line does, unless the shell ignores it.
                0x03 => self.typed_ahead = true,
                _ => self.line_begun = true,
            }
        }
    }

    /// Whether each line that is entered now is followed by a mark, after its echo.
    pub fn marks_lines(&self) -> bool {
        self.way == Way::Key
    }

    /// Takes a token of output that is at `offset` in the clean text.
    pub fn push(&mut self, token: Token, offset: u64) {
        if let Token::Command(content) = token {
            self.mark(&String::from_utf8_lossy(content), offset);
        } else if let Some(output) = self.output() {
            output.push(token);
        }
    }

    /// Notes that the prompt which was announced is there.
    pub fn reach_prompt(&mut self) {
        (self.is_starting, self.is_drawing, self.at_prompt) = (false, false, true);
        if let Some(command) = self.command.as_mut().filter(|command| command.phase == Phase::Ended) {
            command.phase = Phase::Done { status: self.status, output_end: self.output_end };
        }
    }

    fn mark(&mut self, mark: &str, offset: u64) -> Option<()> {
        let mut fields = mark.strip_prefix(MARK)?.strip_prefix(&self.key)?.splitn(4, ';').skip(1);
        let (kind, number, value) = (fields.next()?, fields.next()?.parse::<u64>().ok()?, fields.next()?);
        match kind {
            "P" if self.is_drawing => self.reach_prompt(),
            "D" if number >= self.prompts && value.starts_with('/') => value.clone_into(&mut self.cwd),
            "E" if number > self.prompts => self.announce_prompt(number, value, offset)?,
            // A POSIX sh has counted its next prompt by the time it waits.
            "W" if number >= self.prompts => {
                (self.awaits_drain, self.is_piped, self.ending_at) = (true, true, None);
                self.output()?.keep_late();
            }
            _ if number != self.prompts => {}
            "H" => self.image = value.parse().ok(),
            "V" => self.command.as_mut()?.output.as_mut()?.is_evaluated = true,
            "S" => {
                (self.at_prompt, self.is_drawing, self.is_interrupted) = (false, false, false);
                self.output_start = offset;
                self.command.as_mut().filter(|command| command.phase == Phase::Sent)?.phase = Phase::Running;
                self.script = None;
            }
            "T" => {
                self.ending_at.get_or_insert(offset);
                self.output()?.pass_line_mark();
            }
            "X" => self.end_output(offset),
            _ => {}
        }
        Some(())
    }

    fn announce_prompt(&mut self, number: u64, value: &str, offset: u64) -> Option<()> {
        let [status, job, way, when] = value.split(';').collect::<Vec<_>>()[..] else { return None };
        (self.status, self.prompts, self.last_job) = (status.parse().ok()?, number, job.parse().ok());
        self.way = if way == "key" { Way::Key } else { Way::Alias };
        // The first prompt may have lacked its last mark.
        (self.is_starting, self.is_interrupted, self.offers) = (self.is_starting && number == 1, false, 0);
        self.end_output(offset);
        self.output_end = self.ending_at.take().unwrap_or(offset);
        match &mut self.command {
            Some(Command { phase: phase @ Phase::Loading, .. }) => *phase = Phase::Sent,
            _ if when == "drawn" => (self.is_drawing, self.at_prompt, self.script) = (true, false, None),
            _ => {
                self.script = None;
                self.reach_prompt();
            }
        }
        Some(())
    }

    fn end_output(&mut self, offset: u64) {
        self.ending_at.get_or_insert(offset);
        if let Some(command) = self.command.as_mut().filter(|command| command.phase == Phase::Running) {
            command.phase = Phase::Ended;
        }
    }

    /// That of a command which is running for a call.
    fn output(&mut self) -> Option<&mut CommandOutput> {
        self.command.as_mut().filter(|command| command.phase == Phase::Running)?.output.as_mut()
    }

    /// Returns the script's path.
    fn store(&mut self, name: String, text: &str) -> Result<String> {
        let directory = self.directory.clone().ok_or_else(|| Error::conflict("the terminal's program has ended"))?;
        self.script = None;
        Ok(self.script.insert(Script::create(directory, name, text)?.0).path())
    }

    /// Ctrl-U erases what was left at the prompt. In a line editor, Ctrl-E first goes to the end of it.
    fn on_a_new_line(&self, keys: &str) -> String {
        if self.line_begun { format!("\x05\x15{keys}") } else { keys.to_owned() }
    }
}

/// Whether a token is a mark that comes only after the echo of a line.
pub fn follows_line(token: Token) -> bool {
    let Token::Command(content) = token else { return false };
    let kind = content.strip_prefix(MARK.as_bytes()).and_then(|rest| rest.split(|byte| *byte == b';').nth(1));
    matches!(kind, Some(b"S" | b"E"))
}

pub fn no_shell() -> Error {
    Error::unsupported(
        "this terminal was not opened as an interactive bash, zsh, fish or sh, so its commands cannot be told apart",
    )
    .advise("use shell_write, then shell_expect or shell_wait for input")
}
