//! Knows the errors of servers that no retry mends and the user can, and says how.

use serde_json::Value;

use super::reply::Failure;
use crate::agent::api::Api;

/// How each of the usual local servers is given a larger context.
pub const LARGER_CONTEXT: &str = "`OLLAMA_CONTEXT_LENGTH=64000 ollama serve`, llama.cpp's `--ctx-size`, vLLM's \
    `--max-model-len`, or Context Length in LM Studio";

/// What those servers, OpenAI and Anthropic say of a prompt that does not fit. Few of them give it a code.
const TOO_LONG: [&str; 6] =
    ["context length", "context size", "context window", "maximum model length", "n_ctx", "prompt is too long"];

/// The way out, if the message says that the prompt does not fit.
pub fn more_context(message: &str) -> Option<String> {
    says(message, &TOO_LONG)
        .then(|| format!("start a new conversation, or give a local server a larger context: {LARGER_CONTEXT}"))
}

/// The way out, if the message says that the model needs another API.
pub fn other_api(api: Api, message: &str) -> Option<String> {
    let other = match api {
        Api::Chat if says(message, &["/responses", "responses api"]) => Api::Responses,
        Api::Responses if says(message, &["chat/completions", "supported with the responses api"]) => Api::Chat,
        _ => return None,
    };
    Some(format!("for this model, start a new conversation with `--api {}`", other.name()))
}

fn says(message: &str, phrases: &[&str]) -> bool {
    let message = message.to_lowercase();
    phrases.iter().any(|phrase| message.contains(phrase))
}

/// For an error in the stream, whose JSON is `data`. It fails as `otherwise` says, unless there is a way out.
pub fn for_stream(data: &str, otherwise: fn(String) -> Failure) -> Failure {
    let message = error_message(data);
    // The message goes last, where shortening takes nothing else.
    match more_context(&message) {
        Some(remedy) => {
            Failure::Permanent(format!("the prompt does not fit; {remedy}; the model's server said: {message}"))
        }
        None => otherwise(format!("the model's server failed: {message}")),
    }
}

/// The sentence in an error's body, wherever this server puts it. It is whole, so that a key in it can be found.
pub fn error_message(body: &str) -> String {
    let json: Value = serde_json::from_str(body).unwrap_or_default();
    let message = [&json["error"]["message"], &json["error"], &json["message"]].into_iter().find_map(Value::as_str);
    message.unwrap_or(body).trim().to_owned()
}
