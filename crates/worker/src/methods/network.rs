//! The Network methods.

use sandboxd_egress::Port;
use sandboxd_protocol::network::{
    FetchUrl, Fetched, LearnedHosts, ListLearnedHosts, PublishPort, Published, UnpublishPort,
};
use sandboxd_protocol::{Empty, Result};

use crate::sandbox::Scope;

pub async fn fetch_url(scope: &Scope, request: FetchUrl) -> Result<Fetched> {
    let in_use = scope.enter(request.sandbox_id.as_deref()).await?;
    in_use.instance.network.fetch(request).await
}

pub async fn publish_port(scope: &Scope, request: PublishPort) -> Result<Published> {
    let in_use = scope.enter(request.sandbox_id.as_deref()).await?;
    in_use.instance.network.publish(Port::bind(request.host_port.unwrap_or(request.port), request.port)?).await
}

pub async fn unpublish_port(scope: &Scope, request: UnpublishPort) -> Result<Empty> {
    let in_use = scope.enter(request.sandbox_id.as_deref()).await?;
    in_use.instance.network.unpublish(request.host_port).await.map(|()| Empty {})
}

pub async fn list_learned_hosts(scope: &Scope, request: ListLearnedHosts) -> Result<LearnedHosts> {
    Ok(scope.enter(request.sandbox_id.as_deref()).await?.instance.network.log().learned())
}
