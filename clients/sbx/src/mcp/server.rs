//! The MCP requests: lists the tools and runs their calls.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use sandboxd_client::Result;
use sandboxd_protocol::tools::{self, Format, ListTools};
use serde_json::Value;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::approval::Approvals;
use super::toolbox::{self, Limits, Progress, Toolbox};

/// As many as the daemon lets one sandbox ask at once.
const INTERRUPTED_CALLS: usize = 32;

pub struct Server {
    toolbox: Arc<Toolbox>,
    approvals: Approvals,
    tools: Vec<Tool>,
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
    pub fn new(toolbox: Arc<Toolbox>, max_wait: Duration) -> serde_json::Result<Self> {
        let tools = serde_json::from_value(tools::list(&ListTools { format: Format::Mcp }).tools.into())?;
        Ok(Self { approvals: Approvals::new(toolbox.clone()), toolbox, tools, max_wait, interrupted: Mutex::default() })
    }

    async fn call(
        &self,
        request: &CallToolRequestParams,
        context: &RequestContext<RoleServer>,
    ) -> Result<CallToolResponse> {
        let limits = Limits { cancel: context.ct.clone(), deadline: Some(Instant::now() + self.max_wait) };
        let arguments = Value::Object(request.arguments.clone().unwrap_or_default());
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
                        if let Some(question) = self.approvals.put(&held, context).await? {
                            let mut interrupted = self.interrupted.lock();
                            interrupted.truncate(INTERRUPTED_CALLS - 1);
                            interrupted.push_front((held.approval_id, running));
                            return Ok(question.into());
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
                    return Ok(CallToolResult::structured(result).into());
                }
                Progress::NeedsApproval(approval) => {
                    if let Some(question) = self.approvals.obtain(&approval, request, context, &limits).await? {
                        return Ok(question.into());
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
    async fn resume(&self, request: &CallToolRequestParams) -> Result<Option<Running>> {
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

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("sandboxd", env!("CARGO_PKG_VERSION")))
            .with_instructions(self.toolbox.briefing())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.tools.clone()))
    }

    /// Every failure is a result, so that the model reads it. It has no structured content, which some clients would
    /// hold against the tool's output schema.
    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let failure = |error| CallToolResult::error(vec![ContentBlock::text(toolbox::explain(&error))]).into();
        Ok(self.call(&request, &context).await.unwrap_or_else(failure))
    }
}
