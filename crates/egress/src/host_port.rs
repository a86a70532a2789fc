//! Binds a port on the host's 127.0.0.1. The worker does this, with its caller's rights, and passes it to the proxy.

use std::io;
use std::net::Ipv4Addr;

use sandboxd_protocol::network::Published;
use sandboxd_protocol::{Error, ErrorKind, Result};

use crate::host::{self, Malformed, shown};
use crate::limits::MAX_CONNECTIONS;

/// A port on the host that is bound and leads nowhere yet. Connections to it wait.
#[derive(Debug)]
pub struct Port {
    pub listener: std::net::TcpListener,
    pub numbers: Published,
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
