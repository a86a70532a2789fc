//! Hosts and ports in one spelling each, so that comparing them is enough.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use sandboxd_protocol::text;

/// The ports of an `allow` entry that names none.
pub const WEB_PORTS: [u16; 2] = [80, 443];

/// The limits of DNS.
const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Host {
    /// Lowercase ASCII without a final dot. No resolver would take it for a number.
    Name(String),
    /// Never IPv4 mapped into IPv6.
    Address(IpAddr),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

/// Why some text is not a host or a port.
pub type Malformed = &'static str;

impl Host {
    pub fn parse(word: &str) -> Result<Self, Malformed> {
        if let Some(inner) = word.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            let address: Ipv6Addr = inner.parse().map_err(|_| "the brackets hold no IPv6 address")?;
            return Ok(IpAddr::from(address).into());
        }
        let word = word.strip_suffix('.').unwrap_or(word);
        if let Ok(address) = word.parse::<IpAddr>() {
            return Ok(address.into());
        }
        if word.is_empty() {
            return Err("the host is missing");
        }
        // Four bytes a character is the most that an international name can take.
        if word.len() > 4 * MAX_NAME {
            return Err("the name is too long");
        }
        if word.chars().any(|character| character.is_ascii() && !is_name_character(character)) {
            return Err("a name has only letters, digits, `-`, `_` and `.`");
        }
        match url::Host::parse(word) {
            Ok(url::Host::Domain(name)) if name.len() > MAX_NAME => Err("the name is too long"),
            Ok(url::Host::Domain(name)) if name.split('.').any(|label| !(1..=MAX_LABEL).contains(&label.len())) => {
                Err("each part of a name has 1 to 63 characters")
            }
            Ok(url::Host::Domain(name)) if name.chars().all(is_name_character) => Ok(Self::Name(name)),
            _ => Err("it is neither a name nor an address in its usual form"),
        }
    }

    /// Whether this means "this machine", which in a sandbox is the sandbox.
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) => name == "localhost" || is_below(name, "localhost"),
            Self::Address(address) => address.is_loopback(),
        }
    }
}

impl Target {
    /// Takes `HOST:PORT`.
    pub fn parse(word: &str) -> Option<Self> {
        let (host, port) = split_port(word).ok()?;
        Some(Self { host: Host::parse(host).ok()?, port: port? })
    }

    /// The shortest `allow` entry that covers this.
    pub fn entry(&self) -> String {
        if WEB_PORTS.contains(&self.port) { self.host.to_string() } else { self.to_string() }
    }

    /// The flag that allows this, ready to paste into a shell.
    pub fn flag(&self) -> String {
        format!("--allow {}", text::quote(&self.entry()))
    }
}

/// Splits `HOST`, `HOST:PORT`, `[V6]:PORT` or a bare IPv6 address. The host is not checked.
pub fn split_port(authority: &str) -> Result<(&str, Option<u16>), Malformed> {
    match authority.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => Ok((host, Some(parse_port(port)?))),
        _ => Ok((authority, None)),
    }
}

pub fn parse_port(word: &str) -> Result<u16, Malformed> {
    let port = word.parse().ok().filter(|port| *port != 0 && !word.starts_with('+'));
    port.ok_or("a port is a number from 1 to 65535")
}

/// The `HOST[:PORT]` of a URL. Other text is returned whole.
pub fn authority(word: &str) -> &str {
    let is_scheme = |scheme: &str| {
        scheme.starts_with(|first: char| first.is_ascii_alphabetic())
            && scheme.chars().all(|character| character.is_ascii_alphanumeric() || "+-.".contains(character))
    };
    match word.split_once("://") {
        Some((scheme, rest)) if is_scheme(scheme) => {
            let authority = rest.split(['/', '\\', '?', '#']).next().unwrap_or(rest);
            authority.rsplit('@').next().unwrap_or(authority)
        }
        _ => word,
    }
}

/// Whether `name` is a subdomain of `domain`, at any depth.
pub fn is_below(name: &str, domain: &str) -> bool {
    name.strip_suffix(domain).is_some_and(|rest| rest.ends_with('.'))
}

/// A stranger's text, fit for a message.
pub fn shown(word: &str) -> String {
    text::escape(text::shorten(word, 100).as_ref())
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "-_.".contains(character)
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        Self::Address(address.to_canonical())
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(formatter),
            Self::Address(IpAddr::V4(address)) => address.fmt(formatter),
            Self::Address(IpAddr::V6(address)) => write!(formatter, "[{address}]"),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}
