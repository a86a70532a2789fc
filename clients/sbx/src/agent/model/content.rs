//! The `content` of a Chat Completions reply, which a server streams as text, as lists of parts, or as both in turn.

use serde_json::{Value, json};

use super::json::{append, text};
use crate::agent::report::{Event, Report};

/// The fields in which a part has its text, or further parts.
const BODIES: [&str; 4] = ["text", "refusal", "thinking", "summary"];

#[derive(Default)]
pub struct Content {
    parts: Vec<Value>,
}

impl Content {
    pub fn add(&mut self, piece: &Value, report: &Report) {
        match piece {
            Value::Array(pieces) => pieces.iter().for_each(|piece| self.add(piece, report)),
            Value::String(text) => self.add(&json!({ "type": "text", "text": text }), report),
            Value::Object(_) => {
                let is_thought = ["thinking", "reasoning"].contains(&text(&piece["type"]));
                let text = &text_in(piece);
                report.event(&if is_thought { Event::Thinking { text } } else { Event::Text { text } });
                merge(&mut self.parts, piece);
            }
            _ => {}
        }
    }

    pub fn has_refusal(&self) -> bool {
        self.parts.iter().any(|part| part["type"] == "refusal")
    }

    /// To be sent back. Text alone is a string, which every server takes. Null if nothing came.
    pub fn finish(mut self) -> Value {
        let is_text = |part: &Value| part["type"] == "text";
        if self.parts.iter().all(is_text) {
            return self.parts.pop().map_or(Value::Null, |part| text(&part["text"]).into());
        }
        self.parts.retain(|part| !is_text(part) || part["text"] != "");
        self.parts.into()
    }
}

fn text_in(value: &Value) -> String {
    match value {
        Value::Array(parts) => parts.iter().map(text_in).collect(),
        Value::Object(_) => BODIES.iter().map(|field| text_in(&value[field])).collect(),
        _ => text(value).to_owned(),
    }
}

/// A piece goes on from the last part if that is of its type. One without text, such as an image, is a part of its own.
fn merge(parts: &mut Vec<Value>, piece: &Value) {
    let goes_on = |last: &&mut Value| last["type"] == piece["type"] && BODIES.iter().any(|it| last.get(it).is_some());
    let (Some(last), Some(fields)) = (parts.last_mut().filter(goes_on), piece.as_object()) else {
        return parts.push(piece.clone());
    };
    for (field, value) in fields {
        match (&mut last[field], value) {
            (_, Value::Null) => {}
            (Value::Array(whole), Value::Array(more)) => more.iter().for_each(|piece| merge(whole, piece)),
            (whole, Value::String(more)) if BODIES.contains(&field.as_str()) => append(whole, more),
            (whole, _) => *whole = value.clone(),
        }
    }
}
