//! Reads the client's messages: JSON-RPC, one message or batch to a line.

use std::collections::BTreeMap;

use serde::de::{Deserializer as _, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Stdin};

use super::errors;

/// Far more than a model writes in one call.
const MAX_LINE: u64 = 16 << 20;
/// The answers to a batch are held until its last one is there.
const MAX_BATCH: usize = 256;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// An object whose values are not parsed yet, so that one which cannot be does not hide the others.
type Members<'a> = BTreeMap<String, &'a RawValue>;

pub enum Line {
    One(Message),
    Batch(Vec<Message>),
}

pub enum Message {
    Request(Request),
    /// The client no longer wants an answer to the request with this id.
    Cancelled(Value),
    /// The client's answer to a request of ours. An error has no result.
    Response {
        id: Value,
        result: Option<Value>,
    },
    /// What is no message, and the error that refuses it.
    Invalid {
        id: Option<Value>,
        error: Value,
    },
}

pub struct Request {
    pub id: Value,
    pub method: String,
    /// An object, or null. It lacks the members that are unreadable.
    pub params: Value,
    /// Why each of those is, by its key. JSON's grammar allows more than can be held, such as `"\ud83d"` and `1e999`.
    pub unreadable: BTreeMap<String, String>,
}

pub struct Input(BufReader<Stdin>);

impl Input {
    pub fn stdin() -> Self {
        Self(BufReader::new(tokio::io::stdin()))
    }

    /// `None` when the input ends. Blank lines are skipped, as are notifications that ask for nothing.
    pub async fn next(&mut self) -> Option<Line> {
        loop {
            let line = self.piece().await?;
            let is_cut = line.len() as u64 == MAX_LINE && !line.ends_with(b"\n");
            let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line);
            if is_cut {
                while self.piece().await.is_some_and(|rest| !rest.ends_with(b"\n")) {}
                return Some(Line::One(refuse_unread(line, &format!("a line is at most {MAX_LINE} bytes"))));
            } else if let Some(line) = parse(line.trim_ascii()) {
                return Some(line);
            }
        }
    }

    /// The rest of the line, or as much of it as fits.
    async fn piece(&mut self) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        let length = (&mut self.0).take(MAX_LINE).read_until(b'\n', &mut bytes).await.ok()?;
        (length > 0).then_some(bytes)
    }
}

/// Whether this can be the id of a request, or a progress token.
pub fn is_id(value: &Value) -> bool {
    value.is_i64() || value.is_u64() || value.is_string()
}

fn parse(line: &[u8]) -> Option<Line> {
    let json = match serde_json::from_slice::<&RawValue>(line) {
        Ok(json) => json,
        Err(_) if line.is_empty() => return None,
        Err(cause) => return Some(Line::One(Message::Invalid { id: None, error: errors::not_json(&cause) })),
    };
    match serde_json::from_str::<Vec<&RawValue>>(json.get()) {
        Ok(batch) if (1..=MAX_BATCH).contains(&batch.len()) => {
            Some(Line::Batch(batch.into_iter().filter_map(classify).collect()))
        }
        Ok(_) => Some(Line::One(invalid(None, &format!("a batch has from 1 to {MAX_BATCH} messages")))),
        Err(_) => classify(json).map(Line::One),
    }
}

fn classify(message: &RawValue) -> Option<Message> {
    let Ok(mut members) = serde_json::from_str::<Members<'_>>(message.get()) else {
        return Some(refuse_unread(message.get().as_bytes(), "a message is an object whose keys are text"));
    };
    let params = members.remove("params").map_or(Some(Default::default()), parameters);
    let [version, id, method, result, error] = ["jsonrpc", "id", "method", "result", "error"]
        .map(|key| members.get(key).map(|value| serde_json::from_str::<Value>(value.get()).unwrap_or_default()));
    if method.is_none() && (result.is_some() || error.is_some()) {
        // A response is never answered, or two peers could refuse each other's refusals for ever.
        return id.filter(is_id).map(|id| Message::Response { id, result: result.filter(|_| error.is_none()) });
    }
    let is_json_rpc = version.is_some_and(|version| version == "2.0");
    Some(match (id, method, params) {
        (None, Some(Value::String(method)), params) => {
            let (params, _) = params.filter(|_| is_json_rpc && method == "notifications/cancelled")?;
            Message::Cancelled(params["requestId"].clone())
        }
        (id, ..) if !is_json_rpc => invalid(id, "`jsonrpc` must be \"2.0\""),
        (Some(id), ..) if !is_id(&id) => invalid(Some(id), "`id` must be a string or an integer"),
        (id, _, None) => invalid(id, "`params` and its `_meta` must be objects whose keys are text"),
        (Some(id), Some(Value::String(method)), Some((params, unreadable))) if result.is_none() && error.is_none() => {
            Message::Request(Request { id, method, params, unreadable })
        }
        (id, ..) => invalid(id, "a request has a `method`, which is text, and no `result` or `error`"),
    })
}

/// As [`Request::params`] and [`Request::unreadable`].
fn parameters(params: &RawValue) -> Option<(Value, BTreeMap<String, String>)> {
    let (mut read, mut unreadable) = (Value::Null, BTreeMap::new());
    if let Some(members) = serde_json::from_str::<Option<Members<'_>>>(params.get()).ok()? {
        read = Map::new().into();
        for (key, value) in members {
            match serde_json::from_str(value.get()) {
                Ok(value) => read[key] = value,
                Err(cause) => drop(unreadable.insert(key, explain(&cause))),
            }
        }
    }
    (read["_meta"].is_object() || read["_meta"].is_null()).then_some((read, unreadable))
}

/// The escapes have passed the grammar, so what is wrong with one is that it is no character.
fn explain(cause: &serde_json::Error) -> String {
    if cause.to_string().contains("escape") {
        let column = cause.column();
        format!("the `\\u` escape near byte {column} is half of a surrogate pair; send the whole character or none")
    } else {
        cause.to_string()
    }
}

fn invalid(id: Option<Value>, detail: &str) -> Message {
    Message::Invalid { id: id.filter(|id| id.is_string() || id.is_number()), error: errors::invalid_request(detail) }
}

/// Fails the exchange that a message belongs to, if the part of it that can be read says which that is.
fn refuse_unread(start: &[u8], detail: &str) -> Message {
    let mut members = Map::new();
    // It fails where the message can be read no further.
    let _ = serde_json::Deserializer::from_slice(start).deserialize_map(Outline(&mut members));
    match members.remove("id") {
        Some(id) if members.contains_key("result") || members.contains_key("error") => {
            Message::Response { id, result: None }
        }
        id => invalid(id.filter(|_| members.contains_key("method")), detail),
    }
}

/// Collects an object's keys, and of its values only the id.
struct Outline<'a>(&'a mut Map<String, Value>);

impl<'de> Visitor<'de> for Outline<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("a message")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let mut id = None;
        while let Some(key) = object.next_key::<String>()? {
            // Only a further key shows that the cut did not shorten the id.
            self.0.extend(id.take().map(|id| ("id".to_owned(), id)));
            if key == "id" {
                id = Some(object.next_value()?);
            } else {
                self.0.insert(key, Value::Null);
                object.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}
