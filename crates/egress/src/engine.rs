//! The engine of one sandbox: its public face, the state that its tasks share, and their lifetime.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use sandboxd_protocol::error::Context;
use sandboxd_protocol::network::{FetchUrl, Fetched, LearnedHosts, Published};
use sandboxd_protocol::processes::Denial;
use sandboxd_protocol::{Error, Result};
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::watch;
use tokio::task::AbortHandle;

use crate::attempts::Observer;
use crate::dial::Dialler;
use crate::fetch::{self, Trust};
use crate::gateway::Gateway;
use crate::limits::{Quota, Slot};
use crate::namespace::{Family, Inside};
use crate::ports::{Port, Ports};
use crate::report::{Connection, Reporter, denial};
use crate::{Rules, dns};

pub struct Options<'a> {
    pub rules: Rules,
    /// `None` for a sandbox on the host's network.
    pub inside: Option<Inside>,
    /// Read for the proxy variables, `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    pub caller_env: &'a BTreeMap<String, String>,
    /// Hears of a denial before the program does. Repeats within a second are left out, until [`Engine::settle`].
    pub on_denial: Box<dyn Fn(Denial) + Send + Sync>,
    pub on_connection: Box<dyn Fn(Connection) + Send + Sync>,
}

/// Dropping it frees the published ports at once, and ends every task and connection.
pub struct Engine {
    shared: Arc<Shared>,
    gateway: Option<Arc<Gateway>>,
    observers: Vec<Arc<Observer>>,
    ports: Ports,
    trust: Trust,
    _alive: watch::Sender<()>,
}

/// What every task of one engine needs.
pub(crate) struct Shared {
    pub rules: Rules,
    pub reporter: Reporter,
    pub dialler: Dialler,
    connections: Arc<Quota>,
    alive: watch::Receiver<()>,
}

impl Engine {
    /// When this returns, everything that the rules allow can be reached.
    pub async fn start(options: Options<'_>) -> Result<Self> {
        let (sender, alive) = watch::channel(());
        let shared = Arc::new(Shared {
            rules: options.rules,
            reporter: Reporter::new(options.on_denial, options.on_connection),
            dialler: Dialler::new(options.caller_env),
            connections: Quota::of_connections(),
            alive,
        });
        let trust = Trust::new(options.caller_env);
        let mut engine =
            Self { shared, gateway: None, observers: Vec::new(), ports: Ports::default(), trust, _alive: sender };
        if let Some(inside) = options.inside {
            engine.serve(inside).await?;
        }
        Ok(engine)
    }

    pub fn publish(&self, port: Port) -> Result<Published> {
        let gateway = self.gateway.as_ref().ok_or_else(|| {
            Error::invalid("a sandbox on the host's network has no ports to publish; connect to its server directly")
        })?;
        self.ports.publish(gateway, port)
    }

    /// Connections that are open stay open.
    pub fn unpublish(&self, host_port: u16) -> Result<()> {
        self.ports.unpublish(host_port)
    }

    pub fn published(&self) -> Vec<Published> {
        self.ports.list()
    }

    pub async fn fetch(&self, request: FetchUrl) -> Result<Fetched> {
        let new_socket = self.gateway.as_ref().map(|gateway| &gateway.new_socket);
        fetch::fetch(&self.shared, new_socket, &self.trust, request).await
    }

    pub fn learned(&self) -> LearnedHosts {
        self.shared.reporter.learned()
    }

    /// Delivers every denial that a program can have noticed so far. With none waiting, it is two system calls.
    pub fn settle(&self) {
        self.observers.iter().for_each(|observer| observer.catch_up());
        self.shared.reporter.forget_denials();
    }

    /// Sends on what the sandbox wrote just before its processes ended. Call it once they are gone, before the drop.
    /// It returns at once if there is nothing. A server can keep it waiting, so the caller sets a time limit.
    pub async fn drain(&self) {
        if let Some(gateway) = &self.gateway {
            gateway.drain().await;
        }
    }

    async fn serve(&mut self, inside: Inside) -> Result<()> {
        // Tokio's datagram socket serves for a raw one too.
        let datagrams = |socket: OwnedFd| UdpSocket::from_std(socket.into()).step("watch the sandbox's network");
        let gateway = Gateway::start(self.shared.clone(), inside.new_socket).await?;
        let dns_tcp = TcpListener::from_std(inside.dns_tcp.into()).step("watch the sandbox's network")?;
        self.shared.spawn(dns::serve(gateway.clone(), datagrams(inside.dns_udp)?, dns_tcp));
        for (family, socket) in [(Family::V4, inside.syn_v4), (Family::V6, inside.syn_v6)] {
            let Some(socket) = socket else { continue };
            let observer = Arc::new(Observer { gateway: gateway.clone(), family, socket: datagrams(socket)? });
            self.shared.spawn(observer.clone().watch());
            self.observers.push(observer);
        }
        self.gateway = Some(gateway);
        Ok(())
    }
}

impl Shared {
    /// Runs a task for no longer than the engine lives.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        let mut alive = self.alive.clone();
        let bounded = async move {
            tokio::select! {
                biased;
                _ = alive.changed() => {}
                () = task => {}
            }
        };
        tokio::spawn(bounded).abort_handle()
    }

    /// Room for one more connection, to or from `target`.
    pub fn admit(&self, target: impl std::fmt::Display) -> Result<Slot, Denial> {
        let full = |who| denial(target, format!("{who} connections open, which is the limit; close some first"));
        self.connections.take().map_err(full)
    }
}
