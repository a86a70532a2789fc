//! Published ports: listeners on the host's 127.0.0.1 that lead to a sandbox's loopback.

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::network::Published;
use sandboxd_protocol::{Error, ErrorKind, Result};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::AbortHandle;

use crate::gateway::Gateway;
use crate::host::{self, Malformed, shown};
use crate::limits::{MAX_CONNECTIONS, MAX_PUBLISHED, Slot};
use crate::{namespace, relay};

/// A port on the host that is bound and leads nowhere yet. Connections to it wait.
#[derive(Debug)]
pub struct Port {
    listener: std::net::TcpListener,
    numbers: Published,
}

/// One sandbox's published ports, by their number on the host.
#[derive(Default)]
pub(crate) struct Ports(Mutex<BTreeMap<u16, Open>>);

struct Open {
    listener: Arc<TcpListener>,
    numbers: Published,
    task: AbortHandle,
}

impl Port {
    /// Takes `HOSTPORT:PORT`, or `PORT` for the same number on both sides.
    pub fn parse_and_bind(word: &str) -> Result<Self> {
        let (host_port, port) = parse(word).map_err(|why| {
            Error::invalid(format!("published port `{}` is malformed: {why}", shown(word)))
                .advise("write HOSTPORT:PORT, as in -p 8080:3000")
        })?;
        Self::bind(host_port, port)
    }

    /// A `host_port` of 0 picks a free one.
    pub fn bind(host_port: u16, port: u16) -> Result<Self> {
        if port == 0 {
            return Err(Error::invalid("port 0 cannot be published; name the port that the server listens on"));
        }
        let bind = || -> io::Result<Self> {
            let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, host_port))?;
            rustix::net::listen(&listener, MAX_CONNECTIONS as i32)?;
            listener.set_nonblocking(true)?;
            Ok(Self { numbers: Published { host_port: listener.local_addr()?.port(), port }, listener })
        };
        bind().map_err(|cause| {
            let error = Error::io(format!("publish on 127.0.0.1:{host_port}"), cause);
            let kind = if error.is_errno("EADDRINUSE") { ErrorKind::Conflict } else { error.kind };
            Error { kind, ..error }.advise(format!("choose another host port, or -p 0:{port} for any free one"))
        })
    }
}

impl Ports {
    pub fn publish(&self, gateway: &Arc<Gateway>, Port { listener, numbers }: Port) -> Result<Published> {
        let mut ports = self.0.lock();
        if ports.len() >= MAX_PUBLISHED {
            return Err(Error::limit(format!("a sandbox may publish {MAX_PUBLISHED} ports; unpublish one first")));
        }
        let listener = Arc::new(TcpListener::from_std(listener).step("watch a published port")?);
        let task = gateway.shared.spawn(accept_all(gateway.clone(), listener.clone(), numbers));
        ports.insert(numbers.host_port, Open { listener, numbers, task });
        Ok(numbers)
    }

    pub fn unpublish(&self, host_port: u16) -> Result<()> {
        self.0.lock().remove(&host_port).map(drop).ok_or_else(|| {
            Error::not_found(format!("this sandbox has published nothing on port {host_port}"))
                .advise("name the port on the host's side")
        })
    }

    pub fn list(&self) -> Vec<Published> {
        self.0.lock().values().map(|open| open.numbers).collect()
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.task.abort();
        namespace::stop_listening(&self.listener);
    }
}

fn parse(word: &str) -> Result<(u16, u16), Malformed> {
    let word = word.trim();
    let word = word.strip_suffix("/tcp").unwrap_or(word);
    let (host_port, port) = match *word.split(':').collect::<Vec<_>>() {
        _ if word.ends_with("/udp") => return Err("only TCP is published"),
        [port] => (port, port),
        [host_port, port] | ["127.0.0.1" | "localhost", host_port, port] => (host_port, port),
        _ => return Err("ports are published on 127.0.0.1 only"),
    };
    Ok((if host_port == "0" { 0 } else { host::parse_port(host_port)? }, host::parse_port(port)?))
}

async fn accept_all(gateway: Arc<Gateway>, listener: Arc<TcpListener>, numbers: Published) {
    loop {
        let client = namespace::accept(&listener).await;
        match gateway.shared.admit(format_args!("127.0.0.1:{}", numbers.host_port)) {
            Ok(slot) => drop(gateway.shared.spawn(carry(gateway.clone(), client, numbers.port, slot))),
            Err(refusal) => {
                gateway.shared.reporter.deny(refusal);
                relay::reset(&client);
            }
        }
    }
}

async fn carry(gateway: Arc<Gateway>, client: TcpStream, port: u16, _slot: Slot) {
    let Ok(server) = namespace::connect_to_localhost(&gateway.new_socket, port).await else {
        return relay::reset(&client);
    };
    let bytes = AtomicU64::new(0);
    let download = async {
        let _sending = gateway.note_sending();
        relay::copy(&server, &client, &bytes).await
    };
    relay::join(&client, &server, relay::copy(&client, &server, &bytes), download).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_written_as_for_docker() {
        for (word, numbers) in
            [("8080:80", (8080, 80)), ("3000", (3000, 3000)), ("0:80", (0, 80)), ("127.0.0.1:1:2/tcp", (1, 2))]
        {
            assert_eq!(parse(word), Ok(numbers), "{word}");
        }
        for word in ["", ":", "0", "80:0", "80:", "65536:80", "a:b", "+80:80", "0.0.0.0:80:80", "53:53/udp", "1-3:1-3"]
        {
            assert!(parse(word).is_err(), "{word}");
        }
    }
}
