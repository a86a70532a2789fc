//! Connections that the caller chose and no sandbox's rules apply to, for the registry helper: through the caller's
//! proxy, and with TLS against the caller's trust.

use std::net::IpAddr;

use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use tokio::net::TcpStream;

use crate::dial;
pub use crate::host::Host;
use crate::host::Target;
use crate::refusal::Failure;
pub use crate::tls::{HTTP_1, OWN_AUTHORITY, Trust, connect as start_tls, is_bad_certificate};
use crate::upstream::Upstreams;
pub use crate::upstream::basic_authorization;

/// `resolve` finds the addresses of the target, or of the proxy if there is one. A proxy's refusal is `denied`.
pub async fn connect<F: Future<Output = Result<Vec<IpAddr>>>>(
    upstreams: &Upstreams,
    target: &Target,
    resolve: impl FnOnce(Host) -> F,
) -> Result<TcpStream> {
    let Some(proxy) = upstreams.choose(target).map_err(|denial| Error::denied(denial.hint))? else {
        let addresses = resolve(target.host.clone()).await?;
        return dial::connect(addresses, target.port).await.step_with(|| format!("connect to {target}"));
    };
    let stream = dial::connect(resolve(proxy.at.host.clone()).await?, proxy.at.port).await;
    let stream = stream.step_with(|| format!("connect to the proxy {}", proxy.at))?;
    proxy.tunnel(stream, target).await.map_err(|failure| match failure {
        Failure::Refused(denial) => Error::denied(denial.hint),
        Failure::Failed(error) => error,
    })
}
