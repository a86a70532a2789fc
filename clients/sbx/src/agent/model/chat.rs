//! The wire format of OpenAI's Chat Completions API, as DeepSeek, Ollama, llama.cpp and others also speak it.

use serde_json::{Map, Value, json};

use super::content::Content;
use super::http::Events;
use super::json::{append, call_id, count, function_call, text};
use super::remedy;
use super::reply::{Failure, Reply, Stop};
use crate::agent::history::{Entry, History};
use crate::agent::report::{Event, Report};
use crate::agent::usage::Usage;

pub fn request(history: &History) -> Map<String, Value> {
    let system = json!({ "role": "system", "content": history.system() });
    let messages = history.entries().iter().map(|entry| match entry {
        Entry::User { text } => json!({ "role": "user", "content": text }),
        Entry::Assistant { message, .. } => message.clone(),
        Entry::Result { id, content, .. } => json!({ "role": "tool", "tool_call_id": id, "content": content }),
    });
    let fields = [
        ("messages", [system].into_iter().chain(messages).collect()),
        ("stream", json!(true)),
        ("stream_options", json!({ "include_usage": true })),
    ];
    fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

/// A reply so far.
struct PartialReply {
    message: Value,
    content: Content,
    /// Each with the `index` that its pieces come under.
    calls: Vec<(Value, Value)>,
    stop: Option<String>,
    usage: Usage,
}

pub async fn read(mut events: Events, report: &Report) -> Result<Reply, Failure> {
    let mut partial = PartialReply {
        message: json!({ "role": "assistant" }),
        content: Content::default(),
        calls: Vec::new(),
        stop: None,
        usage: Usage::default(),
    };
    loop {
        // After the stop reason only the token counts are still to come, and they are not worth a second reply.
        let data = match events.next().await {
            Ok(Some(data)) if data != "[DONE]" => data,
            Ok(Some(_)) => return partial.finish(),
            _ if partial.stop.is_some() => return partial.finish(),
            Ok(None) => return Err(Failure::broken("the stream ended early")),
            Err(failure) => return Err(failure),
        };
        let chunk: Value = serde_json::from_str(&data).map_err(Failure::broken)?;
        if !chunk["error"].is_null() {
            return Err(remedy::for_stream(&data, Failure::transient));
        }
        let (choice, usage) = (&chunk["choices"][0], &chunk["usage"]);
        for (field, piece) in choice["delta"].as_object().into_iter().flatten() {
            partial.add(field, piece, report);
        }
        if !text(&choice["finish_reason"]).is_empty() {
            partial.stop = Some(text(&choice["finish_reason"]).to_owned());
        }
        if usage.is_object() {
            // OpenAI's name for it, DeepSeek's, that of gateways to Anthropic, and llama.cpp's.
            let cached = [
                &usage["prompt_tokens_details"]["cached_tokens"],
                &usage["prompt_cache_hit_tokens"],
                &usage["cache_read_input_tokens"],
                &chunk["timings"]["cache_n"],
            ];
            let cached = cached.into_iter().map(count).max().unwrap_or(0);
            partial.usage = Usage::new(count(&usage["prompt_tokens"]), cached, count(&usage["completion_tokens"]));
        }
    }
}

impl PartialReply {
    /// Fields that we do not know are kept too, since a server may need its own back. An empty `reasoning_content`
    /// counts: DeepSeek refuses a call that is replayed without it.
    fn add(&mut self, field: &str, piece: &Value, report: &Report) {
        match (field, piece) {
            ("role", _) | (_, Value::Null) => {}
            ("tool_calls", _) => piece.as_array().into_iter().flatten().for_each(|piece| self.add_to_call(piece)),
            ("content", _) => self.content.add(piece, report),
            ("refusal", Value::String(text)) => {
                report.event(&Event::Text { text });
                append(&mut self.message[field], text);
            }
            ("reasoning_content" | "reasoning", Value::String(text)) => {
                report.event(&Event::Thinking { text });
                append(&mut self.message[field], text);
            }
            _ => match (&mut self.message[field], piece) {
                (Value::Array(whole), Value::Array(more)) => whole.extend_from_slice(more),
                (whole, _) => *whole = piece.clone(),
            },
        }
    }

    /// Some servers give every call the same index, or none, so a new id starts a new call.
    fn add_to_call(&mut self, piece: &Value) {
        let id = text(&piece["id"]);
        let is_same = |(index, call): &(Value, Value)| {
            *index == piece["index"] && (id.is_empty() || call["id"].is_null() || call["id"] == id)
        };
        let position = self.calls.iter().rposition(is_same).unwrap_or_else(|| {
            self.calls.push((piece["index"].clone(), json!({ "type": "function", "function": { "name": "" } })));
            self.calls.len() - 1
        });
        let (call, function) = (&mut self.calls[position].1, &piece["function"]);
        for (field, value) in piece.as_object().into_iter().flatten() {
            if !["index", "function"].contains(&field.as_str()) && !value.is_null() && value != "" {
                call[field] = value.clone();
            }
        }
        if call["function"]["name"] != function["name"] {
            append(&mut call["function"]["name"], text(&function["name"]));
        }
        match &function["arguments"] {
            whole @ Value::Object(_) => call["function"]["arguments"] = whole.to_string().into(),
            part => append(&mut call["function"]["arguments"], text(part)),
        }
    }

    fn finish(self) -> Result<Reply, Failure> {
        let Self { mut message, content, calls: drafts, stop, usage } = self;
        let (mut replayed, mut calls) = (Vec::new(), Vec::new());
        for (_, mut call) in drafts {
            calls.push(function_call(call_id(&mut call["id"]), &mut call["function"]));
            replayed.push(call);
        }
        let is_refused = content.has_refusal() || !text(&message["refusal"]).is_empty();
        message["content"] = content.finish();
        // `content` may be null only beside calls, and a list of calls may not be empty.
        if message["content"].is_null() && replayed.is_empty() {
            message["content"] = "".into();
        }
        if !replayed.is_empty() {
            message["tool_calls"] = replayed.into();
        }
        let stop = match stop.as_deref() {
            _ if is_refused => Stop::Refused,
            None | Some("stop" | "tool_calls" | "function_call") => Stop::Complete,
            Some("length") => Stop::TokenLimit,
            Some("content_filter") => Stop::Refused,
            Some(reason @ ("insufficient_system_resource" | "error")) => return Err(Failure::broken(reason)),
            Some(other) => Stop::Unknown(other.to_owned()),
        };
        Ok(Reply { message, calls, stop, usage })
    }
}
