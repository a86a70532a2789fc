//! The methods that are about the daemon itself.

use sandbox_core::control::Settings;
use sandbox_core::plan::Privilege;
use sandboxd_protocol::Result;
use sandboxd_protocol::connection::{Greeting, Hello};
use sandboxd_protocol::tools::{self, ListTools, Tools};

use crate::limits;

pub async fn list_tools(request: ListTools) -> Result<Tools> {
    Ok(tools::list(&request))
}

pub async fn hello(settings: &Settings, _: Hello) -> Result<Greeting> {
    let limits = limits::ALL.iter().copied().chain([("SANDBOXES", settings.sandboxes)]);
    Ok(Greeting {
        name: "sandboxd".to_owned(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        protocol: sandboxd_protocol::PROTOCOL_VERSION,
        features: sandboxd_protocol::method_names().map(str::to_owned).collect(),
        limits: limits.map(|(name, value)| (name.to_lowercase(), value as u64)).collect(),
        rootless: settings.privilege == Privilege::Rootless,
    })
}
