//! The JSON-RPC errors that refuse a request. A tool's failure is none of them, but a result.

use serde_json::{Value, json};

const PARSE_ERROR: i32 = -32700;
const INVALID_REQUEST: i32 = -32600;
const METHOD_NOT_FOUND: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
const UNSUPPORTED_VERSION: i32 = -32022;

pub fn not_json(cause: &serde_json::Error) -> Value {
    json!({ "code": PARSE_ERROR, "message": format!("Parse error: {cause}; send one JSON message a line") })
}

pub fn invalid_request(detail: &str) -> Value {
    json!({ "code": INVALID_REQUEST, "message": format!("Invalid request: {detail}") })
}

pub fn invalid_params(message: &str) -> Value {
    json!({ "code": INVALID_PARAMS, "message": message })
}

pub fn unknown_method(method: &str) -> Value {
    json!({ "code": METHOD_NOT_FOUND, "message": method })
}

pub fn invalid_call(detail: &str) -> Value {
    json!({ "code": INVALID_PARAMS, "message": "invalid parameters for tools/call", "data": { "detail": detail } })
}

pub fn missing_meta(keys: &[&str]) -> Value {
    invalid_params(&format!("request _meta is missing or has malformed required fields: {}", keys.join(", ")))
}

pub fn version(requested: &str, supported: &[&str]) -> Value {
    let data = json!({ "requested": requested, "supported": supported });
    json!({ "code": UNSUPPORTED_VERSION, "message": "Unsupported protocol version", "data": data })
}
