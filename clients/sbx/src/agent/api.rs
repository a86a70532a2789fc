//! The wire formats that a model's server may speak. A saved conversation records which one its messages are in.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    /// Messages.
    Anthropic,
    /// Chat Completions.
    Openai,
}
