//! TLS towards servers, for `fetch_url` and for hosts that have a secret. A server is checked against the caller's trust.

use std::io;
use std::sync::Arc;

use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use serde_bytes::ByteBuf;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::{WebPkiServerVerifier, verify_server_name};
use tokio_rustls::rustls::crypto::{self, CryptoProvider};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::{
    self, CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use crate::host::Host;
use crate::messages::{FromProxy, WorkerLink};

pub const HTTP_1: &[u8] = b"http/1.1";
pub const HTTP_2: &[u8] = b"h2";

pub const OWN_AUTHORITY: &str = "if its certificate is from an authority of your own, name that in SSL_CERT_FILE";

/// It is loaded at the first need.
#[derive(Default)]
pub struct Trust(OnceCell<TlsConnector>);

/// The usual checks, and like curl it also takes a self-signed certificate that is itself trusted.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

pub fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but is far lighter to build than AWS-LC")]
    Arc::new(crypto::ring::default_provider())
}

impl Trust {
    pub(crate) async fn connector(&self, worker: &Arc<WorkerLink>) -> Result<&TlsConnector> {
        self.connector_from(worker.call(FromProxy::Certificates)).await
    }

    /// `ask` gets the certificates from the worker. It is awaited only if they are not loaded yet.
    pub async fn connector_from(
        &self,
        ask: impl Future<Output = io::Result<Result<Vec<ByteBuf>>>>,
    ) -> Result<&TlsConnector> {
        let load = async {
            let step = "load the trusted certificates";
            let certificates = ask.await.step(step)??;
            if certificates.is_empty() {
                let cause = io::Error::other("there are none; install ca-certificates, or set SSL_CERT_FILE");
                return Err(Error::io(step, cause));
            }
            let trusted = certificates.into_iter().map(|der| der.into_vec().into()).collect();
            Ok(Arc::new(client_config(trusted).step(step)?).into())
        };
        self.0.get_or_try_init(|| load).await
    }
}

pub async fn connect(
    connector: &TlsConnector,
    host: &Host,
    protocols: &[&[u8]],
    stream: TcpStream,
) -> io::Result<TlsStream<TcpStream>> {
    let name = match host {
        Host::Name(name) => ServerName::try_from(name.clone()).map_err(io::Error::other)?,
        Host::Address(address) => (*address).into(),
    };
    connector.with_alpn(protocols.iter().map(|protocol| protocol.to_vec()).collect()).connect(name, stream).await
}

/// Whether a handshake failed because the server's certificate does not verify.
pub fn is_bad_certificate(cause: &io::Error) -> bool {
    matches!(cause.get_ref().and_then(|cause| cause.downcast_ref()), Some(rustls::Error::InvalidCertificate(_)))
}

fn client_config(trusted: Vec<CertificateDer<'static>>) -> io::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let usual =
        WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build().map_err(io::Error::other)?;
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let verifier = Arc::new(Verifier { usual, trusted });
    Ok(builder.map_err(io::Error::other)?.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth())
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.usual.verify_server_cert(certificate, chain, name, ocsp, now) {
            // `openssl req -x509` marks a certificate as an authority's. Its dates are checked before that is refused.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if self.trusted.contains(certificate) =>
            {
                verify_server_name(&certificate.try_into()?, name).map(|()| ServerCertVerified::assertion())
            }
            checked => checked,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
