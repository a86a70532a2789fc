//! The Network methods.

use sandboxd_egress::Port;
use sandboxd_protocol::network::{
    FetchUrl, Fetched, LearnedHosts, ListLearnedHosts, PublishPort, Published, UnpublishPort,
};
use sandboxd_protocol::{Empty, Result};

use crate::client::Client;
use crate::sandbox::InUse;

pub async fn fetch_url(client: &Client, request: FetchUrl) -> Result<Fetched> {
    let in_use = enter(client, request.sandbox_id.as_deref()).await?;
    in_use.instance.network.engine.fetch(request).await
}

pub async fn publish_port(client: &Client, request: PublishPort) -> Result<Published> {
    client.unrestricted("open a port on the host")?;
    let in_use = enter(client, request.sandbox_id.as_deref()).await?;
    in_use.instance.network.engine.publish(Port::bind(request.host_port.unwrap_or(request.port), request.port)?)
}

pub async fn unpublish_port(client: &Client, request: UnpublishPort) -> Result<Empty> {
    client.unrestricted("close a port on the host")?;
    let in_use = enter(client, request.sandbox_id.as_deref()).await?;
    in_use.instance.network.engine.unpublish(request.host_port).map(|()| Empty {})
}

pub async fn list_learned_hosts(client: &Client, request: ListLearnedHosts) -> Result<LearnedHosts> {
    Ok(enter(client, request.sandbox_id.as_deref()).await?.instance.network.engine.learned())
}

async fn enter(client: &Client, name: Option<&str>) -> Result<InUse> {
    client.sandbox_or_default(name).await?.enter(&client.worker).await
}
