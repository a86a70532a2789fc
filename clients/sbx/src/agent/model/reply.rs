//! What one request to the model comes to, in any wire format: a reply, or a failure.

use std::time::Duration;

use serde_json::Value;

use crate::agent::usage::Usage;

pub struct Reply {
    /// The assistant's message, to be sent back as it is.
    pub message: Value,
    pub calls: Vec<ToolCall>,
    pub stop: Stop,
    pub usage: Usage,
}

pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// The arguments, or why they are not a JSON object.
    pub arguments: Result<Value, String>,
}

/// Why the model stopped.
pub enum Stop {
    /// It has said all, or wants the results of its calls.
    Complete,
    /// It wants its reply sent back, to go on from.
    Paused,
    TokenLimit,
    ContextFull,
    Refused,
    Unknown(String),
}

/// Why one attempt failed.
pub enum Failure {
    Unreachable(String),
    /// Another attempt may succeed, after the pause that the server asks for.
    Transient(String, Option<Duration>),
    Permanent(String),
    /// The provider's policy forbids the request, for this reason.
    Blocked(String),
}

impl Failure {
    pub fn transient(cause: String) -> Self {
        Self::Transient(cause, None)
    }

    pub fn broken(cause: impl std::fmt::Display) -> Self {
        Self::transient(format!("the model's reply broke off: {cause}"))
    }
}
