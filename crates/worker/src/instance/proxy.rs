//! The worker's side of a proxy helper: starting it, and doing for it what it is not allowed to do.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use sandbox_core::control::HelperKind;
use sandboxd_egress::limits::MAX_LOOKUPS;
use sandboxd_egress::lookups;
use sandboxd_egress::messages::{FromProxy, Settings, ToProxy};
use sandboxd_ipc::{Incoming, Link};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Result, text};
use tokio::sync::Semaphore;

use super::helper::Helper;
use super::init::Init;
use super::network_log::NetworkLog;
use crate::supervisor::Supervisor;
use crate::{blocking, limits};

pub type Proxy = Helper<ToProxy, FromProxy>;

/// What answers one sandbox's proxies.
pub struct Backend {
    pub log: NetworkLog,
    /// Read for the proxy variables, `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    pub caller_env: BTreeMap<String, String>,
    lookups: Arc<Semaphore>,
}

impl Backend {
    pub fn new(log: NetworkLog, caller_env: BTreeMap<String, String>) -> Self {
        Self { log, caller_env, lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)) }
    }

    /// Runs `work` on one of the sandbox's share of the threads for lookups.
    async fn look_up<T: Send + 'static>(
        self: Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.lookups.clone().acquire_owned().await;
        blocking::LOOKUPS.run(move || (work(&self), drop(permit)).0).await?
    }
}

/// When this returns, all that the rules allow can be reached.
pub async fn start(
    supervisor: &Supervisor,
    init: &Arc<Init>,
    backend: &Arc<Backend>,
    settings: Settings,
) -> Result<Proxy> {
    let proxy = Proxy::start(supervisor, HelperKind::Proxy, Some(init.process.id), None).await?;
    tokio::spawn(serve(proxy.link.clone(), Arc::downgrade(init), backend.clone()));
    proxy.call_with(init.network_sockets().await, |reply| ToProxy::Start(settings, reply)).await??;
    Ok(proxy)
}

async fn serve(link: Arc<Link<ToProxy, FromProxy>>, init: Weak<Init>, backend: Arc<Backend>) {
    while let Some(incoming) = link.receive().await {
        let Incoming::Message(message, _) = incoming else { continue };
        match message {
            FromProxy::Denied { target, hint } => backend.log.denied(&target, &hint),
            FromProxy::Ended(connection) => backend.log.ended(connection),
            FromProxy::Learned(target) => backend.log.learn(&target),
            FromProxy::Socket(family, reply) => {
                let init = init.upgrade();
                link.serve_with(reply, async move {
                    let socket = async { init.ok_or(rustix::io::Errno::NETDOWN)?.socket(family).await };
                    match socket.await.step("make a socket in the sandbox") {
                        Ok(socket) => (Ok(()), vec![socket]),
                        Err(error) => (Err(error), Vec::new()),
                    }
                });
            }
            FromProxy::Resolve(host, reply) => {
                // No host is this long, so it is refused all the same.
                let host = text::shorten(&host, limits::HOST_CHARACTERS).into_owned();
                let resolve = move |_: &Backend| lookups::resolve(&host).step_with(|| format!("resolve {host}"));
                link.serve(reply, backend.clone().look_up(resolve));
            }
            FromProxy::Certificates(reply) => {
                link.serve(
                    reply,
                    backend.clone().look_up(|backend| Ok(lookups::trusted_certificates(&backend.caller_env))),
                );
            }
        }
    }
}
