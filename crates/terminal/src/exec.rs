//! `shell_exec`: one command in a lasting shell, with only its own output and exit code.

use std::sync::LazyLock;
use std::time::Duration;

use regex::Regex;
use sandboxd_protocol::terminals::{ExecStatus, ExecStep, Executed, ShellExec};
use sandboxd_protocol::{Error, Result, Seconds};
use tokio::time::Instant;
use uuid::Uuid;

use crate::capture::Capture;
use crate::input::all_taken;
use crate::limits::COMMAND_BYTES;
use crate::patience::Patience;
use crate::shell::{Command, Phase, no_shell};
use crate::state::State;
use crate::terminal::{Terminal, deadline, ended};
use crate::transcript::View;
use crate::wait::Woken;

/// How long a shell that is away has to come back before the call is `busy`: it may just have been interrupted.
const PROMPT_GRACE: Duration = Duration::from_secs(1);

/// What a shell prints when a background job ends during a command. No option stops it and leaves job control on.
static JOB_REPORT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\[[0-9]+\][-+ ]{3}(?:Done|Done\([0-9]+\)|Exit [0-9]+|Terminated|Killed|Hangup) {12,}.*\n")
        .expect("it is valid")
});

impl Terminal {
    /// `shell_exec`. Approval is the caller's business.
    pub async fn exec(&self, params: ShellExec) -> Result<Executed> {
        let (_claim, step) = (self.claim()?, params.into());
        self.check_exec(&step)?;
        self.run_exec(&step, None).await
    }

    /// Where the shell was at its last prompt. This waits for its first.
    pub async fn directory(&self) -> Option<String> {
        self.within(deadline(None), |state| state.eof || !state.shell_is_starting()).await;
        Some(self.lock().shell.as_ref()?.cwd.clone()).filter(|cwd| !cwd.is_empty())
    }

    pub(crate) fn check_exec(&self, step: &ExecStep) -> Result<()> {
        if step.command.len() > COMMAND_BYTES {
            return Err(Error::limit(format!("command is longer than {COMMAND_BYTES} bytes; put it in a file")));
        }
        if step.command.contains('\0') {
            return Err(Error::invalid("command has a NUL character, which no shell can take; remove it"));
        }
        self.lock().shell.as_ref().map(drop).ok_or_else(no_shell)
    }

    pub(crate) async fn run_exec(&self, step: &ExecStep, default_timeout: Option<Seconds>) -> Result<Executed> {
        let deadline = deadline(step.timeout_secs.or(default_timeout));
        self.within(deadline, |state| state.eof || !state.shell_is_starting()).await;
        self.regain_prompt().await?;
        self.lock().begin_command(&step.command);
        let line = self.store_command(&step.command)?;
        all_taken(self.deliver(line.as_bytes()).await?, line.len())?;
        let done = |state: &State| state.eof || matches!(phase(state), Some(Phase::Done { .. }));
        let woken = self.input_wanted_or(deadline, done).await;

        let mut state = self.lock();
        let (mut end, phase) = (state.transcript.clean.end(), phase(&state));
        let (status, exit_code) = match (phase, woken) {
            (Some(Phase::Done { status, output_end }), _) => {
                end = output_end;
                (ExecStatus::Exited, Some(status))
            }
            _ if state.eof => (ExecStatus::Exited, state.exit_code),
            (Some(Phase::Sent), Woken::WantsInput) => {
                return Err(Error::conflict("the shell did not start the command; see why with shell_read"));
            }
            (_, Woken::WantsInput) => (ExecStatus::WaitingForInput, None),
            _ => (ExecStatus::Running, None),
        };
        state.transcript.consume(View::Clean, end);
        let (password_prompt, eof) = (exit_code.is_none() && state.at_password_prompt(), state.eof);
        let shell = state.shell.as_mut().ok_or_else(no_shell)?;
        let capture = shell.command.as_mut().and_then(|command| command.capture.take());
        let (mut output, dropped_bytes) = capture.unwrap_or_default().finish();
        if shell.reports_jobs && !step.command.contains("jobs") {
            output = JOB_REPORT.replace_all(&output, "").into_owned();
        }
        let (cwd, warnings) = (shell.cwd.clone(), Vec::new());
        Ok(Executed {
            status,
            exit_code,
            output,
            cwd,
            dropped_bytes,
            password_prompt,
            eof,
            warnings,
            denials: Vec::new(),
        })
    }

    async fn regain_prompt(&self) -> Result<()> {
        let away = || {
            Error::busy("the shell is away from its prompt")
                .advise("answer with shell_write, wait with shell_wait, or interrupt with shell_signal")
        };
        let (mut patience, mut look_at) = (Patience::new(PROMPT_GRACE), Instant::now());
        while !self.prompt(look_at).await {
            self.pty()?;
            look_at = patience.next_look(self.shared().probe().await).ok_or_else(away)?;
        }
        Ok(())
    }

    /// Returns what to type to run the command.
    fn store_command(&self, command: &str) -> Result<String> {
        let mut state = self.lock();
        let exit_code = state.exit_code;
        let shell = state.shell.as_mut().ok_or_else(no_shell)?;
        let id = format!("{:012x}", Uuid::new_v4().as_u64_pair().0 >> 16);
        let (script, line) = shell.hooks.as_ref().ok_or_else(|| ended(exit_code))?.store(&id, command)?;
        shell.command =
            Some(Command { id, phase: Phase::Sent, script: Some(script), capture: Some(Capture::default()) });
        let line_begun = shell.line_begun;
        // Ctrl-U erases what was left at the prompt. In a line editor, Ctrl-E first goes to the end of it.
        Ok(if line_begun { format!("\x05\x15{line}") } else { line })
    }
}

fn phase(state: &State) -> Option<Phase> {
    Some(state.shell.as_ref()?.command.as_ref()?.phase)
}
