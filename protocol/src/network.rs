//! Fetching URLs under a sandbox's network rules, publishing its ports, and what `--learn` saw.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::keys::keys;
use crate::method::methods;
use crate::{Empty, Encoding, Seconds};

methods! {
    "fetch_url": FetchUrl => Fetched, for All;
    "publish_port": PublishPort => Published, for Unrestricted("open a port on the host");
    "unpublish_port": UnpublishPort => Empty, for Unrestricted("close a port on the host");
    "list_learned_hosts": ListLearnedHosts => LearnedHosts, for All;
}

/// Fetches an HTTP or HTTPS URL with GET. The sandbox's network rules hold at every redirect, and
/// `localhost` is the sandbox's own loopback. A status such as 404 is a result, not an error.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FetchUrl {
    /// Starts with `http://` or `https://`.
    pub url: String,
    /// For the whole fetch, redirects included. Default: 30.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_secs: Option<Seconds>,
    /// How much of the body to return. Default: 64 KiB.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_bytes: Option<usize>,
    /// How `body` is written. Default: `utf8`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoding: Option<Encoding>,
    /// The sandbox whose rules hold. Default: the connection's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Fetched {
    /// The URL that answered, after redirects.
    pub url: String,
    pub status: u16,
    pub content_type: Option<String>,
    pub body: String,
    /// The body was longer than `max_bytes`.
    pub truncated: bool,
    #[serde(default)]
    pub encoding: Encoding,
}

/// Opens a port on the host's 127.0.0.1 that leads to a port in the sandbox, also for a server that
/// listens only on the sandbox's loopback. The server may start later.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PublishPort {
    /// The port in the sandbox.
    pub port: u16,
    /// The port on the host; 0 picks a free one. Default: the same as `port`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_port: Option<u16>,
    /// Default: the connection's sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Published {
    /// The port on the host's 127.0.0.1.
    pub host_port: u16,
    /// The port in the sandbox.
    pub port: u16,
}

/// Closes a published port.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UnpublishPort {
    /// The port on the host.
    pub host_port: u16,
    /// Default: the connection's sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
}

keys! {
    /// Lists the hosts that a sandbox with `network.learn` reached and that its rules do not allow.
    pub struct ListLearnedHosts {
        /// Default: the connection's sandbox.
        pub sandbox_id: Option<String>,
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct LearnedHosts {
    /// Entries for `network.allow`, sorted.
    pub allow: Vec<String>,
    /// The same as lines of a profile. Empty if nothing was needed.
    pub profile: String,
}
