//! Sockets of the sandbox's network namespace. The proxy never enters it: a socket stays where it was made.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::limits::{DIAL_TIME, MAX_CONNECTIONS};
use crate::messages::{Family, FromProxy, WorkerLink};

/// The pause after `accept` fails, which it does for as long as descriptors are short.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub async fn listen(worker: &Arc<WorkerLink>, address: SocketAddr) -> io::Result<TcpListener> {
    let socket = socket_for(worker, address.ip()).await?;
    socket.set_reuseaddr(true)?;
    if address.is_ipv6() {
        // A local route is enough to bind an IPv4 address, but not an IPv6 one.
        sockopt::set_ipv6_freebind(&socket, true)?;
    }
    socket.bind(address)?;
    socket.listen(MAX_CONNECTIONS as u32)
}

pub async fn connect(worker: &Arc<WorkerLink>, address: SocketAddr) -> io::Result<TcpStream> {
    let socket = socket_for(worker, address.ip()).await?;
    tokio::time::timeout(DIAL_TIME, socket.connect(address)).await?
}

/// Connects to a server on `localhost`, whichever of the two addresses it took that for.
pub async fn connect_to_localhost(worker: &Arc<WorkerLink>, port: u16) -> io::Result<TcpStream> {
    match connect(worker, (Ipv4Addr::LOCALHOST, port).into()).await {
        Ok(stream) => Ok(stream),
        Err(cause) => connect(worker, (Ipv6Addr::LOCALHOST, port).into()).await.map_err(|_| cause),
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
    // It fails only on a socket that no longer listens.
    let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Read);
}

async fn socket_for(worker: &Arc<WorkerLink>, address: IpAddr) -> io::Result<TcpSocket> {
    let family = if address.is_ipv4() { Family::V4 } else { Family::V6 };
    let ask = worker.call_with(Vec::new(), |reply| FromProxy::Socket(family, reply));
    let (made, mut fds) = tokio::time::timeout(DIAL_TIME, ask).await??;
    let socket = made.map(|()| fds.pop()).map_err(io::Error::other)?.ok_or(rustix::io::Errno::MFILE)?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok(TcpSocket::from_std_stream(socket.into()))
}
