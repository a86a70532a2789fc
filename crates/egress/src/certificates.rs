//! The certificates that the proxy shows to clients, for the hosts that have a secret.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_rustls::rustls::ServerConfig;

use crate::host::Host;
use crate::secrets::authority::Authority;
use crate::tls;

/// Under a wildcard, a sandbox can ask for any number.
const MAX_CERTIFICATES: usize = 256;

pub struct Certificates {
    authority: Authority,
    made: Mutex<HashMap<Host, Arc<ServerConfig>>>,
}

impl Certificates {
    pub fn new(authority: Authority) -> Self {
        Self { authority, made: Mutex::default() }
    }

    pub fn config(&self, host: &Host) -> Result<Arc<ServerConfig>, Box<dyn std::error::Error>> {
        let mut made = self.made.lock();
        if let Some(config) = made.get(host) {
            return Ok(config.clone());
        }
        let (certificate, key) = self.authority.certify(host)?;
        let builder = ServerConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions()?;
        let mut config = builder.with_no_client_auth().with_single_cert(vec![certificate], key)?;
        config.alpn_protocols = [tls::HTTP_2, tls::HTTP_1, b"http/1.0"].map(<[u8]>::to_vec).into();
        if made.len() == MAX_CERTIFICATES {
            made.clear();
        }
        Ok(made.entry(host.clone()).or_insert(config.into()).clone())
    }
}
