//! The model: sends it the conversation, reads its reply as it comes, and tries again when that fails.

mod anthropic;
mod endpoint;
mod http;
mod openai;

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use anyhow::{Result, bail};
use sandboxd_protocol::tools::{self, Format, ListTools};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::endpoint::{Endpoint, EndpointArgs};
use self::http::{Events, Http};
use super::history::History;
use super::report::{Event, Report};

/// The first pause before a retry, and the longest that doubling makes it.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(8));
/// A server that asks for a longer pause is out of quota, which the person should hear of now.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
/// A server that cannot be reached at all is more often a wrong address than a passing fault.
const RETRIES_IF_UNREACHABLE: u32 = 2;

/// A wire format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    /// Messages.
    Anthropic,
    /// Chat Completions.
    Openai,
}

pub struct Model {
    endpoint: Endpoint,
    http: Http,
    tools: Vec<Value>,
}

pub struct Reply {
    /// The assistant's message, to be sent back as it is.
    pub message: Value,
    pub calls: Vec<ToolCall>,
    pub stop: Stop,
    pub usage: Usage,
}

pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// Or why they are not a JSON object.
    pub arguments: Result<Value, String>,
}

/// Why the model stopped.
pub enum Stop {
    /// It has said all, or wants the results of its calls.
    Complete,
    /// It wants its reply sent back, to go on from.
    Paused,
    TokenLimit,
    ContextFull,
    Refused,
    Unknown(String),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Those read from a cache included.
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
}

/// Why one attempt failed.
enum Failure {
    Unreachable(String),
    /// Another attempt may succeed, after the pause that the server asks for.
    Passing(String, Option<Duration>),
    Lasting(String),
}

impl Model {
    pub fn new(endpoint: Endpoint) -> Result<Self> {
        let format = match endpoint.api {
            Api::Anthropic => Format::Anthropic,
            Api::Openai => Format::Openai,
        };
        Ok(Self { http: Http::new(&endpoint)?, tools: tools::list(&ListTools { format }).tools, endpoint })
    }

    /// The next reply. Nothing of an attempt that failed is kept, so no call of a cut stream runs.
    pub async fn reply(&self, history: &History, report: &Report) -> Result<Reply> {
        let mut body = match self.endpoint.api {
            Api::Anthropic => anthropic::request(history),
            Api::Openai => openai::request(history),
        };
        body.extend([("model".to_owned(), json!(self.endpoint.model)), ("tools".to_owned(), json!(self.tools))]);
        body.extend(self.endpoint.extra_body.clone());
        body.retain(|_, value| !value.is_null());
        let body = serde_json::to_string(&body)?;
        let mut attempt = 0;
        loop {
            let (cause, asked_pause, retries) = match self.read(self.http.post(body.clone()), report).await {
                Ok(reply) => return Ok(reply),
                Err(Failure::Unreachable(cause)) => (cause, None, RETRIES_IF_UNREACHABLE),
                Err(Failure::Passing(cause, pause)) => (cause, pause, u32::MAX),
                Err(Failure::Lasting(cause)) => (cause, None, 0),
            };
            let cause = self.endpoint.without_key(&cause);
            let pause = asked_pause.unwrap_or_else(|| backoff(attempt));
            if attempt >= retries.min(self.endpoint.max_retries) {
                bail!(cause);
            } else if pause > LONGEST_RETRY_AFTER {
                bail!("{cause}; it asks for a pause of {} s", pause.as_secs());
            }
            attempt += 1;
            report.event(&Event::Retry { attempt, wait_ms: pause.as_millis() as u64, cause: &cause });
            tokio::time::sleep(pause).await;
        }
    }

    async fn read(&self, events: Events, report: &Report) -> Result<Reply, Failure> {
        match self.endpoint.api {
            Api::Anthropic => anthropic::read(events, report).await,
            Api::Openai => openai::read(events, report).await,
        }
    }
}

impl Usage {
    pub fn add(&mut self, more: Self) {
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.cached_tokens = self.cached_tokens.saturating_add(more.cached_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
    }
}

impl Failure {
    fn broken(cause: impl std::fmt::Display) -> Self {
        Self::Passing(format!("the model's reply broke off: {cause}"), None)
    }
}

/// Doubles with each attempt, less up to a quarter at random so that many clients do not come back together.
fn backoff(attempt: u32) -> Duration {
    let pause = BACKOFF.0.saturating_mul(2u32.saturating_pow(attempt)).min(BACKOFF.1);
    pause - pause * (RandomState::new().hash_one(attempt) % 250) as u32 / 1000
}

/// The arguments of a call. If they are no JSON object, also an object that holds their text, to replay in their place:
/// servers refuse a conversation with any other kind of arguments in it.
fn parse_arguments(text: &str) -> Result<Value, (String, Value)> {
    let cause = match serde_json::from_str(if text.trim().is_empty() { "{}" } else { text }) {
        Ok(arguments @ Value::Object(_)) => return Ok(arguments),
        Ok(_) => "the arguments must be a JSON object".to_owned(),
        Err(cause) => format!("the arguments are not valid JSON: {cause}"),
    };
    Err((cause, json!({ "invalid_json": text })))
}

/// Adds to a text that a stream sends in pieces.
fn append(whole: &mut Value, piece: &str) {
    match whole {
        Value::String(whole) => whole.push_str(piece),
        _ => *whole = piece.into(),
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}
