//! The MCP requests: lists the tools and runs their calls.

use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use sandboxd_client::Result;
use sandboxd_protocol::tools::{self, Format, ListTools};
use serde_json::Value;
use tokio::time::Instant;

use super::approval::Approvals;
use super::toolbox::{self, Limits, Progress, Toolbox};

pub struct Server {
    toolbox: Arc<Toolbox>,
    approvals: Approvals,
    tools: Vec<Tool>,
    max_wait: Duration,
}

impl Server {
    pub fn new(toolbox: Arc<Toolbox>, max_wait: Duration) -> serde_json::Result<Self> {
        let tools = serde_json::from_value(tools::list(&ListTools { format: Format::Mcp }).tools.into())?;
        Ok(Self { approvals: Approvals::new(toolbox.clone()), toolbox, tools, max_wait })
    }

    async fn call(
        &self,
        request: &CallToolRequestParams,
        context: &RequestContext<RoleServer>,
    ) -> Result<CallToolResponse> {
        let limits = Limits { cancel: context.ct.clone(), deadline: Some(Instant::now() + self.max_wait) };
        let arguments = Value::Object(request.arguments.clone().unwrap_or_default());
        loop {
            match self.toolbox.call(&request.name, arguments.clone(), &limits).await? {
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
