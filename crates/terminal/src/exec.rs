//! `shell_exec`: one command in a lasting shell, with only its own output and exit code.

use std::time::Duration;

use sandboxd_protocol::terminals::{ExecStatus, ExecStep, Executed, ShellExec};
use sandboxd_protocol::{Error, Result, Seconds};
use tokio::time::Instant;

use crate::dialect;
use crate::limits::COMMAND_BYTES;
use crate::need::{Question, Woken};
use crate::patience::Patience;
use crate::shell::{Phase, no_shell};
use crate::state::State;
use crate::terminal::{Terminal, deadline};
use crate::transcript::View;

/// How long a shell that is away has to come back before the call is `busy`: it may just have been interrupted.
const PROMPT_GRACE: Duration = Duration::from_secs(1);

impl Terminal {
    /// `shell_exec`. Approval is the caller's business.
    pub async fn exec(&self, params: ShellExec) -> Result<Executed> {
        let (_claim, step) = (self.claim()?, params.into());
        self.check_exec(&step)?;
        self.run_exec(&step, None).await
    }

    /// Where the shell was at its last prompt. This waits for its first.
    pub async fn directory(&self) -> Option<String> {
        self.first_prompt(deadline(None)).await;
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
        self.first_prompt(deadline).await;
        self.regain_prompt().await?;
        self.lock().begin_command(&step.command);
        if dialect::is_blank(&step.command) {
            let cwd = self.lock().shell.as_ref().ok_or_else(no_shell)?.cwd.clone();
            return Ok(Executed { status: ExecStatus::Exited, exit_code: Some(0), cwd, ..Executed::default() });
        }
        let columns = self.lock().transcript.columns;
        let keys = self.lock().shell.as_mut().ok_or_else(no_shell)?.offer_command(&step.command, columns)?;
        self.type_own(&keys).await?;
        let done = |state: &State| state.eof || matches!(phase(state), Some(Phase::Done { .. }));
        let woken = loop {
            match self.ask_until(Question::Needs, deadline, done).await {
                Woken::WantsInput { .. } if phase(&self.lock()) != Some(Phase::Sent) && self.find_prompt().await => {}
                Woken::WantsInput { .. } if matches!(phase(&self.lock()), Some(Phase::Loading | Phase::Sent)) => {
                    // It may be asking for the rest of the command.
                    self.send_signal(None).await?;
                    return Err(Error::conflict("the shell did not start the command; see why with shell_read"));
                }
                woken => break woken,
            }
        };

        let mut state = self.lock();
        let (mut end, phase) = (state.transcript.clean.end(), phase(&state));
        let (status, exit_code) = match (phase, woken) {
            (Some(Phase::Done { status, output_end }), _) => {
                end = output_end;
                (ExecStatus::Exited, Some(status))
            }
            _ if state.eof => (ExecStatus::Exited, state.exit_code),
            (_, Woken::WantsInput { .. }) => (ExecStatus::WaitingForInput, None),
            _ => (ExecStatus::Running, None),
        };
        state.transcript.consume(View::Clean, end);
        let (password_prompt, eof) = (exit_code.is_none() && state.at_password_prompt(), state.eof);
        let shell = state.shell.as_mut().ok_or_else(no_shell)?;
        let output = shell.command.as_mut().and_then(|command| command.output.take());
        let (output, dropped_bytes) = output.map(|output| output.finish(shell.last_job)).unwrap_or_default();
        let (cwd, uncertain) = (shell.cwd.clone(), exit_code.is_none() && woken.is_uncertain());
        Ok(Executed {
            status,
            exit_code,
            output,
            cwd,
            dropped_bytes,
            password_prompt,
            eof,
            uncertain,
            ..Executed::default()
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
}

fn phase(state: &State) -> Option<Phase> {
    Some(state.shell.as_ref()?.command.as_ref()?.phase)
}
