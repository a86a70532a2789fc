//! JSON-RPC 2.0 envelopes, one to a line.

use std::io;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::connection::Event;
use crate::error::WantedSecrets;
use crate::{Error, ErrorKind, Result, text};

const PARSE_ERROR: i32 = -32700;
pub const INVALID_REQUEST: i32 = -32600;
pub const METHOD_NOT_FOUND: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
const SERVER_ERROR: i32 = -32000;

/// A request whose parameters are not parsed yet. Without an id it gets no answer. Null is an id.
#[derive(Debug)]
pub struct Request {
    pub id: Option<Value>,
    pub method: String,
    pub params: String,
}

impl Request {
    /// Parses a line, or returns the line that answers it.
    pub fn parse(line: &[u8]) -> Result<Self, Vec<u8>> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Envelope<'a> {
            jsonrpc: Option<String>,
            #[serde(borrow, default, deserialize_with = "present")]
            id: Option<&'a RawValue>,
            method: String,
            #[serde(borrow)]
            params: Option<&'a RawValue>,
        }
        #[derive(Deserialize)]
        struct IdOnly<'a> {
            #[serde(borrow)]
            id: &'a RawValue,
        }
        let plain_id = |id: &RawValue| {
            let id = Some(id.get()).filter(|id| id.len() <= 256).and_then(|id| serde_json::from_str::<Value>(id).ok());
            id.filter(|id| id.is_string() || id.is_number() || id.is_null())
        };
        let refuse = |code, message: String| {
            let id = serde_json::from_slice::<IdOnly<'_>>(line).ok().and_then(|request| plain_id(request.id));
            error_line(&id.unwrap_or_default(), Some(code), &Error::invalid(message))
        };
        let whole = serde_json::from_slice::<&RawValue>(line)
            .map_err(|cause| refuse(PARSE_ERROR, format!("the line is not JSON: {cause}; send one request a line")))?;
        if !whole.get().starts_with('{') {
            return Err(refuse(
                INVALID_REQUEST,
                "a request is a JSON object; send each on a line of its own".to_owned(),
            ));
        }
        let envelope: Envelope<'_> = serde_json::from_str(whole.get()).map_err(|cause| {
            refuse(INVALID_REQUEST, format!("not a request: {}", text::suggest_known(&cause.to_string())))
        })?;
        if envelope.jsonrpc.is_some_and(|version| version != "2.0") {
            return Err(refuse(INVALID_REQUEST, "`jsonrpc` must be \"2.0\"".to_owned()));
        }
        let bad_id = || refuse(INVALID_REQUEST, "an `id` is a number, a short string or null".to_owned());
        Ok(Self {
            id: envelope.id.map(|id| plain_id(id).ok_or_else(bad_id)).transpose()?,
            method: envelope.method,
            params: envelope.params.map(RawValue::get).filter(|params| *params != "[]").unwrap_or("{}").to_owned(),
        })
    }
}

/// Keeps a null, which `Option` would take for a key that is left out.
fn present<'a, D: Deserializer<'a>>(value: D) -> Result<Option<&'a RawValue>, D::Error> {
    Deserialize::deserialize(value).map(Some)
}

/// What a client receives.
#[derive(Debug)]
pub enum Incoming {
    /// An answer. Its id is null if the daemon refused the line or the whole connection.
    Response(Value, Result<Box<RawValue>>),
    Event(Box<Event>),
    /// A notification from a newer daemon.
    Unknown,
}

impl Incoming {
    pub fn parse(line: &[u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Envelope {
            #[serde(default)]
            id: Value,
            result: Option<Box<RawValue>>,
            error: Option<WireError>,
        }
        let Envelope { id, result, error } = serde_json::from_slice(line)?;
        Ok(match (result, error) {
            (_, Some(WireError { message, data: Data { kind, errno, approval_id, secrets, image }, .. })) => {
                Self::Response(id, Err(Error { kind, message, errno, approval_id, secrets, image }))
            }
            (Some(result), None) => Self::Response(id, Ok(result)),
            (None, None) => serde_json::from_slice(line).map_or(Self::Unknown, Self::Event),
        })
    }
}

#[derive(Serialize, Deserialize)]
struct WireError {
    code: i32,
    message: String,
    data: Data,
}

#[derive(Serialize, Deserialize)]
struct Data {
    kind: ErrorKind,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    errno: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    approval_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    secrets: Option<Box<WantedSecrets>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    image: Option<Box<str>>,
}

pub fn request_line(id: u64, method: &str, params: &impl Serialize) -> Vec<u8> {
    #[derive(Serialize)]
    struct Body<'a, T> {
        id: u64,
        method: &'a str,
        params: T,
    }
    line(&Body { id, method, params })
}

pub fn result_line(id: &Value, result: &impl Serialize) -> Vec<u8> {
    line(&Success { id, result })
}

/// As [`result_line`], for a result that is too large to hold twice.
pub fn write_result_line(writer: impl io::Write, id: &Value, result: &impl Serialize) -> io::Result<()> {
    write_line(writer, &Success { id, result })
}

#[derive(Serialize)]
struct Success<'a, T> {
    id: &'a Value,
    result: T,
}

/// With no `code`, it follows from the error's kind.
pub fn error_line(id: &Value, code: Option<i32>, error: &Error) -> Vec<u8> {
    #[derive(Serialize)]
    struct Body<'a> {
        id: &'a Value,
        error: WireError,
    }
    let Error { kind, message, errno, approval_id, secrets, image } = error.clone();
    let code = code.unwrap_or(if kind == ErrorKind::InvalidParams { INVALID_PARAMS } else { SERVER_ERROR });
    line(&Body { id, error: WireError { code, message, data: Data { kind, errno, approval_id, secrets, image } } })
}

pub fn event_line(event: &Event) -> Vec<u8> {
    line(event)
}

fn line(body: &impl Serialize) -> Vec<u8> {
    let mut line = Vec::with_capacity(128);
    write_line(&mut line, body).expect("wire types have only string keys");
    line
}

fn write_line(mut writer: impl io::Write, body: &impl Serialize) -> io::Result<()> {
    #[derive(Serialize)]
    struct Message<T> {
        jsonrpc: &'static str,
        #[serde(flatten)]
        body: T,
    }
    serde_json::to_writer(&mut writer, &Message { jsonrpc: "2.0", body })?;
    writer.write_all(b"\n")
}
