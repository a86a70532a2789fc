//! What the scripted model says, as each API streams it and as it must come back.

use serde_json::{Value, json};

use crate::responses_form::{self, pieces};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Anthropic,
    /// Chat Completions.
    Openai,
    Responses,
}

impl Api {
    pub fn path(self) -> &'static str {
        match self {
            Self::Anthropic => "/v1/messages",
            Self::Openai => "/v1/chat/completions",
            Self::Responses => "/v1/responses",
        }
    }
}

/// One answer of the server's.
pub enum Step {
    Reply(Reply),
    /// These events, and the message that they must come back as.
    Events(Vec<Value>, Value),
    /// All of a reply but its end, after which the connection closes.
    Cut(Reply),
    /// A reply's start, and then an error in the stream.
    Overloaded,
    /// A status, header lines and a message.
    Status(u16, &'static str, String),
    /// Nothing, until the client goes.
    Silence,
}

#[derive(Clone, Default)]
pub struct Reply {
    pub text: String,
    /// Names, and arguments as the model wrote them. `$terminal` stands for the last `session_id` in the request.
    pub calls: Vec<(String, String)>,
    /// In place of the usual stop reason.
    pub stop: Option<&'static str>,
    /// In place of the usual counts of input and of cached tokens.
    pub tokens: Option<[u64; 2]>,
}

pub fn says(text: &str) -> Step {
    Step::Reply(Reply { text: text.to_owned(), ..Reply::default() })
}

pub fn calls(name: &str, arguments: Value) -> Step {
    Step::Reply(Reply::default().call(name, arguments))
}

impl Reply {
    pub fn call(mut self, name: &str, arguments: impl ToString) -> Self {
        self.calls.push((name.to_owned(), arguments.to_string()));
        self
    }

    /// The stream's events, and the message that they add up to. `number` makes ids and signatures its own.
    pub fn stream(&self, api: Api, number: usize) -> (Vec<String>, Value) {
        let calls = self.calls.iter().enumerate().map(|(index, (name, written))| {
            let is_object = serde_json::from_str::<Value>(written).is_ok_and(|value| value.is_object());
            let replayed = if is_object { written.clone() } else { json!({ "invalid_json": written }).to_string() };
            Call { id: format!("call_{number}_{index}"), name, written, replayed }
        });
        match api {
            Api::Anthropic => self.as_anthropic(calls.collect(), number),
            Api::Openai => self.as_openai(calls.collect(), number),
            Api::Responses => self.as_responses(calls.collect(), number),
        }
    }

    fn tokens(&self) -> [u64; 2] {
        self.tokens.unwrap_or([100, 40])
    }

    fn as_responses(&self, calls: Vec<Call<'_>>, number: usize) -> (Vec<String>, Value) {
        let mut items = vec![responses_form::reasoning(number)];
        if !self.text.is_empty() || calls.is_empty() {
            items.push(responses_form::message(
                &self.text,
                if calls.is_empty() { "final_answer" } else { "commentary" },
            ));
        }
        let mut kept = items.clone();
        for Call { id, name, written, replayed } in &calls {
            items.push(responses_form::function_call(id, name, written));
            kept.push(responses_form::function_call(id, name, replayed));
        }
        let mut events = Vec::from_iter(responses_form::stream(&items, self.stop, self.tokens()).iter().map(frame));
        // A reply that is cut loses two events. With this, its calls are still whole.
        events.insert(events.len() - 1, ": keep-alive\n\n".to_owned());
        (events, kept.into())
    }

