//! What OpenAI's Responses API asks of a request, and how it streams a reply.

use std::collections::VecDeque;

use serde_json::{Value, json};

const FIELDS: &str = "model instructions input tools stream store include reasoning max_output_tokens temperature";

fn has_only(object: &Value, keys: &str) -> bool {
    object.as_object().is_some_and(|object| object.keys().all(|key| keys.split(' ').any(|known| known == key)))
}

/// `sent` has the list of items of each earlier reply.
pub fn check(request: &Value, sent: &[Value]) -> Result<(), &'static str> {
    let require = |holds: bool, fault| if holds { Ok(()) } else { Err(fault) };
    require(has_only(request, FIELDS) && request["instructions"].is_string(), "a field is unknown or missing")?;
    require(request["store"] == false, "the conversation would be stored")?;
    require(request["include"] == json!(["reasoning.encrypted_content"]), "the reasoning would be lost")?;
    for tool in request["tools"].as_array().unwrap() {
        let is_flat = has_only(tool, "type name description parameters strict") && tool["name"].is_string();
        require(is_flat && tool["type"] == "function" && tool["parameters"].is_object(), "a tool has another form")?;
        require(tool["strict"] == false, "a schema with optional parameters is not strict")?;
    }
    let (mut rest, mut open) = (&request["input"].as_array().unwrap()[..], VecDeque::new());
    while let Some(item) = rest.first() {
        let mut taken = 1;
        if item["type"] == "function_call_output" {
            require(has_only(item, "type call_id output") && item["output"].is_string(), "a result has another form")?;
            require(open.pop_front() == Some(&item["call_id"]), "no call has that call_id")?;
        } else if item["role"] == "user" {
            require(has_only(item, "type role content") && item["content"].is_string(), "a message has another form")?;
            require(open.is_empty(), "a call has no result")?;
        } else {
            let replies = sent.iter().filter_map(Value::as_array).filter(|items| !items.is_empty());
            let items = { replies }.rfind(|items| rest.starts_with(items)).ok_or("a reply's items were changed")?;
            require(open.is_empty(), "a call has no result")?;
            open.extend(items.iter().filter_map(|item| item.get("call_id")));
            taken = items.len();
        }
        rest = &rest[taken..];
    }
    require(open.is_empty(), "a call has no result")
}

pub fn reasoning(number: usize) -> Value {
    let summary = json!([{ "type": "summary_text", "text": format!("Step {number}, then.\n") }]);
    let sealed = format!("sealed-{number}");
    json!({ "type": "reasoning", "id": format!("rs_{number}"), "summary": summary, "encrypted_content": sealed })
}

pub fn message(text: &str, phase: &str) -> Value {
    let content = json!([{ "type": "output_text", "text": text, "annotations": [] }]);
    let id = format!("msg_{phase}_{}", text.len());
    json!({ "type": "message", "id": id, "role": "assistant", "status": "completed", "phase": phase, "content": content })
}

pub fn function_call(id: &str, name: &str, arguments: &str) -> Value {
    json!({
        "type": "function_call", "id": format!("fc_{id}"), "call_id": id, "status": "completed",
        "name": name, "arguments": arguments,
    })
}

/// The events of a reply with these items. With a `reason`, it is incomplete.
pub fn stream(items: &[Value], reason: Option<&str>, [input, cached]: [u64; 2]) -> Vec<Value> {
    let mut events = vec![json!({ "type": "response.created", "response": { "status": "in_progress", "output": [] } })];
    for (index, item) in items.iter().enumerate() {
        // What is announced is not whole, and cannot be sent back.
        let announced = json!({ "type": item["type"], "id": item["id"], "encrypted_content": "sea" });
        events.push(json!({ "type": "response.output_item.added", "output_index": index, "item": announced }));
        for (kind, text) in [
            ("reasoning_summary_text", &item["summary"][0]["text"]),
            ("output_text", &item["content"][0]["text"]),
            ("refusal", &item["content"][0]["refusal"]),
            ("function_call_arguments", &item["arguments"]),
        ] {
            let delta =
                |piece| json!({ "type": format!("response.{kind}.delta"), "output_index": index, "delta": piece });
            events.extend(pieces(text.as_str().unwrap_or_default()).into_iter().map(delta));
        }
        events.push(json!({ "type": "response.output_item.done", "output_index": index, "item": item }));
    }
    let status = if reason.is_some() { "incomplete" } else { "completed" };
    let usage =
        json!({ "input_tokens": input, "input_tokens_details": { "cached_tokens": cached }, "output_tokens": 10 });
    let details = reason.map(|reason| json!({ "reason": reason }));
    let response =
        json!({ "status": status, "error": null, "incomplete_details": details, "output": items, "usage": usage });
    events.push(json!({ "type": format!("response.{status}"), "response": response }));
    events
}

/// A text as it is streamed.
pub fn pieces(text: &str) -> Vec<String> {
    text.chars().collect::<Vec<_>>().chunks(7).map(String::from_iter).collect()
}
