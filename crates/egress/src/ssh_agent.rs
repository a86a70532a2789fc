//! The messages of an SSH agent.
//!
//! The worker talks to the caller's real agent, and writes each message to it anew from an [`AgentRequest`].

use std::io::{self, Read, Write};

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use sandboxd_protocol::text;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use sha2::{Digest, Sha256};

use crate::limits::MAX_AGENT_MESSAGE;

/// The numbers of messages, from RFC 9987.
pub(crate) const FAILURE: u8 = 5;
pub(crate) const SUCCESS: u8 = 6;
const REQUEST_IDENTITIES: u8 = 11;
const SIGN_REQUEST: u8 = 13;
const EXTENSION: u8 = 27;
/// Of OpenSSH. It tells the agent which server a signature is for, which keys added with `ssh-add -h` need.
const SESSION_BIND: &[u8] = b"session-bind@openssh.com";
/// As in OpenSSH's agent.
pub(crate) const MAX_BINDINGS: usize = 16;
/// In the data that a login signs (RFC 4252, 7).
const USERAUTH_REQUEST: u8 = 50;

/// All that a sandbox can have done.
#[derive(Debug, Serialize, Deserialize)]
pub struct AgentRequest {
    /// The contents of the connection's `session-bind` messages.
    pub(crate) bindings: Vec<ByteBuf>,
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

/// What a client has sent.
pub(crate) enum Message {
    List,
    Sign(Signing),
    Bind(ByteBuf),
    OtherExtension,
    Other,
}

impl Message {
    /// `None` if it is malformed.
    pub(crate) fn parse(message: &[u8]) -> Option<Self> {
        Some(match message {
            [REQUEST_IDENTITIES] => Self::List,
            [SIGN_REQUEST, rest @ ..] => Self::Sign(Signing::parse(rest)?),
            [EXTENSION, rest @ ..] => match string(rest)? {
                (SESSION_BIND, binding) => Self::Bind(binding.to_vec().into()),
                _ => Self::OtherExtension,
            },
            _ => Self::Other,
        })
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

pub(crate) fn checked_length(length: u32) -> io::Result<usize> {
    Some(length as usize).filter(|length| *length <= MAX_AGENT_MESSAGE).ok_or(io::ErrorKind::InvalidData.into())
}

/// Splits off a string, which starts with its length.
fn string(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_be_bytes(*length) as usize)
}

pub(crate) fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}
