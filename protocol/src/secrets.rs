//! Keys that a sandbox can use and cannot read: where they come from, and how a client hands their values over.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Empty;
pub use crate::error::{Source, WantedSecrets};
use crate::keys::keys;
use crate::method::methods;

methods! {
    "provide_secrets": ProvideSecrets => Empty, for Unrestricted("provide secrets");
}

/// How every placeholder starts.
pub const PLACEHOLDER_PREFIX: &str = "sbx-secret-";

keys! {
    /// Inside, the variable of its name holds a placeholder. The proxy puts the value in its place, in the named
    /// headers of requests to the named hosts.
    pub struct Secret {
        /// Where it may be sent, over TLS: `api.example.com`, `*.example.org`, `git.test:8443`. Port 443 unless named.
        /// Only an entry that starts with `http://` gets it without TLS. Each is also allowed.
        pub hosts: Vec<String>,
        /// The caller's variable that has the value. Default: the secret's name.
        pub from_env: Option<String>,
        /// Or a file of the caller's, which is then hidden.
        pub from_file: Option<String>,
        /// Or a program and its arguments, which the client runs.
        pub from_command: Vec<String>,
        /// The headers that it may be put in. Default: the usual ones for keys, such as `authorization` and `x-api-key`.
        pub headers: Vec<String>,
        /// The requests that it may be used for, such as `GET /repos/acme/*`. Default: all.
        pub requests: Vec<String>,
        /// If its variable or file is unset or empty, start without it.
        pub optional: bool,
    }
}

/// A secret's value. It has no `Display`, and its `Debug` does not show it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct SecretValue(pub String);

/// Gives a stored sandbox the values of its secrets, for its next start. They are kept in memory only.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProvideSecrets {
    /// An id or a name.
    pub sandbox_id: String,
    /// By the secrets' names.
    pub values: BTreeMap<String, SecretValue>,
}

/// What a secret's variable holds inside. It is the same in every sandbox, so a program may store it.
pub fn placeholder(name: &str) -> String {
    // A name has no `-`, so no placeholder starts with another.
    format!("{PLACEHOLDER_PREFIX}{name}-placeholder")
}

impl Secret {
    pub fn names_a_source(&self) -> bool {
        self.from_env.is_some() || self.from_file.is_some() || !self.from_command.is_empty()
    }

    /// The caller's variable that has the value of the secret `name`, unless a file or a command has it.
    pub fn variable<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.from_env.as_deref().or((!self.names_a_source()).then_some(name))
    }
}

impl fmt::Debug for SecretValue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("SecretValue(..)")
    }
}
