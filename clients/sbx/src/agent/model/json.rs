//! Reads the JSON of a streamed reply leniently, since servers leave fields out and send texts in pieces.

use std::hash::{BuildHasher, RandomState};

use serde_json::{Value, json};

use super::reply::ToolCall;

/// The id that a call has in this field, or one that it is given there.
pub fn call_id(field: &mut Value) -> String {
    if text(field).is_empty() {
        *field = format!("call_{:016x}", RandomState::new().hash_one(())).into();
    }
    text(field).to_owned()
}

/// The call of an object with a `name` and `arguments`. The arguments are left as text that can be sent back.
pub fn function_call(id: String, function: &mut Value) -> ToolCall {
    let written = &mut function["arguments"];
    if written.is_object() {
        *written = written.to_string().into();
    } else if text(written).trim().is_empty() {
        *written = "{}".into();
    }
    let arguments = parse_arguments(text(written)).map_err(|(cause, substitute)| {
        *written = substitute.to_string().into();
        cause
    });
    ToolCall { id, name: text(&function["name"]).to_owned(), arguments }
}

/// The arguments of a call. If they are no JSON object, also an object that holds their text, to replay in their place:
/// servers refuse a conversation with any other kind of arguments in it.
pub fn parse_arguments(text: &str) -> Result<Value, (String, Value)> {
    let cause = match serde_json::from_str(if text.trim().is_empty() { "{}" } else { text }) {
        Ok(arguments @ Value::Object(_)) => return Ok(arguments),
        Ok(_) => "the arguments must be a JSON object".to_owned(),
        Err(cause) => format!("the arguments are not valid JSON: {cause}"),
    };
    Err((cause, json!({ "invalid_json": text })))
}

/// Adds to a text that a stream sends in pieces.
pub fn append(whole: &mut Value, piece: &str) {
    match whole {
        Value::String(whole) => whole.push_str(piece),
        _ => *whole = piece.into(),
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}
