//! One call of a model's: brings its timeout within the deadline, runs it, and makes its result fit.

use std::time::Duration;

use sandboxd_client::{Error, Result};
use sandboxd_protocol::terminals::{ShellSignal, ShellWait, Until};
use sandboxd_protocol::tools::{Offer, ToolSet};
use sandboxd_protocol::{ErrorKind, Seconds, Signal};
use serde::Serialize;
use serde_json::{Map, Value};

use super::command;
use super::compact::{self, for_model};
use super::link::Link;
use super::wait::{DEFAULT_WAIT, Limits, cancelled};

/// The largest result that a model can ask for: about the most that MCP clients pass on.
const LARGEST_RESULT: usize = 64 << 10;
/// What a result holds beside the bytes that a model asked for.
const RESULT_FIELDS: usize = 1000;
/// What a call still gets if its approval came just before the deadline.
const LEAST_WAIT: Duration = Duration::from_secs(1);
/// How long an interrupted command has to end before it is killed.
const INTERRUPT_GRACE: Duration = Duration::from_secs(1);

pub struct Call<'a> {
    link: &'a Link,
    offer: &'a Offer,
    tool: &'a str,
    params: Map<String, Value>,
    /// The size of the result.
    budget: usize,
    limits: &'a Limits,
}

impl<'a> Call<'a> {
    pub fn new(
        link: &'a Link,
        offer: &'a Offer,
        tool: &'a str,
        params: Map<String, Value>,
        usual: usize,
        limits: &'a Limits,
    ) -> Self {
        let asked = ["max_bytes", "max_output_bytes"].iter().find_map(|key| params.get(*key)?.as_u64()).unwrap_or(0);
        let budget = usual.max(asked.min(LARGEST_RESULT as u64) as usize + RESULT_FIELDS);
        Self { link, offer, tool, params, budget, limits }
    }

    pub async fn run(mut self) -> Result<Value> {
        if self.limits.cancel.is_cancelled() {
            return Err(cancelled());
        }
        let result = match self.tool {
            "run_command" => command::run(self.link, &self.params, self.budget, self.limits).await,
            "read_file" | "read_process_output" => return self.page("max_bytes", self.budget).await,
            "list_dir" => return self.page("max_entries", self.budget / 64).await,
            "search_files" => return self.page("max_matches", self.budget / 80).await,
            _ => self.forward().await,
        };
        match result {
            Err(error) if error.kind() == Some(ErrorKind::Cancelled) && self.limits.cancel.is_cancelled() => {
                self.interrupt_terminal().await?;
                Err(cancelled())
            }
            result => Ok(compact::fit(result?, self.budget, self.how_to_see_more())),
        }
    }

    /// The parameter that says how long the call waits, its units in a second, and its default.
    fn timeout(&self) -> Option<(&'static str, f64, Duration)> {
        Some(match self.tool {
            "wait_for_process" => ("timeout_ms", 1000.0, DEFAULT_WAIT),
            "read_process_output" | "shell_read" => ("wait_ms", 1000.0, Duration::ZERO),
            "shell_exec" | "shell_expect" | "shell_expect_cases" | "shell_wait" | "fetch_url" | "search_files" => {
                ("timeout_secs", 1.0, DEFAULT_WAIT)
            }
            _ => return None,
        })
    }

    /// Brings the call's own timeout within the deadline, and returns it if it had to.
    fn shorten_wait(&mut self) -> Option<Duration> {
        let (key, per_second, default) = self.timeout()?;
        let wanted = match self.params.get(key) {
            Some(given) => serde_json::from_value::<Seconds>((given.as_f64()? / per_second).into()).ok()?.0,
            None => default,
        };
        // A search that finds more than fits is made again, so it leaves time for that.
        let shares = if self.tool == "search_files" { 2 } else { 1 };
        let left = self.limits.shortens(wanted.saturating_mul(shares))? / shares;
        self.params.insert(key.to_owned(), (left.as_secs_f64() * per_second).into());
        Some(left)
    }

