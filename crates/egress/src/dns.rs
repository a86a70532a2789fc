//! The sandbox's resolver. It answers from the rules alone and never forwards a query.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;

use crate::dns_message::{Query, Question, Refusal};
use crate::gateway::Gateway;
use crate::host::{self, Host};
use crate::limits::{HEAD_TIME, MAX_DNS_CONNECTIONS};
use crate::namespace;

/// One question and its options fit in far less.
const MAX_QUERY: usize = 1232;

pub async fn serve(gateway: Arc<Gateway>, udp: UdpSocket, tcp: TcpListener) {
    tokio::join!(serve_udp(&gateway, udp), serve_tcp(&gateway, tcp));
}

async fn serve_udp(gateway: &Arc<Gateway>, socket: UdpSocket) {
    // An idle sandbox holds neither a buffer nor the state of an answer.
    while socket.readable().await.is_ok() {
        let mut query = Vec::with_capacity(MAX_QUERY);
        if let Ok((_, client)) = socket.try_recv_buf_from(&mut query)
            && let Some(answer) = Box::pin(answer(gateway, &query)).await
        {
            // A resolver that gets no answer asks again.
            let _ = socket.send_to(&answer, client).await;
        }
        tokio::task::coop::consume_budget().await;
    }
}

async fn serve_tcp(gateway: &Arc<Gateway>, listener: TcpListener) {
    let room = Arc::new(Semaphore::new(MAX_DNS_CONNECTIONS));
    while let Ok(permit) = room.clone().acquire_owned().await {
        let mut client = namespace::accept(&listener).await;
        let owner = gateway.clone();
        gateway.shared.spawn(async move {
            while let Ok(Ok(())) = tokio::time::timeout(HEAD_TIME, exchange(&owner, &mut client)).await {}
            drop(permit);
        });
    }
}

async fn exchange(gateway: &Arc<Gateway>, client: &mut TcpStream) -> io::Result<()> {
    let length = usize::from(client.read_u16().await?);
    if length > MAX_QUERY {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut query = vec![0; length];
    client.read_exact(&mut query).await?;
    let answer = answer(gateway, &query).await.ok_or(io::ErrorKind::InvalidData)?;
    let length = u16::try_from(answer.len()).map_err(io::Error::other)?;
    client.write_all(&[&length.to_be_bytes()[..], &answer].concat()).await
}

/// `None` for anything that is not a query.
async fn answer(gateway: &Arc<Gateway>, query: &[u8]) -> Option<Vec<u8>> {
    let query = Query::parse(query)?;
    Some(query.reply(match &query.question {
        Ok(question) => look_up(gateway, question).await,
        Err(refusal) => Err(*refusal),
    }))
}

/// The host that a question is about, if it is one that a rule could allow.
pub fn host_asked(question: &Question) -> Option<Host> {
    let Ok(Host::Name(name)) = Host::parse(&question.name()?) else { return None };
    let wants_address = question.wants_ipv4() || question.wants_ipv6();
    // Programs try reverse and service lookups by themselves, and go on without. Allowing those would not help.
    let is_incidental = !wants_address && (host::is_below(&name, "arpa") || name.starts_with('_'));
    (question.is_about_internet() && !is_incidental).then_some(Host::Name(name))
}

/// An allowed name has one IPv4 address and no other record.
async fn look_up(gateway: &Arc<Gateway>, question: &Question<'_>) -> Result<Option<IpAddr>, Refusal> {
    let host = host_asked(question).ok_or(Refusal::NoSuchName)?;
    if host.is_loopback() {
        return Ok(question.wants_ipv4().then_some(Ipv4Addr::LOCALHOST.into()));
    }
    let ports = gateway.shared.rules().ports(&host).map_err(|refusal| {
        gateway.shared.reporter.deny(refusal);
        Refusal::NoSuchName
    })?;
    if !question.wants_ipv4() {
        return Ok(None);
    }
    Ok(Some(gateway.open(&host, ports).await))
}
