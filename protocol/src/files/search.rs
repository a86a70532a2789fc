//! `search_files`: finding lines by their content, and files by their names.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Encoding, Seconds};

/// What `search_files` returns unless asked for more.
pub const DEFAULT_MATCHES: usize = 100;
/// The most that one `search_files` returns.
pub const MAX_MATCHES: usize = 2000;

/// Searches files as ripgrep does, hidden ones too. Skips ignored and binary files.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SearchFiles {
    /// A regular expression for one line; `(?i)` ignores case. Without it, lists files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
    /// Which files, such as `*.{c,h}`, `src/**` or `!*.md`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub glob: Option<String>,
    /// A directory or file. Default: the workspace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// Search ignored files too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub no_ignore: Option<bool>,
    /// Default: 100.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_matches: Option<usize>,
    /// The `next` of the page before.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cursor: Option<String>,
    /// Default: 30.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_secs: Option<Seconds>,
    /// Of the paths in this request: `base64` for names that are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_encoding: Option<Encoding>,
    /// The sandbox: an id or a name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
    /// As in `run_command`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub as_user: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SearchResults {
    /// Sorted by path, then line.
    pub matches: Vec<SearchMatch>,
    /// Whether the search stopped before its end.
    pub truncated: bool,
    /// If so, the `cursor` that goes on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
    /// Whether it stopped because the time was up.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub timed_out: bool,
    /// What could not be read to its end, as `PATH: CAUSE`. A last entry counts any more.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SearchMatch {
    /// As `read_file` takes it.
    pub path: String,
    /// The exact path, if it is not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_base64: Option<String>,
    /// From 1. Only with a `pattern`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
    /// The line. A long one is cut around the match, with `…` at each cut.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
}
