//! The SSH agent that a sandbox sees. It has the worker list keys and sign, and refuses all else.

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Mutex, Semaphore};

use crate::limits::{MAX_AGENT_CONNECTIONS, MAX_BINDING};
use crate::messages::FromProxy;
use crate::namespace::ACCEPT_PAUSE;
use crate::refusal::denial;
use crate::shared::Shared;
use crate::ssh_agent::{AgentRequest, FAILURE, MAX_BINDINGS, Message, SUCCESS, checked_length, with_length};

pub async fn serve(shared: Arc<Shared>, listener: UnixListener) {
    // An agent may ask its user about each signature, so it gets one request at a time.
    let (room, turn) = (Arc::new(Semaphore::new(MAX_AGENT_CONNECTIONS)), Arc::new(Mutex::new(())));
    while let Ok(permit) = room.clone().acquire_owned().await {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let (owner, turn) = (shared.clone(), turn.clone());
        shared.spawn(async move { drop((converse(&owner, client, &turn).await, permit)) });
    }
}

async fn converse(shared: &Shared, mut client: UnixStream, turn: &Mutex<()>) -> io::Result<()> {
    let refuse = |hint: String| {
        shared.reporter.deny(denial("ssh-agent", hint));
        vec![FAILURE]
    };
    let mut bindings = Vec::new();
    loop {
        let mut message = vec![0; checked_length(client.read_u32().await?)?];
        client.read_exact(&mut message).await?;
        let ask = async |signing| {
            let (_turn, request) = (turn.lock().await, AgentRequest { bindings: bindings.clone(), signing });
            let answer = shared.worker.call(|reply| FromProxy::SshAgent(request, reply)).await?;
            io::Result::Ok(answer.unwrap_or_else(|error| refuse(error.message)))
        };
        let answer = match Message::parse(&message).ok_or(io::ErrorKind::InvalidData)? {
            Message::List => ask(None).await?,
            Message::Sign(signing) => ask(Some(signing)).await?,
            Message::Bind(binding) if bindings.len() < MAX_BINDINGS && binding.len() <= MAX_BINDING => {
                bindings.push(binding);
                vec![SUCCESS]
            }
            // Clients try extensions, and go on without.
            Message::Bind(_) | Message::OtherExtension => vec![FAILURE],
            Message::Other => {
                refuse("a sandbox can only list keys and sign; add, remove and lock them outside".to_owned())
            }
        };
        client.write_all(&with_length(&answer)).await?;
    }
}
