//! Reads the JSON of a streamed reply leniently, since servers leave fields out and send texts in pieces.

use serde_json::{Value, json};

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
