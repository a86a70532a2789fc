//! The caller's own HTTP proxy, upstream of ours: which connections go through it, and the CONNECT that opens a tunnel.
//!
//! A proxy's URL may hold a password, so no message repeats it.

use std::collections::BTreeMap;
use std::io;

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use sandboxd_protocol::Error;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::processes::Denial;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use url::Url;

use crate::host::{self, Host, Target};
use crate::refusal::{Failure, denial};

/// The head of a proxy's answer is a line or a few.
const MAX_ANSWER: usize = 8192;
const MAX_ANSWER_HEADERS: usize = 64;

/// The proxy variables that are set, by their lowercase names. They are parsed when a connection needs them.
#[derive(Debug, Serialize, Deserialize)]
pub struct Upstreams(BTreeMap<String, String>);

#[derive(Debug, PartialEq, Eq)]
pub struct Upstream {
    pub at: Target,
    authorization: Option<String>,
    variable: &'static str,
}

impl Upstreams {
    pub fn new(caller_env: &BTreeMap<String, String>) -> Self {
        let set = |name: &str| caller_env.get(name).map(|value| value.trim()).filter(|value| !value.is_empty());
        let read =
            |name: &'static str| Some((name.to_owned(), set(name).or_else(|| set(&name.to_uppercase()))?.to_owned()));
        Self(["http_proxy", "https_proxy", "all_proxy", "no_proxy"].into_iter().filter_map(read).collect())
    }

    /// A proxy that cannot be used is a refusal. Going round it is for the caller to choose.
    pub(crate) fn choose(&self, target: &Target) -> Result<Option<Upstream>, Denial> {
        let variables: &[&'static str] = match target.port {
            80 => &["http_proxy", "all_proxy"],
            443 => &["https_proxy", "all_proxy"],
            _ => &["https_proxy", "all_proxy", "http_proxy"],
        };
        let is_exempt = target.host.is_loopback()
            || self.0.get("no_proxy").is_some_and(|list| list.split([',', ' ']).any(|entry| exempts(entry, target)));
        let chosen =
            variables.iter().find_map(|variable| Some((*variable, self.0.get(*variable)?))).filter(|_| !is_exempt);
        let Some((variable, url)) = chosen else { return Ok(None) };
        Upstream::parse(variable, url).map(Some).ok_or_else(|| {
            let hint = format!("{variable} is not an http:// proxy; change it, or add {} to no_proxy", target.host);
            denial(target, hint)
        })
    }
}

impl Upstream {
    fn parse(variable: &'static str, url: &str) -> Option<Self> {
        let url = if url.contains("://") { Url::parse(url) } else { Url::parse(&format!("http://{url}")) };
        let url = url.ok().filter(|url| url.scheme() == "http")?;
        let at = Target { host: Host::parse(url.host_str()?).ok()?, port: url.port_or_known_default()? };
        Some(Self { at, authorization: basic_authorization(&url), variable })
    }

    /// Turns a connection to the proxy into one to `target`.
    pub async fn tunnel(&self, mut stream: TcpStream, target: &Target) -> Result<TcpStream, Failure> {
        let credentials = self.authorization.as_ref().map(|value| format!("Proxy-Authorization: {value}\r\n"));
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", credentials.unwrap_or_default());
        let step = || format!("connect to {target} through the proxy {}", self.at);
        stream.write_all(request.as_bytes()).await.step_with(step)?;
        match read_status(&mut stream).await.step_with(step)? {
            200..300 => Ok(stream),
            status @ 400..500 => {
                let advice = match status {
                    407 => "put the right USER:PASSWORD@ in its URL".into(),
                    _ => format!("have it allowed there, or add {} to no_proxy", target.host),
                };
                Err(denial(target, format!("the proxy in {} answered {status}; {advice}", self.variable)).into())
            }
            status => Err(Error::io(step(), io::Error::other(format!("it answered {status}"))).into()),
        }
    }
}

/// The header value for the user and password in a URL.
pub fn basic_authorization(url: &Url) -> Option<String> {
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    (pair != ":").then(|| format!("Basic {}", BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<u8>>())))
}

/// Reads a byte at a time, because what follows the head is the server's.
async fn read_status(stream: &mut TcpStream) -> io::Result<u16> {
    let mut head = Vec::new();
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") && head.len() < MAX_ANSWER {
        head.push(stream.read_u8().await?);
    }
    let mut headers = [httparse::EMPTY_HEADER; MAX_ANSWER_HEADERS];
    let mut answer = httparse::Response::new(&mut headers);
    let is_whole = answer.parse(&head).is_ok_and(|status| status.is_complete());
    answer.code.filter(|_| is_whole).ok_or_else(|| io::Error::other("its answer is not HTTP"))
}

/// One entry of `no_proxy`: `*`, a range, an address, or a domain with all below it; the last two may have a port.
fn exempts(entry: &str, target: &Target) -> bool {
    if let (Ok(range), Host::Address(address)) = (entry.parse::<IpNet>(), &target.host) {
        return range.contains(address);
    }
    let Ok((listed, port)) = host::split_port(entry) else { return false };
    let covers_host = match (Host::parse(listed.trim_start_matches(['*', '.'])), &target.host) {
        (Ok(Host::Name(domain)), Host::Name(name)) => *name == domain || host::is_below(name, &domain),
        (Ok(listed), host) => listed == *host,
        (Err(_), _) => listed == "*",
    };
    covers_host && port.is_none_or(|port| port == target.port)
}

#[cfg(test)]
mod tests;
