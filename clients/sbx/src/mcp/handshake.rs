//! Which version of MCP a request speaks, and what its client can do. A client says that once in `initialize`, or,
//! since 2026-07-28, in each request's `_meta`. It does no I/O.

use serde_json::{Value, json};

use super::errors;
use super::input::Request;

/// Dates, so they sort as text.
const VERSIONS: [&str; 5] = ["2024-11-05", LAST_WITH_BATCHES, "2025-06-18", LAST_WITH_INITIALIZE, "2026-07-28"];
const LAST_WITH_BATCHES: &str = "2025-03-26";
const LAST_WITH_INITIALIZE: &str = "2025-11-25";

const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";
const CAPABILITIES_KEY: &str = "io.modelcontextprotocol/clientCapabilities";
const SERVER_KEY: &str = "io.modelcontextprotocol/serverInfo";

pub enum Handshake {
    /// `ping` and `server/discover` leave the choice open.
    Open,
    Initialized(Terms),
    /// Each request brings its own terms.
    PerRequest,
}

#[derive(Clone, Copy)]
pub struct Terms {
    version: &'static str,
    pub shows_forms: bool,
}

impl Handshake {
    /// The result of `initialize`, or `None` if `params` are not that method's.
    pub fn initialize(&mut self, params: &Value, instructions: &str) -> Option<Value> {
        let (wanted, client) = (params["protocolVersion"].as_str()?, &params["clientInfo"]);
        if !(params["capabilities"].is_object() && client["name"].is_string() && client["version"].is_string()) {
            return None;
        }
        let version = known(wanted).unwrap_or(LAST_WITH_INITIALIZE).min(LAST_WITH_INITIALIZE);
        if !matches!(self, Self::PerRequest) {
            *self = Self::Initialized(Terms { version, shows_forms: shows_forms(&params["capabilities"]) });
        }
        Some(json!({
            "protocolVersion": version,
            "capabilities": capabilities(),
            "serverInfo": server(),
            "instructions": instructions,
        }))
    }

    pub fn takes_batches(&self) -> bool {
        matches!(self, Self::Initialized(agreed) if agreed.version <= LAST_WITH_BATCHES)
    }

    /// The id of an error whose request has none that can be read. JSON-RPC wants null, and since 2025-11-25 MCP wants
    /// it left out.
    pub fn unknown_id(&self) -> Option<Value> {
        match self {
            Self::Open => Some(Value::Null),
            Self::Initialized(agreed) => (agreed.version < LAST_WITH_INITIALIZE).then_some(Value::Null),
            Self::PerRequest => None,
        }
    }

    /// The terms of any other request, or the error that refuses it.
    pub fn terms(&mut self, request: &Request) -> Result<Terms, Value> {
        let (meta, is_discovery) = (&request.params["_meta"], request.method == "server/discover");
        let version = meta[VERSION_KEY].as_str();
        let version =
            version.map(|wanted| known(wanted).ok_or_else(|| errors::version(wanted, &VERSIONS))).transpose()?;
        let shows_forms = meta[CAPABILITIES_KEY].is_object().then(|| shows_forms(&meta[CAPABILITIES_KEY]));
        if let Self::Initialized(agreed) = self {
            let terms = Terms {
                version: version.unwrap_or(agreed.version),
                shows_forms: shows_forms.unwrap_or(agreed.shows_forms),
            };
            if terms.has_initialize() && !is_discovery {
                return Ok(terms);
            }
        }
        let (Some(version), Some(shows_forms)) = (version, shows_forms) else {
            let missing = [version.is_none().then_some(VERSION_KEY), shows_forms.is_none().then_some(CAPABILITIES_KEY)];
            return Err(errors::missing_meta(&missing.into_iter().flatten().collect::<Vec<_>>()));
        };
        if matches!(self, Self::Open) && !is_discovery {
            *self = Self::PerRequest;
        }
        Ok(Terms { version, shows_forms })
    }
}

impl Terms {
    /// In those versions a server may send requests, and a result does not name its type.
    pub fn has_initialize(self) -> bool {
        self.version <= LAST_WITH_INITIALIZE
    }

    /// Marks a final result as this version wants it.
    pub fn complete(self, mut result: Value) -> Value {
        if !self.has_initialize() {
            result["resultType"] = "complete".into();
        }
        result
    }

    /// The result of `tools/list`.
    pub fn list(self, tools: &[Value]) -> Value {
        let result = json!({ "tools": tools });
        if self.has_initialize() { result } else { uncached(self.complete(result)) }
    }
}

/// The result of `server/discover`.
pub fn discovery(instructions: &str) -> Value {
    uncached(json!({
        "resultType": "complete",
        "supportedVersions": VERSIONS,
        "capabilities": capabilities(),
        "instructions": instructions,
        "_meta": { SERVER_KEY: server() },
    }))
}

fn known(version: &str) -> Option<&'static str> {
    VERSIONS.into_iter().find(|known| *known == version)
}

/// A client that names no mode of elicitation means forms.
fn shows_forms(capabilities: &Value) -> bool {
    let modes = &capabilities["elicitation"];
    modes.is_object() && (!modes["form"].is_null() || modes["url"].is_null())
}

fn capabilities() -> Value {
    json!({ "tools": {} })
}

fn server() -> Value {
    json!({ "name": "sandboxd", "version": env!("CARGO_PKG_VERSION") })
}

fn uncached(mut result: Value) -> Value {
    (result["ttlMs"], result["cacheScope"]) = (0.into(), "private".into());
    result
}
