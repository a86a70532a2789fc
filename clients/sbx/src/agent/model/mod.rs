//! The model: sends it the conversation, reads its reply as it comes, and tries again when that fails.

mod base_url;
mod chat;
mod content;
mod endpoint;
mod http;
mod json;
mod messages;
mod remedy;
mod reply;
mod resolver;
mod responses;
mod truncation;

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use anyhow::{Result, bail};
use sandboxd_protocol::text;
use sandboxd_protocol::tools::{Format, Offer};
use serde_json::{Value, json};

pub use self::endpoint::{Endpoint, EndpointArgs};
use self::http::{Events, Http};
use self::reply::Failure;
pub use self::reply::{Reply, Stop, ToolCall};
use self::truncation::Truncation;
use super::api::Api;
use super::history::History;
use super::report::{Event, Report};

/// The first pause before a retry, and the longest that doubling makes it.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(8));
/// A server that asks for a longer pause is out of quota, which the person should hear of now.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
/// A server that cannot be reached at all is more often a wrong address than a passing fault.
const RETRIES_IF_UNREACHABLE: u32 = 2;
/// In characters, of why a request failed.
const LONGEST_CAUSE: usize = 1200;

pub struct Model {
    endpoint: Endpoint,
    http: Http,
    tools: Vec<Value>,
    /// For a server that the user names. The providers' own refuse a prompt that does not fit.
    truncation: Option<Truncation>,
}

impl Model {
    pub fn new(endpoint: Endpoint, offer: &Offer) -> Result<Self> {
        let format = match endpoint.api {
            Api::Messages => Format::Anthropic,
            Api::Chat | Api::Responses => Format::Openai,
        };
        let mut tools = offer.describe(format);
        if endpoint.api == Api::Responses {
            tools = tools.into_iter().map(responses::tool).collect();
        }
        let truncation = (!endpoint.is_providers_own).then(|| Truncation::new(&tools));
        Ok(Self { http: Http::new(&endpoint)?, tools, truncation, endpoint })
    }

    /// The next reply. Nothing of an attempt that failed is kept, so no call of a cut stream runs.
    pub async fn reply(&mut self, history: &History, report: &Report) -> Result<Reply> {
        let mut body = match self.endpoint.api {
            Api::Messages => messages::request(history),
            Api::Chat => chat::request(history),
            Api::Responses => responses::request(history),
        };
        body.extend([("model".to_owned(), json!(self.endpoint.model)), ("tools".to_owned(), json!(self.tools))]);
        body.extend(self.endpoint.extra_body.clone());
        body.retain(|_, value| !value.is_null());
        let body = serde_json::to_string(&body)?;
        let mut attempt = 0;
        loop {
            let (cause, asked_pause, retries) = match self.read(self.http.post(body.clone()), report).await {
                Ok(reply) => {
                    if let Some(message) = &self.truncation.as_mut().and_then(|it| it.check(history, reply.usage)) {
                        report.event(&Event::Notice { message });
                    }
                    return Ok(reply);
                }
                Err(Failure::Blocked(reason)) => {
                    report.event(&Event::Notice { message: &self.endpoint.without_key(&reason) });
                    let (message, usage) = Default::default();
                    return Ok(Reply { message, calls: Vec::new(), stop: Stop::Refused, usage });
                }
                Err(Failure::Unreachable(cause)) => (cause, None, RETRIES_IF_UNREACHABLE),
                Err(Failure::Transient(cause, pause)) => (cause, pause, u32::MAX),
                Err(Failure::Permanent(cause)) => (cause, None, 0),
            };
            let cause = text::shorten(&self.endpoint.without_key(&cause), LONGEST_CAUSE).into_owned();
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
            Api::Messages => messages::read(events, report).await,
            Api::Chat => chat::read(events, report).await,
            Api::Responses => responses::read(events, report).await,
        }
    }
}

/// Doubles with each attempt, less up to a quarter at random so that many clients do not come back together.
fn backoff(attempt: u32) -> Duration {
    let pause = BACKOFF.0.saturating_mul(2u32.saturating_pow(attempt)).min(BACKOFF.1);
    pause - pause * (RandomState::new().hash_one(attempt) % 250) as u32 / 1000
}
