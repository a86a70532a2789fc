//! One entry of `allow`, of `deny` or of a secret's `hosts`. No I/O.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::host::{self, Host, Malformed, Target, WEB_PORTS};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    pub pattern: Pattern,
    /// Without one, an `allow` entry means the web's ports and a `deny` entry means all.
    pub port: Option<u16>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Pattern {
    Name(String),
    Below(String),
    Range(IpNet),
}

impl Entry {
    pub fn parse(word: &str) -> Result<Self, Malformed> {
        let word = word.trim();
        if let Ok(range) = word.parse::<IpNet>() {
            return Ok(Self { pattern: Pattern::Range(canonical(range)), port: None });
        }
        let (host, port) = host::split_port(host::authority(word))?;
        let pattern = match host.strip_prefix("*.") {
            _ if host == "*" => return Err("`*` alone is no rule (--net host allows everything)"),
            Some(domain) => match Host::parse(domain)? {
                Host::Name(domain) => Pattern::Below(domain),
                Host::Address(_) => return Err("`*.` goes before a name"),
            },
            None => match Host::parse(host)? {
                Host::Name(name) => Pattern::Name(name),
                Host::Address(address) => Pattern::Range(address.into()),
            },
        };
        Ok(Self { pattern, port })
    }

    pub fn parse_allowed(word: &str) -> Result<Self, Malformed> {
        let entry = Self::parse(word)?;
        match entry.pattern {
            Pattern::Range(range) if range.prefix_len() < range.max_prefix_len() => {
                Err("only network.deny takes a range of addresses")
            }
            Pattern::Range(range) if !is_one_machine(range.addr()) => Err("that is not the address of one machine"),
            _ => Ok(entry),
        }
    }

    pub fn allowed_ports(&self) -> impl Iterator<Item = u16> {
        self.port.into_iter().chain(WEB_PORTS.into_iter().filter(|_| self.port.is_none()))
    }

    pub fn allows(&self, target: &Target) -> bool {
        self.allowed_ports().any(|port| port == target.port) && self.pattern.matches(&target.host)
    }

    pub fn refusal(&self) -> String {
        format!("network.deny has `{self}`, which wins over --allow; remove it from the profile")
    }
}

impl Pattern {
    pub fn matches(&self, host: &Host) -> bool {
        match (self, host) {
            (Self::Name(listed), Host::Name(name)) => listed == name,
            (Self::Below(domain), Host::Name(name)) => host::is_below(name, domain),
            (Self::Range(range), Host::Address(address)) => range.contains(address),
            _ => false,
        }
    }
}

impl std::fmt::Display for Entry {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.pattern {
            Pattern::Name(name) => name.fmt(formatter),
            Pattern::Below(domain) => write!(formatter, "*.{domain}"),
            Pattern::Range(range) if range.prefix_len() < range.max_prefix_len() => range.fmt(formatter),
            Pattern::Range(range) => Host::from(range.addr()).fmt(formatter),
        }?;
        self.port.map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}

/// A range of mapped addresses as the IPv4 range that it is, because a [`Host`] is never mapped.
fn canonical(range: IpNet) -> IpNet {
    let mapped = range.prefix_len().checked_sub(96).filter(|_| range.addr().to_canonical().is_ipv4());
    mapped.and_then(|prefix| IpNet::new(range.addr().to_canonical(), prefix).ok()).unwrap_or(range)
}

fn is_one_machine(address: IpAddr) -> bool {
    let needs_zone = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    !address.is_unspecified() && !address.is_multicast() && address != IpAddr::from([255; 4]) && !needs_zone
}
