//! The wire formats that a model's server may speak. A saved conversation records which one its messages are in.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Api {
    /// Anthropic's Messages.
    #[serde(rename = "anthropic")]
    Messages,
    /// OpenAI's Chat Completions.
    #[serde(rename = "openai")]
    Chat,
    /// OpenAI's Responses.
    #[serde(rename = "responses")]
    Responses,
}

impl Api {
    /// As `--api` takes it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Messages => "messages",
            Self::Chat => "chat",
            Self::Responses => "responses",
        }
    }
}
