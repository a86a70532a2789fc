//! Sockets of the sandbox's network namespace. The engine never enters it: a socket stays where it was made.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::time::Duration;

use rustix::net::sockopt;
use sandboxd_protocol::Result;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::limits::{DIAL_TIME, MAX_CONNECTIONS};

/// The pause after `accept` fails, which it does for as long as descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// The engine's foothold in a sandbox. All the sockets are non-blocking.
pub struct Inside {
    /// Bound to the address in the sandbox's `resolv.conf`.
    pub dns_udp: OwnedFd,
    /// Listening there.
    pub dns_tcp: OwnedFd,
    /// A raw TCP socket whose filter passes only bare SYNs.
    pub syn_v4: Option<OwnedFd>,
    /// The same for IPv6, with `IPV6_RECVPKTINFO`.
    pub syn_v6: Option<OwnedFd>,
    pub new_socket: NewSocket,
}

/// Makes an unbound TCP socket in the sandbox's namespace. The future may be dropped before it ends.
pub type NewSocket = Box<dyn Fn(Family) -> Pin<Box<dyn Future<Output = Result<OwnedFd>> + Send>> + Send + Sync>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

pub async fn listen(new_socket: &NewSocket, address: SocketAddr) -> io::Result<TcpListener> {
    let socket = socket_for(new_socket, address.ip()).await?;
    socket.set_reuseaddr(true)?;
    if address.is_ipv6() {
        // A local route is enough to bind an IPv4 address, but not an IPv6 one.
        sockopt::set_ipv6_freebind(&socket, true)?;
    }
    socket.bind(address)?;
    socket.listen(MAX_CONNECTIONS as u32)
}

pub async fn connect(new_socket: &NewSocket, address: SocketAddr) -> io::Result<TcpStream> {
    let socket = socket_for(new_socket, address.ip()).await?;
    tokio::time::timeout(DIAL_TIME, socket.connect(address)).await?
}

/// Connects to a server on `localhost`, whichever of the two addresses it took that for.
pub async fn connect_to_localhost(new_socket: &NewSocket, port: u16) -> io::Result<TcpStream> {
    match connect(new_socket, (Ipv4Addr::LOCALHOST, port).into()).await {
        Ok(stream) => Ok(stream),
        Err(cause) => connect(new_socket, (Ipv6Addr::LOCALHOST, port).into()).await.map_err(|_| cause),
    }
}

/// The next connection, however long that takes.
pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

/// Frees a listener's port now. Its descriptor is closed only when the task that accepts on it next runs.
pub fn stop_listening(listener: &TcpListener) {
    if let Err(cause) = rustix::net::shutdown(listener, rustix::net::Shutdown::Read) {
        tracing::debug!("stop listening: {cause}");
    }
}

async fn socket_for(new_socket: &NewSocket, address: IpAddr) -> io::Result<TcpSocket> {
    let family = if address.is_ipv4() { Family::V4 } else { Family::V6 };
    let socket = tokio::time::timeout(DIAL_TIME, new_socket(family)).await?.map_err(io::Error::other)?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok(TcpSocket::from_std_stream(socket.into()))
}
