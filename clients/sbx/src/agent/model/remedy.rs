//! Knows the errors of servers that no retry mends and the user can, and says how.

use sandboxd_protocol::text;
use serde_json::Value;

use super::reply::Failure;
use crate::agent::api::Api;

/// How each of the usual local servers is given a larger context.
pub const LARGER_CONTEXT: &str = "`OLLAMA_CONTEXT_LENGTH=64000 ollama serve`, llama.cpp's `--ctx-size`, vLLM's \
    `--max-model-len`, or Context Length in LM Studio";

/// What those servers, OpenAI and Anthropic say of a prompt that does not fit. Few of them give it a code.
const TOO_LONG: [&str; 6] =
    ["context length", "context size", "context window", "maximum model length", "n_ctx", "prompt is too long"];

/// The way out of the error with this message, if one is known.
pub fn for_message(api: Api, message: &str) -> Option<String> {
    let message = message.to_lowercase();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
    let other = match api {
        _ if says(&TOO_LONG) => {
            return Some(format!(
                "start a new conversation, or give a local server a larger context: {LARGER_CONTEXT}"
            ));
        }
        Api::Chat if says(&["/responses", "responses api"]) => Api::Responses,
        Api::Responses if says(&["chat/completions", "supported with the responses api"]) => Api::Chat,
        _ => return None,
    };
    Some(format!("for this model, start a new conversation with `--api {}`", other.name()))
}

/// For an error in the stream, whose JSON is `data`. It fails as `otherwise` says, unless there is a way out.
pub fn for_stream(api: Api, data: &str, otherwise: fn(String) -> Failure) -> Failure {
    let message = error_message(data);
    let cause = format!("the model's server failed: {message}");
    match for_message(api, &message) {
        Some(remedy) => Failure::Permanent(format!("{cause}; {remedy}")),
        None => otherwise(cause),
    }
}

/// The sentence in an error's body, wherever this server puts it.
pub fn error_message(body: &str) -> String {
    let json: Value = serde_json::from_str(body).unwrap_or_default();
    let message = [&json["error"]["message"], &json["error"], &json["message"]].into_iter().find_map(Value::as_str);
    text::shorten(message.unwrap_or(body).trim(), 500).into_owned()
}
