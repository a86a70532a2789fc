//! One `tools/call` request: its parameters, and the way back to its client.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value};
use tokio_util::sync::CancellationToken;

use super::handshake::Terms;
use super::peer::Peer;

pub struct Call {
    pub params: Params,
    pub terms: Terms,
    pub peer: Arc<Peer>,
    pub cancel: CancellationToken,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Params {
    pub name: String,
    #[serde(default)]
    pub arguments: Map<String, Value>,
    /// The answers to the questions that an earlier try of this call returned.
    #[serde(default)]
    pub input_responses: Map<String, Value>,
    /// What that try returned with its questions.
    pub request_state: Option<String>,
    #[serde(default, rename = "_meta")]
    pub meta: Value,
}

impl Params {
    pub fn parse(params: Value) -> Result<Self, String> {
        if params.is_null() {
            return Err("missing params object for tools/call".to_owned());
        }
        let is_null = |key: &&str| params.get(*key).is_some_and(Value::is_null);
        match ["arguments", "inputResponses", "requestState"].into_iter().find(is_null) {
            Some(key) => Err(format!("null value not allowed for field `{key}`")),
            None => serde_json::from_value(params).map_err(|cause| cause.to_string()),
        }
    }
}
