//! A client's session: takes each message in turn, and answers it from a task of its own.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use sandboxd_protocol::tools::{self, Format, ListTools};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::call::{Call, Params};
use super::errors;
use super::handshake::{self, Handshake};
use super::input::{Input, Message, Request};
use super::peer::Peer;
use super::server::Server;

/// How long calls may still take when the input has ended. A script may close it right after its last request.
const LAST_ANSWERS: Duration = Duration::from_secs(5);

struct Session {
    server: Arc<Server>,
    instructions: String,
    peer: Arc<Peer>,
    handshake: Handshake,
    answers: JoinSet<()>,
    /// The calls in flight, by the ids of their requests. A call that has ended has cancelled its token.
    calls: Vec<(Value, CancellationToken)>,
}

/// Serves on standard input and output, until the input ends.
pub async fn serve(server: Server, instructions: String) -> Result<()> {
    let mut session = Session {
        server: Arc::new(server),
        instructions,
        peer: Arc::new(Peer::stdout()),
        handshake: Handshake::Open,
        answers: JoinSet::new(),
        calls: Vec::new(),
    };
    let mut input = Input::stdin();
    while let Some(message) = input.next().await {
        session.take(message)?;
    }
    session.peer.end_of_input();
    let _ = tokio::time::timeout(LAST_ANSWERS, async { while session.answers.join_next().await.is_some() {} }).await;
    session.calls.iter().for_each(|(_, cancel)| cancel.cancel());
    // They go on, to pass the cancellation to the daemon.
    session.answers.detach_all();
    Ok(())
}

impl Session {
    fn take(&mut self, message: Message) -> Result<()> {
        while self.answers.try_join_next().is_some() {}
        self.calls.retain(|(_, cancel)| !cancel.is_cancelled());
        match message {
            Message::Request(request) => {
                let id = request.id.clone();
                if let Some(outcome) = self.dispatch(request).transpose() {
                    self.respond(Some(id), outcome);
                }
            }
            Message::Cancelled(id) => {
                self.calls.iter().filter(|(own, _)| *own == id).for_each(|(_, cancel)| cancel.cancel());
            }
            Message::Response { .. } if matches!(self.handshake, Handshake::Open) => {
                bail!("the client did not open an MCP session: it began with a response")
            }
            Message::Response { id, result } => self.peer.settle(&id, result),
            Message::Invalid { id } => self.respond(id, Err(errors::invalid_request())),
        }
        Ok(())
    }

    /// The result, or `None` if a task will send it.
    fn dispatch(&mut self, request: Request) -> Result<Option<Value>, Value> {
        if request.method == "initialize"
            && let Some(result) = self.handshake.initialize(&request.params, &self.instructions)
        {
            return Ok(Some(result));
        }
        if request.method == "ping" && matches!(self.handshake, Handshake::Open) {
            return Ok(Some(json!({})));
        }
        let terms = self.handshake.terms(&request)?;
        let is_initialized = terms.has_initialize() && matches!(self.handshake, Handshake::Initialized(_));
        Ok(Some(match request.method.as_str() {
            "ping" if is_initialized => json!({}),
            "server/discover" => handshake::discovery(&self.instructions),
            "tools/list" => terms.list(&tools::list(&ListTools { format: Format::Mcp }).tools),
            "tools/call" => {
                let params = Params::parse(request.params).map_err(|detail| errors::invalid_call(&detail))?;
                self.start(
                    request.id,
                    Call { params, terms, peer: self.peer.clone(), cancel: CancellationToken::new() },
                );
                return Ok(None);
            }
            method => return Err(errors::unknown_method(method)),
        }))
    }

    fn start(&mut self, id: Value, call: Call) {
        self.calls.push((id.clone(), call.cancel.clone()));
        let server = self.server.clone();
        self.answers.spawn(async move {
            let result = server.answer(&call).await;
            if !call.cancel.is_cancelled() {
                call.cancel.cancel();
                call.peer.respond(Some(id), Ok(result)).await;
            }
        });
    }

    /// A client may write on before it reads, so the reading of its input never waits for this.
    fn respond(&mut self, id: Option<Value>, outcome: Result<Value, Value>) {
        let peer = self.peer.clone();
        self.answers.spawn(async move { peer.respond(id, outcome).await });
    }
}
