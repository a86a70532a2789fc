//! Runs one of the model's calls, with the person's part in it: approving, typing into a terminal, and Ctrl-C.

use std::pin::pin;

use anyhow::Result;
use sandboxd_client::Error;
use sandboxd_protocol::approval::{Answer, PendingApproval};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::model::ToolCall;
use super::report::Event;
use super::state::Agent;
use crate::mcp::toolbox::{self, Limits, Progress};

/// How long `--wait-for-user` waits for a person to attach and detach.
const HANDBACK_SECS: u32 = 3600;

pub struct Ran {
    /// What the model is told.
    pub result: Result<Value, String>,
    pub was_cancelled: bool,
}

impl Agent<'_> {
    /// Fails only if the run cannot go on. A call that is wrong or refused is a result.
    pub(super) async fn run_tool(&self, call: &ToolCall) -> Result<Ran> {
        let limits = Limits { cancel: CancellationToken::new(), deadline: None };
        let mut running = pin!(self.attempt(call, &limits));
        let result = tokio::select! {
            biased;
            () = self.interrupts.next() => {
                limits.cancel.cancel();
                running.await
            }
            result = &mut running => result,
        };
        let result = match result.map_err(anyhow::Error::downcast) {
            Ok(result) => Ok(result),
            Err(Ok(refusal @ Error::Refused(_))) => Err(toolbox::explain(&refusal)),
            Err(Ok(lost)) => return Err(lost.into()),
            Err(Err(other)) => return Err(other),
        };
        Ok(Ran { result, was_cancelled: self.interrupts.take() || limits.cancel.is_cancelled() })
    }

    async fn attempt(&self, call: &ToolCall, limits: &Limits) -> Result<Value> {
        let arguments =
            call.arguments.clone().map_err(|cause| Error::from(sandboxd_protocol::Error::invalid(cause)))?;
        loop {
            let mut running = pin!(self.toolbox.call(&call.name, arguments.clone(), limits));
            let progress = loop {
                tokio::select! {
                    progress = &mut running => break progress?,
                    held = self.toolbox.next_held() => self.ask(&held?, limits).await?,
                }
            };
            match progress {
                Progress::NeedsApproval(approval) => self.ask(&approval, limits).await?,
                Progress::Done(mut result) => {
                    if let Some(session_id) = toolbox::wants_person(&arguments, &result) {
                        let note = self.hand_over(session_id, limits).await?;
                        toolbox::add_note(&mut result, &note);
                    }
                    return Ok(result);
                }
            }
        }
    }

    async fn ask(&self, approval: &PendingApproval, limits: &Limits) -> Result<()> {
        let (id, waits) = (&approval.approval_id, self.options.wait_for_user);
        self.report.event(&Event::ApprovalRequired { approval, waits });
        if waits {
            return match limits.cancel.run_until_cancelled(self.toolbox.settled(id)).await {
                Some(settled) => Ok(settled?),
                None => Ok(self.toolbox.withdraw(id).await.and(Err(toolbox::cancelled()))?),
            };
        }
        let answer = crate::approval::ask_on_terminal(approval)?;
        self.toolbox.answer(id, answer.unwrap_or(Answer::Deny)).await?;
        if answer.is_none() {
            self.report.event(&Event::Notice {
                message: "there is no terminal to ask on, so the answer is no; `--wait-for-user` waits for \
                          `sbx approve`, and `--approval auto` asks less",
            });
        }
        Ok(())
    }

    /// Lends a terminal to the person, and returns what to tell the model of it.
    async fn hand_over(&self, session_id: &str, limits: &Limits) -> Result<String> {
        let waits = self.options.wait_for_user;
        self.report.event(&Event::NeedsUser { session_id, waits });
        // The daemon holds one handback for each request for a person, so it is taken in either case.
        let timeout_secs = if waits {
            HANDBACK_SECS
        } else if self.context.json || !crate::terminal::is_expected() {
            return Ok("No person is here to answer. Do without, or say what you need and stop.".to_owned());
        } else if let Err(error) = crate::terminal::attach(self.context, session_id) {
            return Ok(format!("The terminal could not be handed to the user: {error:#}."));
        } else {
            1
        };
        let wait = json!({ "session_id": session_id, "until": "handback", "timeout_secs": timeout_secs });
        Ok(match self.toolbox.call("shell_wait", wait, limits).await? {
            Progress::Done(waited) if waited["reached"] == true || !waits => {
                let (output, code) = (&waited["output"], &waited["exit_code"]);
                format!("The user has had the terminal and handed it back. Output since: {output}. Exit code: {code}.")
            }
            _ => "No person came to answer. Do without, or say what you need and stop.".to_owned(),
        })
    }
}
