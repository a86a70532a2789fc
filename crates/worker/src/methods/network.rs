//! The Network methods.

use sandboxd_egress::Port;
use sandboxd_protocol::network::{
    FetchUrl, Fetched, LearnedHosts, ListLearnedHosts, PublishPort, Published, UnpublishPort,
};
use sandboxd_protocol::{Empty, Result};

use crate::sandbox::Scope;

pub async fn fetch_url(scope: &Scope, request: FetchUrl) -> Result<Fetched> {
    let in_use = scope.enter(request.sandbox_id.as_deref()).await?;
    in_use.instance.network.fetch(request).await.map_err(|error| in_use.blame_end(error))
}

pub async fn publish_port(scope: &Scope, request: PublishPort) -> Result<Published> {
    let in_use = scope.enter(request.sandbox_id.as_deref()).await?;
    let bind = || Port::bind(request.host_port.unwrap_or(request.port), request.port);
    let port = scope.sandboxes.launcher.bind_port(bind).await?;
    in_use.instance.network.publish(port).await.map_err(|error| in_use.blame_end(error))
}

pub async fn unpublish_port(scope: &Scope, request: UnpublishPort) -> Result<Empty> {
    let in_use = scope.enter(request.sandbox_id.as_deref()).await?;
    in_use.instance.network.unpublish(request.host_port).await.map(|()| Empty {})
}

pub async fn list_learned_hosts(scope: &Scope, request: ListLearnedHosts) -> Result<LearnedHosts> {
    Ok(scope.enter(request.sandbox_id.as_deref()).await?.instance.network.log().learned())
}
