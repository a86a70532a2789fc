//! The loop: ask the model, run its calls in order, give it the results, and ask again until it calls nothing.

use anyhow::Result;

use super::history::Entry;
use super::model::{Reply, Stop, ToolCall};
use super::report::Event;
use super::state::Agent;
use super::tool::Ran;

/// Why a turn ended.
pub enum Ending {
    Done,
    Interrupted,
    OutOfRounds(u32),
    TokenLimit,
    ContextFull,
    Refused,
    /// A stop reason that is newer than this code.
    Unknown(String),
}

impl Agent<'_> {
    /// Works on the latest message. However it ends, every call in the history has a result.
    pub(super) async fn turn(&mut self) -> Result<Ending> {
        let mut was_cancelled = false;
        for _ in 0..self.options.max_rounds {
            self.report.check()?;
            let Reply { message, calls, stop, usage } = tokio::select! {
                biased;
                () = self.interrupts.next() => return Ok(Ending::Interrupted),
                reply = self.model.reply(&self.history, &self.report) => reply?,
            };
            self.usage.add(usage);
            self.report.event(&Event::Usage(usage));
            // A refused reply is not saved: sending it back would cause another refusal.
            if !matches!(stop, Stop::Refused) {
                self.history
                    .push(Entry::Assistant { message, calls: calls.iter().map(|call| call.id.clone()).collect() })?;
            }
            let ending = match stop {
                Stop::Refused => return Ok(Ending::Refused),
                Stop::Complete if calls.is_empty() => return Ok(Ending::Done),
                Stop::Complete | Stop::Paused => {
                    let is_second = was_cancelled;
                    was_cancelled = self.run_all(&calls).await?;
                    // Outside a conversation no next message can come, so the first Ctrl-C only cancels a call that
                    // hangs, and the second ends the turn.
                    (was_cancelled && (is_second || self.options.interactive)).then_some(Ending::Interrupted)
                }
                Stop::TokenLimit if calls.is_empty() => Some(Ending::TokenLimit),
                Stop::TokenLimit => {
                    self.skip(&calls, "the reply was cut off at the token limit; send less at once")?;
                    None
                }
                Stop::ContextFull => Some(Ending::ContextFull),
                Stop::Unknown(reason) => Some(Ending::Unknown(reason)),
            };
            if let Some(ending) = ending {
                self.history.answer_open_calls("not run: the reply was not complete")?;
                return Ok(ending);
            }
        }
        Ok(Ending::OutOfRounds(self.options.max_rounds))
    }

    /// Returns whether Ctrl-C cancelled one, after which the rest are not run.
    async fn run_all(&mut self, calls: &[ToolCall]) -> Result<bool> {
        for (index, call) in calls.iter().enumerate() {
            self.announce(call)?;
            let Ran { result, was_cancelled } = self.run_tool(call).await?;
            self.answer(call, result)?;
            if was_cancelled {
                self.skip(&calls[index + 1..], "the user cancelled an earlier call")?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn skip(&mut self, calls: &[ToolCall], reason: &str) -> Result<()> {
        calls.iter().try_for_each(|call| {
            self.announce(call).and_then(|()| self.answer(call, Err(format!("not run: {reason}"))))
        })
    }

    /// Reports a call before it runs. Fails if standard output is closed, so that nothing runs unseen.
    fn announce(&self, ToolCall { id, name, arguments }: &ToolCall) -> Result<()> {
        self.report.event(&Event::ToolCall { id, name, arguments: arguments.as_ref().ok() });
        self.report.check()
    }

    fn answer(&mut self, call: &ToolCall, result: Result<serde_json::Value, String>) -> Result<()> {
        let (id, name) = (&call.id, &call.name);
        self.report.event(&Event::ToolResult { id, name, result: result.as_ref().ok(), error: result.as_ref().err() });
        let is_error = result.is_err();
        let content = result.map_or_else(|error| error, |result| result.to_string());
        self.history.push(Entry::Result { id: id.clone(), content, is_error })
    }
}

impl Ending {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Interrupted => "interrupted",
            Self::OutOfRounds(_) => "max_rounds",
            Self::TokenLimit => "max_tokens",
            Self::ContextFull => "context_full",
            Self::Refused => "refusal",
            Self::Unknown(_) => "unknown",
        }
    }

    pub fn advice(&self) -> Option<String> {
        Some(match self {
            Self::Done => return None,
            Self::Interrupted => "interrupted".to_owned(),
            Self::OutOfRounds(rounds) => format!("stopped after {rounds} rounds; `--max-rounds` allows more"),
            Self::TokenLimit => "the reply was cut off at the token limit; `--extra-body` can raise that".to_owned(),
            Self::ContextFull => "the conversation has filled the model's context; start a new one".to_owned(),
            Self::Refused => "the model or its provider refused to answer".to_owned(),
            Self::Unknown(reason) => format!("the model stopped for a reason that is not known here: `{reason}`"),
        })
    }

    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Done => 0,
            Self::Interrupted => 128 + 2,
            _ => 1,
        }
    }
}
