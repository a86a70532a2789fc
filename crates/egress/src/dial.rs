//! The one place where a connection leaves for the host's network: decide, resolve once, check, dial that address.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use sandboxd_protocol::Error;
use sandboxd_protocol::error::Context;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::host::{Host, Target};
use crate::limits::DIAL_TIME;
use crate::messages::{FromProxy, Resolved};
use crate::refusal::{Failure, denial};
use crate::rules::Grant;
use crate::shared::Shared;

/// The head start that each of a name's addresses gets over the next, as RFC 8305 advises.
const HEAD_START: Duration = Duration::from_millis(250);
/// Addresses of each family that are tried.
const MAX_ADDRESSES: usize = 3;

pub async fn dial(shared: &Shared, target: &Target) -> Result<TcpStream, Failure> {
    let grant = permit(shared, target).await?;
    let dialled = tokio::time::timeout(DIAL_TIME, Box::pin(route(shared, target))).await;
    let dialled = dialled.unwrap_or_else(|_| Err(failed(target, rustix::io::Errno::TIMEDOUT.into())));
    // A host that is down was needed all the same.
    if grant == Grant::Learned && !matches!(dialled, Err(Failure::Refused(_))) {
        shared.reporter.learn(target);
    }
    dialled
}

/// Under `ask`, this waits for a person. Until then nothing has left the machine, not even the name.
async fn permit(shared: &Shared, target: &Target) -> Result<Grant, Failure> {
    let grant = shared.rules().decide(target)?;
    if grant == Grant::Asked {
        let answer =
            shared.worker.call(|reply| FromProxy::Ask(target.to_string(), reply)).await.step("ask a person")?;
        // The sandbox may have been widened meanwhile.
        if let Err(error) = answer
            && shared.rules().decide(target)? == Grant::Asked
        {
            return Err(denial(target, format!("{}; allow it with {}", error.message, target.flag())).into());
        }
    }
    Ok(grant)
}

async fn route(shared: &Shared, target: &Target) -> Result<TcpStream, Failure> {
    if let Some(address) = shared.rules().pin(&target.host) {
        return connect(vec![address], target.port).await.map_err(|cause| failed(target, cause));
    }
    let Some(proxy) = shared.upstreams.choose(target)? else {
        let addresses = checked_addresses(shared, target).await?;
        return connect(addresses, target.port).await.map_err(|cause| failed(target, cause));
    };
    // A name is the proxy's to resolve: behind one, outside names often resolve nowhere else.
    if let Host::Address(_) = target.host {
        checked_addresses(shared, target).await?;
    }
    // The caller chose the proxy, so it may be anywhere.
    let addresses = resolve(shared, &proxy.at.host).await?.addresses;
    let stream = connect(addresses, proxy.at.port).await.step_with(|| format!("connect to the proxy {}", proxy.at))?;
    proxy.tunnel(stream, target).await
}

/// Those of the target's addresses that may be dialled. If it has only others, the first one's refusal.
async fn checked_addresses(shared: &Shared, target: &Target) -> Result<Vec<IpAddr>, Failure> {
    let Resolved { addresses: found, own } = resolve(shared, &target.host).await?;
    let check = |address: &IpAddr| shared.rules().check_address(target, *address, &own);
    let permitted: Vec<IpAddr> = found.iter().copied().filter(|address| check(address).is_ok()).collect();
    if permitted.is_empty() {
        found.iter().try_for_each(check)?;
    }
    Ok(permitted)
}

async fn resolve(shared: &Shared, host: &Host) -> Result<Resolved, Error> {
    shared
        .worker
        .call(|reply| FromProxy::Resolve(host.to_string(), reply))
        .await
        .step_with(|| format!("resolve {host}"))?
}

/// Races the addresses, with the families taking turns, so that a broken one costs a moment and not a timeout.
pub async fn connect(addresses: Vec<IpAddr>, port: u16) -> io::Result<TcpStream> {
    let (preferred, others): (Vec<IpAddr>, Vec<IpAddr>) =
        addresses.iter().partition(|address| address.is_ipv4() == addresses[0].is_ipv4());
    let in_turns: Vec<IpAddr> =
        (0..MAX_ADDRESSES).flat_map(|rank| [preferred.get(rank), others.get(rank)]).flatten().copied().collect();
    let mut waiting = in_turns.into_iter();
    let mut attempts = JoinSet::new();
    let mut failure = io::ErrorKind::HostUnreachable.into();
    loop {
        if let Some(address) = waiting.next() {
            attempts.spawn(TcpStream::connect(SocketAddr::new(address, port)));
        }
        tokio::select! {
            ended = attempts.join_next() => match ended.transpose()? {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(cause)) => failure = cause,
                None => return Err(failure),
            },
            () = tokio::time::sleep(HEAD_START), if waiting.len() > 0 => {}
        }
    }
}

fn failed(target: &Target, cause: io::Error) -> Failure {
    Error::io(format!("connect to {target}"), cause).into()
}
