//! The wire format of Anthropic's Messages API.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::http::Events;
use super::json::{append, count, parse_arguments, text};
use super::remedy;
use super::reply::{Failure, Reply, Stop, ToolCall};
use crate::agent::history::{Entry, History};
use crate::agent::report::{Event, Report};
use crate::agent::usage::Usage;

/// The API needs a limit on the reply. This is room for a large file, and every current model allows it.
const MAX_TOKENS: u32 = 16_384;

pub fn request(history: &History) -> Map<String, Value> {
    let mut messages: Vec<(&str, Vec<Value>)> = Vec::new();
    for entry in history.entries() {
        let (role, blocks) = match entry {
            Entry::User { text } => ("user", vec![json!({ "type": "text", "text": text })]),
            Entry::Assistant { message, .. } => {
                ("assistant", message["content"].as_array().cloned().unwrap_or_default())
            }
            Entry::Result { id, content, is_error } => (
                "user",
                vec![json!({ "type": "tool_result", "tool_use_id": id, "content": content, "is_error": is_error })],
            ),
        };
        // The results of one reply's calls must come in one message, and no message may be empty.
        match messages.last_mut() {
            Some((last, content)) if *last == role => content.extend(blocks),
            _ if blocks.is_empty() => {}
            _ => messages.push((role, blocks)),
        }
    }
    let messages = messages.into_iter().map(|(role, content)| json!({ "role": role, "content": content })).collect();
    let fields = [
        ("system", json!(history.system())),
        ("messages", messages),
        ("max_tokens", json!(MAX_TOKENS)),
        ("cache_control", json!({ "type": "ephemeral" })),
        ("stream", json!(true)),
    ];
    fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

/// A content block, and for a tool call the text of its input so far.
type Block = (Value, String);

pub async fn read(mut events: Events, report: &Report) -> Result<Reply, Failure> {
    let (mut blocks, mut usage, mut stop) = (BTreeMap::<u64, Block>::new(), Map::new(), Value::Null);
    // Each count is a running total, and one that is left out or null keeps its earlier value.
    let mut note_usage = |counts: &Value| {
        let given = counts.as_object().into_iter().flatten().filter(|(_, count)| count.is_u64());
        usage.extend(given.map(|(name, count)| (name.clone(), count.clone())));
    };
    loop {
        let data = events.next().await?.ok_or_else(|| Failure::broken("the stream ended early"))?;
        let event: Value = serde_json::from_str(&data).map_err(Failure::broken)?;
        let index = count(&event["index"]);
        match text(&event["type"]) {
            "message_start" => note_usage(&event["message"]["usage"]),
            "content_block_start" if event["content_block"].is_object() => {
                report.event(&Event::Text { text: text(&event["content_block"]["text"]) });
                blocks.insert(index, (event["content_block"].clone(), String::new()));
            }
            "content_block_delta" => {
                let block = blocks.get_mut(&index).ok_or_else(|| Failure::broken("a block has no start"))?;
                apply(block, &event["delta"], report);
            }
            "message_delta" => {
                note_usage(&event["usage"]);
                stop = event["delta"]["stop_reason"].clone();
            }
            "message_stop" => return finish(blocks, text(&stop), &Value::Object(usage)),
            "error" => {
                let failure = match text(&event["error"]["type"]) {
                    "overloaded_error" | "api_error" | "rate_limit_error" | "timeout_error" => Failure::transient,
                    _ => Failure::Permanent,
                };
                return Err(remedy::for_stream(&data, failure));
            }
            // Pings, the ends of blocks, and the kinds of event that the API may add.
            _ => {}
        }
    }
}

fn apply((block, input): &mut Block, delta: &Value, report: &Report) {
    match text(&delta["type"]) {
        "text_delta" => {
            report.event(&Event::Text { text: text(&delta["text"]) });
            append(&mut block["text"], text(&delta["text"]));
        }
        "thinking_delta" => {
            report.event(&Event::Thinking { text: text(&delta["thinking"]) });
            append(&mut block["thinking"], text(&delta["thinking"]));
        }
        "signature_delta" => block["signature"] = delta["signature"].clone(),
        "input_json_delta" => input.push_str(text(&delta["partial_json"])),
        "citations_delta" => match &mut block["citations"] {
            Value::Array(citations) => citations.push(delta["citation"].clone()),
            none => *none = json!([delta["citation"]]),
        },
        _ => {}
    }
}

fn finish(blocks: BTreeMap<u64, Block>, stop: &str, usage: &Value) -> Result<Reply, Failure> {
    let (mut content, mut calls) = (Vec::new(), Vec::new());
    for (mut block, input) in blocks.into_values() {
        if let Some(at_start) = block.get("input") {
            let parsed = parse_arguments(&if input.is_empty() { at_start.to_string() } else { input });
            block["input"] = parsed.clone().unwrap_or_else(|(_, substitute)| substitute);
            if block["type"] == "tool_use" {
                let (id, name) = (text(&block["id"]).to_owned(), text(&block["name"]).to_owned());
                calls.push(ToolCall { id, name, arguments: parsed.map_err(|(cause, _)| cause) });
            }
        }
        // The API can send an empty text block, but does not take one back.
        if block["type"] != "text" || !text(&block["text"]).trim().is_empty() {
            content.push(block);
        }
    }
    let stop = match stop {
        "end_turn" | "tool_use" | "stop_sequence" => Stop::Complete,
        "pause_turn" => Stop::Paused,
        "max_tokens" => Stop::TokenLimit,
        "model_context_window_exceeded" => Stop::ContextFull,
        "refusal" => Stop::Refused,
        "schema_enforcement_failed" => return Err(Failure::broken("it did not match its schema")),
        other => Stop::Unknown(other.to_owned()),
    };
    let cached_tokens = count(&usage["cache_read_input_tokens"]);
    let fresh = count(&usage["input_tokens"]).saturating_add(count(&usage["cache_creation_input_tokens"]));
    let input_tokens = fresh.saturating_add(cached_tokens);
    let usage = Usage { input_tokens, cached_tokens, output_tokens: count(&usage["output_tokens"]) };
    Ok(Reply { message: json!({ "role": "assistant", "content": content }), calls, stop, usage })
}
