//! `edit_file`: replacing one piece of a file's text.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Encoding;

/// Replaces exact text in a file. `\n` stands for the file's own line ending.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EditFile {
    /// Absolute, or from the workspace.
    pub path: String,
    /// Must occur exactly once.
    pub old: String,
    /// Takes its place.
    pub new: String,
    /// Replace every occurrence.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub all: Option<bool>,
    /// Of `old` and `new`: `base64` for exact bytes, line endings too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoding: Option<Encoding>,
    /// Of the paths in this request: `base64` for names that are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_encoding: Option<Encoding>,
    /// The sandbox: an id or a name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
    /// As in `run_command`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub as_user: Option<String>,
    /// The id from an `approval_required` error, when repeating that call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval_id: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FileEdited {
    /// How many occurrences.
    pub replaced: u64,
    /// The changed lines and those around them, each as `NUMBER:TEXT`. `…` stands for what is left out.
    pub context: String,
}
