//! `shell_batch`: several steps under one claim on the unread position, all checked before the first runs.

use sandboxd_protocol::terminals::{Batched, ExecStatus, ExecStep, Miss, ShellBatch, Step, StepResult, Tag};
use sandboxd_protocol::{Error, Result, Seconds, Signal};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::expect::{Cases, compile};
use crate::input::{Input, all_taken};
use crate::keys::{self, Key};
use crate::limits::{BATCH_OUTPUT_BYTES, STEPS};
use crate::terminal::Terminal;

/// What each text in a step's result keeps once the batch's limit is used up.
const TAIL_BYTES: usize = 1024;

enum Checked {
    Send(Input),
    Cases(Cases),
    Signal(Option<Signal>),
    Keys(Vec<Key>),
    Exec(ExecStep),
}

impl Terminal {
    /// `shell_batch`. Approval of [`ShellBatch::commands`] is the caller's business.
    pub async fn batch(&self, params: ShellBatch) -> Result<Batched> {
        let (_claim, total) = (self.claim()?, params.steps.len());
        if total == 0 {
            return Err(Error::invalid("steps is empty; give at least one"));
        }
        if total > STEPS {
            return Err(Error::limit(format!("more than {STEPS} steps; split the batch")));
        }
        let terminal = self.clone();
        let checked: Vec<_> = compile(move |budget| {
            let check = |(index, step): (usize, Step)| match (step.name(), terminal.check(step, budget)) {
                (name, Ok(checked)) => Ok((name, checked)),
                (_, Err(error)) => Err(Error { message: format!("steps[{index}]: {error}"), ..error }),
            };
            params.steps.into_iter().enumerate().map(check).collect()
        })
        .await?;
        let (mut steps, mut room) = (Vec::new(), BATCH_OUTPUT_BYTES);
        for (index, (name, step)) in checked.iter().enumerate() {
            if matches!(step, Checked::Exec(_)) {
                self.note_step(index).await;
            }
            let ran = self.run_step(step, params.timeout_secs).await;
            let (mut result, error) = ran.unwrap_or_else(|error| (Map::new(), Some(error.message)));
            fit(&mut result, &mut room);
            let success = error.is_none();
            steps.push(StepResult { index, step_type: (*name).to_owned(), success, error, result });
            if !success {
                break;
            }
        }
        Ok(Batched { completed: steps.len(), steps, total })
    }

    fn check(&self, step: Step, budget: &mut usize) -> Result<Checked> {
        Ok(match step {
            Step::Send(step) => Checked::Send(Input::new(step)?),
            Step::Expect(step) => Checked::Cases(Cases::lone(step, budget)?),
            Step::ExpectCases(step) => Checked::Cases(Cases::new(step, budget)?),
            Step::Signal(step) => Checked::Signal(step.signal),
            Step::Keys(step) => Checked::Keys(keys::parse(&step.keys)?),
            Step::Exec(step) if step.approval_id.is_some() => {
                return Err(Error::invalid("a step takes no approval_id; give it to the batch"));
            }
            Step::Exec(step) => self.check_exec(&step).map(|()| Checked::Exec(step))?,
        })
    }

    /// The step's result, and why it is a failure if it is.
    async fn run_step(&self, step: &Checked, timeout: Option<Seconds>) -> Result<(Map<String, Value>, Option<String>)> {
        Ok(match step {
            Checked::Signal(signal) => (fields(self.send_signal(*signal).await?), None),
            Checked::Keys(keys) => (fields(self.press(keys).await?), None),
            Checked::Send(input) => {
                let sent = self.send(input).await?;
                (fields(sent), all_taken(sent.written, input.bytes.len()).err().map(|error| error.message))
            }
            Checked::Cases(cases) => {
                let expected = self.run_cases(cases, timeout).await?;
                let failure = match (expected.reason, expected.tag) {
                    (Some(Miss::Timeout), _) => Some("nothing matched before the timeout"),
                    (Some(Miss::Eof), _) => Some("the program ended before anything matched"),
                    (_, Some(Tag::Fail)) => Some("a case tagged fail matched"),
                    (_, Some(Tag::NeedsUser)) => Some("a person is needed; use shell_wait for handback"),
                    _ => None,
                };
                (fields(expected), failure.map(str::to_owned))
            }
            Checked::Exec(step) => {
                let executed = self.run_exec(step, timeout).await?;
                let failure = match (executed.status, executed.exit_code) {
                    (ExecStatus::WaitingForInput, _) | (_, Some(0)) => None,
                    (_, Some(code)) => Some(format!("the command exited with code {code}")),
                    (_, None) => Some("the command had not ended by the timeout".to_owned()),
                };
                (fields(executed), failure)
            }
        })
    }
}

fn fields(result: impl Serialize) -> Map<String, Value> {
    if let Ok(Value::Object(fields)) = serde_json::to_value(result) { fields } else { Map::new() }
}

/// Cuts a step's output and captures to their tails if they do not fit in `room`.
fn fit(result: &mut Map<String, Value>, room: &mut usize) {
    let mut cut = |value: &mut Value, tail: usize| {
        let Value::String(text) = value else { return 0 };
        let excess = text.ceil_char_boundary(text.len().saturating_sub(tail.max(*room)));
        *text = text.split_off(excess);
        *room = room.saturating_sub(text.len());
        excess as u64
    };
    let dropped = result.get_mut("output").map_or(0, |output| cut(output, TAIL_BYTES));
    if let Some(captures) = result.get_mut("captures").and_then(Value::as_array_mut) {
        let tail = TAIL_BYTES / captures.len().max(1);
        captures.iter_mut().for_each(|capture| _ = cut(capture, tail));
    }
    if let Some(count) = result.get_mut("dropped_bytes") {
        *count = (count.as_u64().unwrap_or(0) + dropped).into();
    }
}
