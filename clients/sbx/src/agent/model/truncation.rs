//! Notices a server that cuts the prompt to fit its context and answers as if it had not, as Ollama does.
//!
//! No API has a word for that, but each says how many tokens the model was given. Tokenizers and templates differ too
//! much for an estimate to be of use, so this looks only for counts that a whole prompt would hardly have.

use serde_json::Value;

use super::remedy::LARGER_CONTEXT;
use crate::agent::history::{Entry, History};
use crate::agent::usage::Usage;

/// No context is smaller. A lower count is a server that does not count, or that leaves out what it had cached.
const SMALLEST_CONTEXT: u64 = 500;

pub struct Truncation {
    tool_words: u64,
    /// Of the last reply in this run.
    last_input: Option<u64>,
    has_warned: bool,
}

impl Truncation {
    pub fn new(tools: &[Value]) -> Self {
        Self { tool_words: tools.iter().map(described_words).sum(), last_input: None, has_warned: false }
    }

    /// Takes the counts of the reply to `history`. Returns a warning the first time that they show a cut.
    pub fn check(&mut self, history: &History, usage: Usage) -> Option<String> {
        let (input, before) = (usage.input_tokens, self.last_input.replace(usage.input_tokens));
        if self.has_warned || input < SMALLEST_CONTEXT {
            return None;
        }
        // Some servers count cached tokens in the input and some apart from it, and no field says which.
        let at_most = input.saturating_add(usage.cached_tokens);
        let has_stopped_growing = match (before, history.entries().last()) {
            // Contexts are powers of two. Ollama fills one to the last token, or half of it and two more.
            (None, _) => (input - 2..=input.saturating_add(1)).any(u64::is_power_of_two),
            (Some(before), Some(Entry::Result { .. })) => at_most <= before || input == before,
            // At a new message, templates drop earlier reasoning.
            (Some(_), _) => false,
        };
        self.has_warned = has_stopped_growing || at_most < self.fewest_tokens(history);
        self.has_warned.then(|| {
            format!(
                "warning: the server gave the model only {input} tokens, so its context seems too small for the tools \
                 and the conversation, and the model misses a part of them; make it larger: {LARGER_CONTEXT}"
            )
        })
    }

    /// A word takes a token at least. The model's own messages are left out, since templates drop parts of those.
    fn fewest_tokens(&self, history: &History) -> u64 {
        let entries = history.entries().iter().map(|entry| match entry {
            Entry::User { text } | Entry::Result { content: text, .. } => words(text),
            Entry::Assistant { .. } => 0,
        });
        self.tool_words + words(history.system()) + entries.sum::<u64>()
    }
}

/// The words in a tool's descriptions, which is all that every template keeps of a schema.
fn described_words(schema: &Value) -> u64 {
    let fields = schema.as_object().into_iter().flatten();
    // Some keep nothing of a list's items.
    let kept = fields.filter(|(key, _)| *key != "items");
    kept.map(|(key, value)| {
        value.as_str().filter(|_| key == "description").map_or_else(|| described_words(value), words)
    })
    .sum()
}

fn words(text: &str) -> u64 {
    text.split_ascii_whitespace().filter(|word| word.contains(char::is_alphanumeric)).count() as u64
}
