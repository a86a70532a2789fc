//! Runs a client's calls of tools, with the questions that they raise.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sandboxd_client::{Error, Result};
use sandboxd_protocol::tools::Offer;
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::approval::Approvals;
use super::call::{Call, Params};
use super::handshake::Terms;
use super::image;
use super::toolbox::{self, Limits, Progress, Toolbox};

/// As many as the daemon lets one sandbox ask at once.
const INTERRUPTED_CALLS: usize = 32;

pub struct Server {
    toolbox: Arc<Toolbox>,
    approvals: Approvals,
    max_wait: Duration,
    /// Calls that go on while the client asks its user about a held connection, by the ids of those approvals.
    interrupted: Mutex<VecDeque<(String, Running)>>,
}

/// A call that can outlast the request that began it.
struct Running {
    task: JoinHandle<Result<Progress>>,
    cancel: CancellationToken,
}

impl Server {
    pub fn new(toolbox: Arc<Toolbox>, max_wait: Duration) -> Self {
        Self { approvals: Approvals::new(toolbox.clone()), toolbox, max_wait, interrupted: Mutex::default() }
    }

    pub fn offer(&self) -> &Offer {
        &self.toolbox.offer
    }

    pub async fn answer(&self, call: &Call) -> Value {
        self.run(call).await.unwrap_or_else(|error| failure(call.terms, &error))
    }

    async fn run(&self, call: &Call) -> Result<Value> {
        let request = &call.params;
        let limits = Limits { cancel: call.cancel.clone(), deadline: Some(Instant::now() + self.max_wait) };
        let arguments = Value::Object(request.arguments.clone());
        let mut resumed = self.resume(request).await?;
        loop {
            let mut running = resumed.take().unwrap_or_else(|| self.start(&request.name, arguments.clone(), &limits));
            let progress = loop {
                tokio::select! {
                    biased;
                    () = limits.cancel.cancelled(), if !running.cancel.is_cancelled() => running.cancel.cancel(),
                    progress = &mut running.task => break progress.map_err(|_| toolbox::cancelled())??,
                    held = self.toolbox.next_held() => {
                        let held = held?;
                        if let Some(question) = self.approvals.put(&held, call).await {
                            let mut interrupted = self.interrupted.lock();
                            interrupted.truncate(INTERRUPTED_CALLS - 1);
                            interrupted.push_front((held.approval_id, running));
                            return Ok(question);
                        }
                    }
                }
            };
            match progress {
                Progress::Done(mut result) => {
                    if let Some(session) = toolbox::wants_person(&arguments, &result) {
                        let note = format!(
                            "Ask the user to run `sbx attach {session}`, answer there and detach. \
                             Then call shell_wait until handback."
                        );
                        toolbox::add_note(&mut result, &note);
                    }
                    let image = image::take(&self.toolbox, request, &mut result, &limits).await?;
                    let blocks = Value::from_iter([text_block(&result.to_string())].into_iter().chain(image));
                    let mut answer = json!({ "content": blocks, "isError": false });
                    answer["structuredContent"] = result;
                    return Ok(call.terms.complete(answer));
                }
                Progress::NeedsApproval(approval) => {
                    if let Some(question) = self.approvals.obtain(&approval, call, &limits).await? {
                        return Ok(question);
                    }
                }
            }
        }
    }

    fn start(&self, tool: &str, arguments: Value, limits: &Limits) -> Running {
        let (toolbox, tool, cancel) = (self.toolbox.clone(), tool.to_owned(), CancellationToken::new());
        let limits = Limits { cancel: cancel.clone(), deadline: limits.deadline };
        Running { task: tokio::spawn(async move { toolbox.call(&tool, arguments, &limits).await }), cancel }
    }

    /// The call that `request` repeats with an answer, so that its command does not run twice.
    async fn resume(&self, request: &Params) -> Result<Option<Running>> {
        let found = {
            let mut interrupted = self.interrupted.lock();
            let index = interrupted.iter().position(|(id, _)| request.request_state.as_ref() == Some(id));
            index.and_then(|index| interrupted.remove(index))
        };
        let Some((id, running)) = found else { return Ok(None) };
        if !self.approvals.take_answer(&id, request).await? {
            self.toolbox.withdraw(&id).await?;
        }
        Ok(Some(running))
    }
}

/// A tool's failure is a result, so that the model reads it. It has no structured content, which some clients would
/// hold against the tool's output schema.
pub fn failure(terms: Terms, error: &Error) -> Value {
    terms.complete(json!({ "content": [text_block(&toolbox::explain(error))], "isError": true }))
}

fn text_block(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}
