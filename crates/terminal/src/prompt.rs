//! Waits for a shell's prompt, and gives hooks to a shell that has none.

use sandboxd_protocol::Result;
use tokio::time::Instant;

use crate::dialect::Interactive;
use crate::input::all_taken;
use crate::need::{LONGEST_PAUSE, Question, Woken};
use crate::shell::Shell;
use crate::state::State;
use crate::terminal::Terminal;

/// How often hooks are typed with no effect. The first line may go to a question that the shell asks as it starts.
const OFFERS: u8 = 2;

impl Terminal {
    /// Waits until the shell is at its prompt with nothing left to run, and tells whether it is.
    pub(crate) async fn prompt(&self, deadline: Instant) -> bool {
        self.shell_until(deadline, |shell| shell.at_prompt && !shell.typed_ahead).await
    }

    async fn shell_until(&self, deadline: Instant, holds: fn(&Shell) -> bool) -> bool {
        let is_there = |state: &State| state.shell.as_ref().is_some_and(holds);
        while !is_there(&self.lock()) {
            let woken = self.ask_until(Question::Takes, deadline, |state| state.eof || is_there(state)).await;
            if matches!(woken, Woken::WantsInput { .. }) && self.find_prompt().await {
                continue;
            }
            if self.lock().eof || Instant::now() >= deadline {
                break;
            }
            if matches!(woken, Woken::WantsInput { .. }) {
                // Nothing changes for a command that asks a question, until there is input or output.
                let active_at = self.lock().active_at;
                let look_at = deadline.min(Instant::now() + LONGEST_PAUSE);
                self.within(look_at, |state| state.eof || state.active_at != active_at).await;
            }
        }
        let state = self.lock();
        is_there(&state) && !state.eof
    }

    /// Waits for the prompt of a shell that has only just started.
    pub(crate) async fn first_prompt(&self, deadline: Instant) {
        let is_new = |shell: &Shell| shell.is_starting || (shell.prompts == 0 && !shell.typed_ahead);
        if self.lock().shell.as_ref().is_some_and(is_new) {
            self.shell_until(deadline, |shell| shell.prompts > 0).await;
        }
    }

    /// Types the keys that load hooks or a command. Their marks show where the shell is, so they are not typed ahead.
    pub(crate) async fn type_own(&self, keys: &str) -> Result<()> {
        all_taken(self.deliver(keys.as_bytes()).await?, keys.len())?;
        self.lock().shell.iter_mut().for_each(|shell| shell.typed_ahead = false);
        Ok(())
    }

    /// For when the terminal is being read. Tells whether it is the shell that reads, at a prompt that was not known
    /// or not sure. Such a shell is given hooks if it has none.
    pub(crate) async fn find_prompt(&self) -> bool {
        if !self.pty().is_ok_and(|pty| !pty.job_in_foreground()) {
            return false;
        }
        let active_at = {
            let mut state = self.lock();
            // On a very small screen, or after a hook of the user's, a prompt lacks its last mark.
            if let Some(shell) = state.shell.as_mut().filter(|shell| shell.at_prompt || shell.is_drawing) {
                shell.reach_prompt();
                shell.typed_ahead = false;
                return true;
            }
            state.active_at
        };
        let Some(leader) = self.shared().leader().await else { return false };
        let keys = {
            let state = &mut *self.lock();
            let offset = state.transcript.line_start(state.transcript.clean.end());
            let Some((reading, modes)) = leader.reading.zip(state.modes()) else { return false };
            let Some(shell) = state.shell.as_mut().filter(|_| state.active_at == active_at) else { return false };
            // A shell with hooks that reads and shows no prompt mark is in its `read` built-in. An interrupt ends that,
            // so if there is still no mark after one, the hooks have been removed.
            let has_hooks = shell.image == Some(leader.image) && !shell.is_interrupted;
            let found = Interactive::of(leader.arguments.iter().map(String::as_str));
            let found = found.filter(|found| found.is_like_prompt(reading, &modes));
            let Some(found) = found.filter(|_| !has_hooks && shell.offers < OFFERS) else { return false };
            let Ok(keys) = shell.offer_hooks(found.dialect, offset) else { return false };
            keys
        };
        self.type_own(&keys).await.is_ok()
    }
}