    async fn forward(&mut self) -> Result<Value> {
        let shortened = self.shorten_wait();
        let mut result = for_model(match self.timeout() {
            Some(_) => self.link.call_until(self.tool, &self.params, self.limits.cancel.cancelled()).await?,
            None => in_time(self.link, self.tool, &self.params, self.limits).await?,
        });
        if let Some(waited) = shortened.filter(|_| self.limits.shortens(Duration::from_millis(1)).is_some()) {
            let seconds = waited.as_secs_f64();
            compact::add_note(
                &mut result,
                &format!("One call could wait only {seconds:.0} s. Nothing was stopped; wait again."),
            );
        }
        Ok(result)
    }

    /// Asks for less until it fits, so that the offset or cursor in the result is exact. Nothing is cut out of a page,
    /// even if its one item is too large.
    async fn page(&mut self, key: &str, usual: usize) -> Result<Value> {
        let mut amount = match self.params.get(key).map(Value::as_u64) {
            Some(Some(asked)) => asked.min(self.budget as u64) as usize,
            Some(None) => return self.forward().await,
            None => usual,
        };
        loop {
            self.params.insert(key.to_owned(), amount.into());
            let mut page = self.forward().await?;
            compact::say_how_to_go_on(&mut page, self.budget);
            let size = compact::size(&page);
            let items = page["matches"].as_array().or(page["entries"].as_array());
            amount = items.map_or(amount, Vec::len);
            if size <= self.budget || amount <= 1 {
                return Ok(page);
            }
            amount = (amount * self.budget / size * 19 / 20).max(1);
        }
    }

    /// Cancelling a call that runs a command in a terminal ends that command, and leaves the shell.
    async fn interrupt_terminal(&self) -> Result<()> {
        let mut steps = self.params.get("steps").and_then(Value::as_array).into_iter().flatten();
        let runs_command = self.tool == "shell_exec" || steps.any(|step| step["type"] == "exec");
        let Some(session) = self.params.get("session_id").and_then(Value::as_str).filter(|_| runs_command) else {
            return Ok(());
        };
        let timeout_secs = Some(Seconds(INTERRUPT_GRACE));
        let prompt =
            ShellWait { session_id: session.into(), until: Until::Command, timeout_secs, ..Default::default() };
        for signal in [Signal::INT, Signal::KILL] {
            self.link.call(&ShellSignal { session_id: session.into(), signal: Some(signal) }).await?;
            if self.link.call(&prompt).await?.reached {
                break;
            }
        }
        Ok(())
    }

    fn how_to_see_more(&self) -> &'static str {
        match self.tool {
            "fetch_url" => "to see more, give a larger max_bytes",
            "shell_screen" => "to see it all, use a smaller terminal",
            "edit_file" => "to see it all, use read_file",
            tool if tool.starts_with("shell_") && self.offer.has(ToolSet::Files) => {
                "to see it all, send the output to a file and use read_file"
            }
            _ => "to see more, ask for less at once",
        }
    }
}

/// For a method with no timeout of its own: stops waiting for it at the deadline.
pub async fn in_time(link: &Link, method: &str, params: &impl Serialize, limits: &Limits) -> Result<Value> {
    let stop = async {
        tokio::select! {
            () = limits.cancel.cancelled() => {}
            _ = async { tokio::join!(limits.expired(), tokio::time::sleep(LEAST_WAIT)) } => {}
        }
    };
    match link.call_until(method, params, stop).await {
        Err(error) if error.kind() == Some(ErrorKind::Cancelled) && !limits.cancel.is_cancelled() => {
            Err(Error::Refused(sandboxd_protocol::Error::limit(match method {
                "shell_batch" => {
                    "the batch took longer than one call may, so its later steps were not run; the terminal's program \
                     goes on: see how far it got with shell_screen, and wait with shell_wait or shell_expect"
                }
                _ => "it took longer than one call may, and can still take effect; check before you repeat it",
            })))
        }
        result => result,
    }
}
