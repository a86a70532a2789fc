//! A client's session: takes each line in turn, and answers it from a task of its own.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use sandboxd_protocol::tools::Format;
use sandboxd_protocol::{Error, text};
use serde_json::{Value, json};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::call::{Call, Params};
use super::errors;
use super::handshake::{self, Handshake};
use super::input::{Input, Line, Message, Request};
use super::peer::{self, Peer};
use super::server::{self, Server};

/// How long calls may still take when the input has ended. A script may close it right after its last request.
const LAST_ANSWERS: Duration = Duration::from_secs(1);

struct Session {
    server: Arc<Server>,
    instructions: String,
    peer: Arc<Peer>,
    handshake: Handshake,
    answers: JoinSet<()>,
    /// The calls in flight, by the ids of their requests. A call that has ended has cancelled its token.
    calls: Vec<(Value, CancellationToken)>,
}

/// The response to one message.
enum Answer {
    Ready(Value),
    /// A call that is cancelled has none.
    Running(JoinHandle<Option<Value>>),
}

/// Serves on standard input and output, until the input ends. Returns when that was.
pub async fn serve(server: Server, instructions: String) -> Result<Instant> {
    let mut session = Session {
        server: Arc::new(server),
        instructions,
        peer: Arc::new(Peer::stdout()),
        handshake: Handshake::Open,
        answers: JoinSet::new(),
        calls: Vec::new(),
    };
    let mut input = Input::stdin();
    while let Some(line) = input.next().await {
        session.take_line(line)?;
    }
    let ended = Instant::now();
    session.peer.end_of_input();
    let _ = tokio::time::timeout(LAST_ANSWERS, async { while session.answers.join_next().await.is_some() {} }).await;
    // The calls' tasks go on, to pass this to the daemon.
    session.calls.iter().for_each(|(_, cancel)| cancel.cancel());
    Ok(ended)
}

impl Session {
    fn take_line(&mut self, line: Line) -> Result<()> {
        while self.answers.try_join_next().is_some() {}
        self.calls.retain(|(_, cancel)| !cancel.is_cancelled());
        let refusal = |id, detail| Message::Invalid { id, error: errors::invalid_request(detail) };
        let (messages, is_batch) = match line {
            Line::One(message) => (vec![message], false),
            Line::Batch(messages) if self.handshake.takes_batches() => (messages, true),
            Line::Batch(_) => (vec![refusal(None, "this version has no batches; send one message a line")], false),
        };
        let mut answers = Vec::new();
        for message in messages {
            answers.extend(self.take(match message {
                Message::Request(Request { id, method, .. }) if is_batch && method == "initialize" => {
                    refusal(Some(id), "`initialize` cannot be in a batch")
                }
                message => message,
            })?);
        }
        let peer = self.peer.clone();
        // A client may write on before it reads, so the reading of its input never waits for this.
        self.answers.spawn(async move {
            let mut responses = Vec::new();
            for answer in answers {
                match answer {
                    Answer::Ready(response) => responses.push(response),
                    Answer::Running(call) => responses.extend(call.await.ok().flatten()),
                }
            }
            match responses.first() {
                Some(_) if is_batch => peer.send(&responses.into()).await,
                Some(response) => peer.send(response).await,
                None => {}
            }
        });
        Ok(())
    }

    fn take(&mut self, message: Message) -> Result<Option<Answer>> {
        let (id, error) = match message {
            Message::Request(request) => match (request.id.clone(), self.dispatch(request)) {
                (_, Ok(answer)) => return Ok(Some(answer)),
                (id, Err(error)) => (Some(id), error),
            },
            Message::Invalid { id, error } => (id.or_else(|| self.handshake.unknown_id()), error),
            Message::Cancelled(id) => {
                self.calls.iter().filter(|(own, _)| *own == id).for_each(|(_, cancel)| cancel.cancel());
                return Ok(None);
            }
            Message::Response { .. } if matches!(self.handshake, Handshake::Open) => {
                bail!("the client did not open an MCP session: it began with a response")
            }
            Message::Response { id, result } => {
                self.peer.settle(&id, result);
                return Ok(None);
            }
        };
        Ok(Some(Answer::Ready(peer::response(id, Err(error)))))
    }

    /// Fails with the error that refuses the request.
    fn dispatch(&mut self, mut request: Request) -> Result<Answer, Value> {
        let id = request.id.clone();
        let ready = |result| Ok(Answer::Ready(peer::response(Some(id), Ok(result))));
        // The model wrote these, so it is the one to be told.
        let bad_arguments = request.unreadable.remove("arguments");
        if let Some((key, cause)) = request.unreadable.first_key_value() {
            return Err(errors::invalid_params(&format!("{}: {cause}", text::shorten(key, 64))));
        }
        if request.method == "initialize"
            && let Some(result) = self.handshake.initialize(&request.params, &self.instructions)
        {
            return ready(result);
        }
        if request.method == "ping" && matches!(self.handshake, Handshake::Open) {
            return ready(json!({}));
        }
        let terms = self.handshake.terms(&request)?;
        let is_initialized = terms.has_initialize() && matches!(self.handshake, Handshake::Initialized(_));
        match request.method.as_str() {
            "ping" if is_initialized => ready(json!({})),
            "server/discover" => ready(handshake::discovery(&self.instructions)),
            "tools/list" => ready(terms.list(&self.server.offer().describe(Format::Mcp))),
            "tools/call" => {
                let params = Params::parse(request.params).map_err(|detail| errors::invalid_call(&detail))?;
                self.server
                    .offer()
                    .check_name(&params.name)
                    .map_err(|unknown| errors::invalid_params(&unknown.message))?;
                if let Some(cause) = bad_arguments {
                    return ready(server::failure(terms, &Error::invalid(format!("arguments: {cause}")).into()));
                }
                let call = Call { params, terms, peer: self.peer.clone(), cancel: CancellationToken::new() };
                Ok(self.start(request.id, call))
            }
            method => Err(errors::unknown_method(method)),
        }
    }

    fn start(&mut self, id: Value, call: Call) -> Answer {
        self.calls.push((id.clone(), call.cancel.clone()));
        let server = self.server.clone();
        Answer::Running(tokio::spawn(async move {
            let result = server.answer(&call).await;
            let is_wanted = !call.cancel.is_cancelled();
            call.cancel.cancel();
            is_wanted.then(|| peer::response(Some(id), Ok(result)))
        }))
    }
}
