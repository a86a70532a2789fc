//! Giving a running sandbox more paths and hosts.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::method::methods;
use crate::sandboxes::Enforced;

methods! {
    "widen_sandbox": WidenSandbox => Widened, for Unrestricted("widen its sandbox");
}

/// Gives a sandbox more paths and hosts, under the rules that hold at its creation. Its shells and processes go on.
/// What it has already is left as it is, and nothing can be taken back.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WidenSandbox {
    /// An id or a name.
    pub sandbox_id: String,
    /// Host paths to show read-only, written as in `filesystem.read`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub read: Vec<String>,
    /// Host paths to show writable.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub write: Vec<String>,
    /// Hosts that can be reached, written as in `network.allow`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow: Vec<String>,
    /// Names pinned to an address on the host's side, as in `network.hosts`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub hosts: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Widened {
    pub enforced: Enforced,
    /// What differs from a sandbox that had these grants from its start.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}
