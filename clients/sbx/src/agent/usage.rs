//! The count of the tokens that replies have used.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// All input tokens, including `cached_tokens`.
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
}

impl Usage {
    /// For OpenAI's APIs, whose input includes the cached tokens. If it is too small to, a server has counted them apart.
    pub fn new(input: u64, cached_tokens: u64, output_tokens: u64) -> Self {
        let input_tokens = if cached_tokens > input { input.saturating_add(cached_tokens) } else { input };
        Self { input_tokens, cached_tokens, output_tokens }
    }

    pub fn add(&mut self, more: Self) {
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.cached_tokens = self.cached_tokens.saturating_add(more.cached_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
    }
}
