//! What the worker looks up for a proxy, which can open no file and reach no local service. Each call blocks.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::path::Path;

use serde_bytes::ByteBuf;

use crate::host::Host;
use crate::messages::Resolved;

/// A host's addresses by the system's resolver, which may use files, DNS or a local service.
pub fn resolve(host: &str) -> io::Result<Resolved> {
    let addresses = match Host::parse(host).map_err(io::Error::other)? {
        Host::Name(name) => (name, 0).to_socket_addrs()?.map(|found| found.ip().to_canonical()).collect(),
        Host::Address(address) => vec![address],
    };
    Ok(Resolved { addresses, own: own_addresses()? })
}

/// What HTTPS is checked against, as DER: the system's certificates, and the caller's `SSL_CERT_FILE` and `SSL_CERT_DIR`.
pub fn trusted_certificates(caller_env: &BTreeMap<String, String>) -> Vec<ByteBuf> {
    let path = |name| caller_env.get(name).map(Path::new).filter(|path| path.is_absolute());
    // Reading anything but a regular file could go on for ever.
    let file = path("SSL_CERT_FILE").filter(|file| file.is_file());
    let own = rustls_native_certs::load_certs_from_paths(file, path("SSL_CERT_DIR")).certs;
    let all = rustls_native_certs::load_native_certs().certs.into_iter().chain(own);
    all.map(|certificate| certificate.to_vec().into()).collect()
}

fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
        v4.or_else(|| address.as_sockaddr_in6().map(|address| address.ip().into()))
    });
    Ok(addresses.collect())
}
