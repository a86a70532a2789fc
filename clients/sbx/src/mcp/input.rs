//! Reads the client's messages: JSON-RPC, one to a line.

use serde::de::{Deserializer as _, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Stdin};

/// Far more than a model writes in one call.
const MAX_LINE: u64 = 16 << 20;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub enum Message {
    Request(Request),
    /// The client no longer wants an answer to the request with this id.
    Cancelled(Value),
    /// The client's answer to a request of ours. An error has no result.
    Response {
        id: Value,
        result: Option<Value>,
    },
    /// JSON that is no message, or a request that is too long.
    Invalid {
        id: Option<Value>,
    },
}

pub struct Request {
    pub id: Value,
    pub method: String,
    /// An object, or null.
    pub params: Value,
}

pub struct Input(BufReader<Stdin>);

impl Input {
    pub fn stdin() -> Self {
        Self(BufReader::new(tokio::io::stdin()))
    }

    /// `None` when the input ends. Lines that are not JSON are skipped, as are notifications that ask for nothing.
    pub async fn next(&mut self) -> Option<Message> {
        loop {
            let line = self.piece().await?;
            let is_cut = line.len() as u64 == MAX_LINE && !line.ends_with(b"\n");
            let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line);
            if is_cut {
                while !self.piece().await?.ends_with(b"\n") {}
                if let Some(message) = too_long(line) {
                    return Some(message);
                }
            } else if let Some(message) = serde_json::from_slice(line).ok().and_then(classify) {
                return Some(message);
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

fn classify(message: Value) -> Option<Message> {
    let invalid = Some(Message::Invalid { id: None });
    let Value::Object(mut message) = message else { return invalid };
    let [version, id, method, params, result, error] =
        ["jsonrpc", "id", "method", "params", "result", "error"].map(|key| message.remove(key));
    let params = params.unwrap_or_default();
    let is_well_formed = version.is_some_and(|version| version == "2.0")
        && [&params, &params["_meta"]].iter().all(|part| part.is_object() || part.is_null());
    match (id, method, result, error) {
        (None, Some(Value::String(method)), ..) if method != "notifications/cancelled" => None,
        _ if !is_well_formed => invalid,
        (None, Some(Value::String(_)), None, None) => Some(Message::Cancelled(params["requestId"].clone())),
        (Some(id), Some(Value::String(method)), None, None) if is_id(&id) => {
            Some(Message::Request(Request { id, method, params }))
        }
        (Some(id), None, result @ Some(_), None) if is_id(&id) => Some(Message::Response { id, result }),
        (id, None, None, Some(_)) => id.filter(is_id).map(|id| Message::Response { id, result: None }),
        _ => invalid,
    }
}

/// Whether this can be the id of a request, or a progress token.
pub fn is_id(value: &Value) -> bool {
    value.is_i64() || value.is_string()
}

/// Fails the exchange that a line belongs to, if the start of the line says which that is.
fn too_long(start: &[u8]) -> Option<Message> {
    let mut members = Map::new();
    // It fails where the line was cut.
    let _ = serde_json::Deserializer::from_slice(start).deserialize_map(Outline(&mut members));
    let id = members.remove("id").filter(is_id)?;
    if members.contains_key("method") {
        return Some(Message::Invalid { id: Some(id) });
    }
    (members.contains_key("result") || members.contains_key("error")).then_some(Message::Response { id, result: None })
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
