//! Has the HTTP client look hosts up through [`name_service`].

use std::net::{IpAddr, SocketAddr};

use ureq::Error;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::NextTimeout;

use crate::name_service;

/// The most that the client takes.
const ADDRESSES: usize = 16;

#[derive(Debug)]
pub struct SystemResolver;

impl Resolver for SystemResolver {
    fn resolve(&self, uri: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        let place =
            uri.scheme().zip(uri.authority()).and_then(|(scheme, it)| DefaultResolver::host_and_port(scheme, it));
        let (host, port) = place.as_deref().and_then(|place| place.rsplit_once(':')).ok_or(Error::HostNotFound)?;
        let (host, port) = (host.trim_matches(['[', ']']), port.parse().map_err(|_| Error::HostNotFound)?);
        let addresses =
            host.parse::<IpAddr>().map_or_else(|_| name_service::addresses(host), |address| Ok(vec![address]))?;
        let mut found = self.empty();
        addresses.into_iter().take(ADDRESSES).for_each(|address| found.push(SocketAddr::new(address, port)));
        if found.is_empty() { Err(Error::HostNotFound) } else { Ok(found) }
    }
}
