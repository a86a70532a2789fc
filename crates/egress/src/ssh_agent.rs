//! The SSH agent that a sandbox sees. It takes requests to list keys and to sign, and refuses all others.
//!
//! The worker talks to the caller's real agent, and writes each message to it anew from an [`AgentRequest`].

use std::io::{self, Read, Write};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use sandboxd_protocol::text;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Mutex, Semaphore};

use crate::limits::{MAX_AGENT_CONNECTIONS, MAX_AGENT_MESSAGE};
use crate::messages::FromProxy;
use crate::namespace::ACCEPT_PAUSE;
use crate::refusal::denial;
use crate::shared::Shared;

/// The numbers of messages, from RFC 9987.
const FAILURE: u8 = 5;
const SUCCESS: u8 = 6;
const REQUEST_IDENTITIES: u8 = 11;
const SIGN_REQUEST: u8 = 13;
const EXTENSION: u8 = 27;
/// Of OpenSSH. It tells the agent which server a signature is for, which keys added with `ssh-add -h` need.
const SESSION_BIND: &[u8] = b"session-bind@openssh.com";
/// As in OpenSSH's agent.
const MAX_BINDINGS: usize = 16;
/// In the data that a login signs (RFC 4252, 7).
const USERAUTH_REQUEST: u8 = 50;

/// All that a sandbox can have done.
#[derive(Debug, Serialize, Deserialize)]
pub struct AgentRequest {
    /// The contents of the connection's `session-bind` messages.
    bindings: Vec<ByteBuf>,
    /// Without one, it asks for the list of keys.
    pub signing: Option<Signing>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Signing {
    key: ByteBuf,
    data: ByteBuf,
    flags: u32,
    /// What `data` is, in words.
    pub purpose: String,
}

pub(crate) async fn serve(shared: Arc<Shared>, listener: UnixListener) {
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
            let (request, _turn) = (AgentRequest { bindings: bindings.clone(), signing }, turn.lock().await);
            let answer = shared.worker.call(|reply| FromProxy::SshAgent(request, reply)).await?;
            io::Result::Ok(answer.unwrap_or_else(|error| refuse(error.message)))
        };
        let answer = match message.as_slice() {
            [REQUEST_IDENTITIES] => ask(None).await?,
            [SIGN_REQUEST, rest @ ..] => ask(Some(Signing::parse(rest).ok_or(io::ErrorKind::InvalidData)?)).await?,
            [EXTENSION, rest @ ..] => match string(rest) {
                Some((SESSION_BIND, binding)) if bindings.len() < MAX_BINDINGS => {
                    bindings.push(binding.to_vec().into());
                    vec![SUCCESS]
                }
                // Clients try extensions, and go on without.
                _ => vec![FAILURE],
            },
            _ => refuse("a sandbox can only list keys and sign; add, remove and lock them outside".to_owned()),
        };
        client.write_all(&with_length(&answer)).await?;
    }
}

impl AgentRequest {
    /// Puts this to a real agent, and returns its answer. It blocks.
    pub fn send(&self, agent: &mut (impl Read + Write)) -> io::Result<Vec<u8>> {
        let mut exchange = |message: &[&[u8]]| {
            agent.write_all(&with_length(&message.concat()))?;
            let mut length = [0; 4];
            agent.read_exact(&mut length)?;
            let mut answer = vec![0; checked_length(u32::from_be_bytes(length))?];
            agent.read_exact(&mut answer).map(|()| answer)
        };
        for binding in self.bindings.iter().take(MAX_BINDINGS) {
            // An agent that does not know the extension refuses it, and signs all the same.
            exchange(&[&[EXTENSION], &with_length(SESSION_BIND), binding])?;
        }
        match &self.signing {
            Some(Signing { key, data, flags, .. }) => {
                exchange(&[&[SIGN_REQUEST], &with_length(key), &with_length(data), &flags.to_be_bytes()])
            }
            None => exchange(&[&[REQUEST_IDENTITIES]]),
        }
    }
}

impl Signing {
    /// Of the key, as `ssh-add -l` shows it.
    pub fn fingerprint(&self) -> String {
        format!("SHA256:{}", BASE64_STANDARD_NO_PAD.encode(Sha256::digest(&self.key)))
    }

    fn parse(message: &[u8]) -> Option<Self> {
        let (key, rest) = string(message)?;
        let (data, flags) = string(rest)?;
        let (flags, purpose) = (u32::from_be_bytes(flags.try_into().ok()?), purpose(data));
        Some(Self { key: key.to_vec().into(), data: data.to_vec().into(), flags, purpose })
    }
}

fn purpose(data: &[u8]) -> String {
    let word = |rest| string(rest).map(|(word, _)| text::escape(&word[..word.len().min(64)]));
    let file = || Some(format!("a signature for {}", word(data.strip_prefix(b"SSHSIG")?)?));
    let login = || Some(format!("a login as {}", word(string(data)?.1.strip_prefix(&[USERAUTH_REQUEST])?)?));
    file().or_else(login).unwrap_or_else(|| "other data".to_owned())
}

fn checked_length(length: u32) -> io::Result<usize> {
    Some(length as usize).filter(|length| *length <= MAX_AGENT_MESSAGE).ok_or(io::ErrorKind::InvalidData.into())
}

/// Splits off a string, which starts with its length.
fn string(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_be_bytes(*length) as usize)
}

fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}
