//! The wire format of OpenAI's Responses API.
//!
//! The server is told to store nothing, so each request has the whole conversation. A reply is saved as its list of
//! items, which go back as they came: with their ids, each message's `phase`, and the reasoning in encrypted form.

use serde_json::{Map, Value, json};

use super::http::Events;
use super::json::{call_id, count, function_call, text};
use super::remedy;
use super::reply::{Failure, Reply, Stop};
use crate::agent::history::{Entry, History};
use crate::agent::report::{Event, Report};
use crate::agent::usage::Usage;

/// A tool, from its form for Chat Completions.
pub fn tool(mut tool: Value) -> Value {
    let mut function = tool["function"].take();
    function["type"] = json!("function");
    // Otherwise the server makes the schema strict where it can, and the model must then fill every optional parameter.
    function["strict"] = json!(false);
    function
}

pub fn request(history: &History) -> Map<String, Value> {
    let input = history.entries().iter().flat_map(|entry| match entry {
        Entry::User { text } => vec![json!({ "type": "message", "role": "user", "content": text })],
        Entry::Assistant { message, .. } => message.as_array().cloned().unwrap_or_default(),
        Entry::Result { id, content, .. } => {
            vec![json!({ "type": "function_call_output", "call_id": id, "output": content })]
        }
    });
    let fields = [
        ("instructions", json!(history.system())),
        ("input", input.collect()),
        ("store", json!(false)),
        // OpenAI sends it unasked, but other servers may not.
        ("include", json!(["reasoning.encrypted_content"])),
        ("stream", json!(true)),
    ];
    fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

pub async fn read(mut events: Events, report: &Report) -> Result<Reply, Failure> {
    let (mut items, mut said, mut thought) = (Vec::new(), Paragraphs::default(), Paragraphs::default());
    let mut last = loop {
        let data = events.next().await?.filter(|data| data != "[DONE]");
        let data = data.ok_or_else(|| Failure::broken("the stream ended early"))?;
        let mut event: Value = serde_json::from_str(&data).map_err(Failure::broken)?;
        match text(&event["type"]) {
            "response.output_text.delta" | "response.refusal.delta" => {
                report.event(&Event::Text { text: &said.add(&event) });
            }
            "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" => {
                report.event(&Event::Thinking { text: &thought.add(&event) });
            }
            // When an item is announced, its encrypted content may not be whole yet.
            "response.output_item.done" => items.push(event["item"].take()),
            "response.completed" | "response.incomplete" => break event,
            "response.failed" => return Err(failure(&event["response"]["error"])),
            // The specification has the error's fields in the event, and servers also nest them.
            _ if event["error"].is_object() => return Err(failure(&event["error"])),
            "error" => return Err(failure(&event)),
            _ => {}
        }
    };
    let (stop, response) = (stop(&last), &mut last["response"]);
    // Servers may leave out either copy of the items, and one that was cut off may have no event of its own.
    if let Some(output) = response.get_mut("output").and_then(Value::as_array_mut).filter(|it| it.len() > items.len()) {
        items = std::mem::take(output);
    }
    items.retain(Value::is_object);
    if said.last.is_none() {
        let texts = parts(&items).map(|part| text(part.get("text").unwrap_or(&part["refusal"])));
        report.event(&Event::Text { text: &Vec::from_iter(texts).join("\n") });
    }
    Ok(finish(items, stop, &response["usage"]))
}

/// Puts a line end between the streamed texts of two items or parts, which have none of their own.
#[derive(Default)]
struct Paragraphs {
    /// Where the last piece belonged, and whether it ended its line.
    last: Option<([u64; 2], bool)>,
}

impl Paragraphs {
    fn add(&mut self, event: &Value) -> String {
        let (place, piece) = (["output_index", "summary_index"].map(|key| count(&event[key])), text(&event["delta"]));
        if piece.is_empty() {
            return String::new();
        }
        match self.last.replace((place, piece.ends_with('\n'))) {
            Some((last, false)) if last != place => format!("\n{piece}"),
            _ => piece.to_owned(),
        }
    }
}

fn stop(event: &Value) -> Stop {
    let response = &event["response"];
    match text(&response["incomplete_details"]["reason"]) {
        "max_output_tokens" => Stop::TokenLimit,
        "content_filter" => Stop::Refused,
        "" if event["type"] == "response.completed" && response["status"] != "incomplete" => Stop::Complete,
        "" => Stop::Unknown("incomplete".to_owned()),
        other => Stop::Unknown(other.to_owned()),
    }
}

fn failure(error: &Value) -> Failure {
    let code = text(&error["code"]);
    if code.contains("policy") || code == "content_filter" {
        return Failure::Blocked(text(&error["message"]).to_owned());
    }
    let is_passing = ["server", "rate_limit", "timeout", "overloaded"].iter().any(|word| code.contains(word));
    let otherwise = if is_passing || code.is_empty() && error["type"] != "invalid_request_error" {
        Failure::transient
    } else {
        Failure::Permanent
    };
    remedy::for_stream(&error.to_string(), otherwise)
}

fn finish(mut items: Vec<Value>, stop: Stop, usage: &Value) -> Reply {
    // Servers refuse reasoning that is only the id of something which they have not stored, or that led to nothing.
    let is_reasoning = |item: &Value| item["type"] == "reasoning";
    let has_content = |item: &Value| item["encrypted_content"].is_string() || item["content"].get(0).is_some();
    items.retain(|item| !is_reasoning(item) || has_content(item));
    items.truncate(items.iter().rposition(|item| !is_reasoning(item)).map_or(0, |last| last + 1));

    // A result names its call's `call_id`, and not the `id` of the item.
    let calls = items.iter_mut().filter(|item| item["type"] == "function_call");
    let calls = calls.map(|call| function_call(call_id(&mut call["call_id"]), call)).collect();
    let stop = match stop {
        _ if parts(&items).any(|part| part["type"] == "refusal") => Stop::Refused,
        // The model has said what it is about to do, and has not answered yet.
        Stop::Complete if items.last().is_some_and(|last| last["phase"] == "commentary") => Stop::Paused,
        other => other,
    };
    let cached = count(&usage["input_tokens_details"]["cached_tokens"]);
    let usage = Usage::new(count(&usage["input_tokens"]), cached, count(&usage["output_tokens"]));
    Reply { message: items.into(), calls, stop, usage }
}

/// The content of the messages.
fn parts(items: &[Value]) -> impl Iterator<Item = &Value> {
    items.iter().filter(|item| item["type"] == "message").filter_map(|item| item["content"].as_array()).flatten()
}