    fn as_anthropic(&self, calls: Vec<Call<'_>>, number: usize) -> (Vec<String>, Value) {
        let [input, cached] = self.tokens();
        // This API counts cached tokens apart.
        let fresh = if self.tokens.is_none() { input - cached } else { input };
        let usage = json!({ "input_tokens": fresh, "cache_read_input_tokens": cached, "output_tokens": 1 });
        let mut events = vec![json!({ "type": "message_start", "message": { "content": [], "usage": usage } })];
        let mut content = Vec::new();
        let mut block = |start: Value, deltas: Vec<Value>, whole: Value| {
            let index = content.len();
            events.push(json!({ "type": "content_block_start", "index": index, "content_block": start }));
            events.extend(
                deltas.iter().map(|delta| json!({ "type": "content_block_delta", "index": index, "delta": delta })),
            );
            events.extend([json!({ "type": "content_block_stop", "index": index }), json!({ "type": "ping" })]);
            content.push(whole);
        };
        let deltas = |kind: &str, field: &str, text: &str| -> Vec<Value> {
            pieces(text).iter().map(|piece| json!({ "type": kind, field: piece })).collect()
        };
        let (thinking, signature) = (format!("Step {number}, then.\n"), format!("signed-{number}"));
        let signed = json!({ "type": "signature_delta", "signature": signature });
        block(
            json!({ "type": "thinking", "thinking": "", "signature": "" }),
            [deltas("thinking_delta", "thinking", &thinking), vec![signed]].concat(),
            json!({ "type": "thinking", "thinking": thinking, "signature": signature }),
        );
        let redacted = json!({ "type": "redacted_thinking", "data": format!("sealed-{number}") });
        block(redacted.clone(), Vec::new(), redacted);
        if !self.text.is_empty() {
            let text = |text: &str| json!({ "type": "text", "text": text });
            block(text(""), deltas("text_delta", "text", &self.text), text(&self.text));
        }
        for Call { id, name, written, replayed } in &calls {
            let call = |input: Value| json!({ "type": "tool_use", "id": id, "name": name, "input": input });
            let whole = call(serde_json::from_str(replayed).unwrap());
            block(call(json!({})), deltas("input_json_delta", "partial_json", written), whole);
        }
        let stop = self.stop.unwrap_or(if calls.is_empty() { "end_turn" } else { "tool_use" });
        let usage = json!({ "input_tokens": null, "output_tokens": 10 });
        events.push(json!({ "type": "message_delta", "delta": { "stop_reason": stop }, "usage": usage }));
        events.push(json!({ "type": "message_stop" }));
        (events.iter().map(frame).collect(), json!({ "role": "assistant", "content": content }))
    }

    fn as_openai(&self, calls: Vec<Call<'_>>, number: usize) -> (Vec<String>, Value) {
        // Every other reply has reasoning that is empty, which must come back too.
        let reasoning = if number.is_multiple_of(2) { format!("Step {number}, then.\n") } else { String::new() };
        let mut message = json!({ "role": "assistant", "content": null, "reasoning_content": reasoning });
        let mut deltas = vec![json!({ "role": "assistant", "content": null, "reasoning_content": "" })];
        deltas.extend(pieces(&reasoning).iter().map(|piece| json!({ "reasoning_content": piece })));
        deltas.extend(pieces(&self.text).iter().map(|piece| json!({ "content": piece, "reasoning_content": null })));
        if !self.text.is_empty() || calls.is_empty() {
            message["content"] = json!(self.text);
        }
        for (index, Call { id, name, written, .. }) in calls.iter().enumerate() {
            let start =
                json!({ "index": index, "id": id, "type": "function", "function": { "name": name, "arguments": "" } });
            let rest =
                pieces(written).into_iter().map(|piece| json!({ "index": index, "function": { "arguments": piece } }));
            deltas.extend([start].into_iter().chain(rest).map(|piece| json!({ "tool_calls": [piece] })));
        }
        let whole = |Call { id, name, replayed, .. }: &Call<'_>| json!({ "id": id, "type": "function", "function": { "name": name, "arguments": replayed } });
        if !calls.is_empty() {
            message["tool_calls"] = calls.iter().map(whole).collect();
        }
        let stop = self.stop.unwrap_or(if calls.is_empty() { "stop" } else { "tool_calls" });
        let chunk = |delta: Value, stop: Option<&str>| json!({ "choices": [{ "index": 0, "delta": delta, "finish_reason": stop }] });
        let [input, cached] = self.tokens();
        let details = json!({ "cached_tokens": cached });
        let usage = json!({ "prompt_tokens": input, "completion_tokens": 10, "prompt_tokens_details": details });
        let mut events: Vec<String> =
            deltas.into_iter().map(|delta| format!("data: {}\n\n", chunk(delta, None))).collect();
        events.push(format!("data: {}\n\n", chunk(json!({}), Some(stop))));
        events.push(format!("data: {}\n\ndata: [DONE]\n\n", json!({ "choices": [], "usage": usage })));
        (events, message)
    }
}

/// An event as it is on the wire, named for its type if it has one.
pub fn frame(event: &Value) -> String {
    let name = event["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
    format!("{name}data: {event}\n\n")
}

struct Call<'a> {
    id: String,
    name: &'a str,
    written: &'a str,
    replayed: String,
}
