//! Remembers the command that a shell was last given, so that the worker can tell which denials are that command's.

use sandboxd_protocol::text::is_continuation;

use crate::limits::{EXAMINED_BYTES, STALL_TIME};
use crate::messages::{EndedCommand, Request};
use crate::state::{LastCommand, State};
use crate::terminal::Terminal;
use crate::transcript::View;
use crate::writer::ends_line;

/// How many of a command's lines are looked for in its output.
const ECHOED_LINES: usize = 32;

impl Terminal {
    /// Notes input that is about to be typed. A line at a shell's prompt begins a command.
    pub(crate) fn note_typing(&self, input: &[u8]) {
        let state = &mut *self.lock();
        if !state.shell.as_ref().is_some_and(|shell| shell.at_prompt) {
            return;
        }
        let typing = &mut state.last_command.typing;
        typing.extend(input.iter().take((EXAMINED_BYTES + 1).saturating_sub(typing.len())));
        if input.iter().any(ends_line) {
            let typed = String::from_utf8_lossy(typing).replace("\r\n", "\n").replace('\r', "\n");
            state.begin_command(&typed);
            let line = &mut state.last_command.line;
            line.take_if(|line| line.contains(|key: char| key.is_control() && key != '\n'));
            self.shared().worker.notify((self.shared().id, Request::LineTyped));
        }
    }

    /// Has the worker count what is refused from now on against this step of a batch.
    pub(crate) async fn note_step(&self, index: usize) {
        self.shared().ask(|reply| Request::StepBegins(index, reply), STALL_TIME).await;
    }
}

impl State {
    pub fn begin_command(&mut self, line: &str) {
        self.last_command = LastCommand {
            line: (line.len() <= EXAMINED_BYTES).then(|| line.to_owned()),
            has_secret: line.contains('\0'),
            typing: Vec::new(),
            start: self.transcript.clean.end(),
            prompt: self.shell.as_ref().map_or(0, |shell| shell.prompts),
        };
    }

    /// The last command, once it has ended. Without a shell, that is the terminal's program.
    pub fn ended_command(&self) -> Option<EndedCommand> {
        let LastCommand { line, has_secret, start, prompt, .. } = &self.last_command;
        let at_prompt = self.shell.as_ref().filter(|shell| shell.at_prompt && shell.prompts > *prompt);
        let (exit_code, end) = match at_prompt {
            Some(shell) => (shell.status, shell.output_end),
            None => (self.final_code()?, self.transcript.clean.end()),
        };
        let start = self.shell.as_ref().map_or(*start, |shell| shell.output_start.min(end).max(*start));
        // Its complaints may quote a part of the secret, which is not masked, and denials go to every subscriber.
        let start = if *has_secret { end } else { start };
        let (output, _) = self.transcript.read(View::Clean, end.saturating_sub(EXAMINED_BYTES as u64).max(start)..end);
        let output = String::from_utf8_lossy(&output[output.iter().take_while(|it| is_continuation(**it)).count()..]);
        // Its echo is no complaint, whatever it says.
        let lines = line.iter().flat_map(|line| line.lines()).take(ECHOED_LINES);
        let output = lines.fold(output.into_owned(), |output, line| output.replacen(&format!("{line}\n"), "\n", 1));
        let cwd = self.shell.as_ref().map(|shell| shell.cwd.clone());
        Some(EndedCommand { line: line.clone(), cwd, exit_code, output })
    }
}
