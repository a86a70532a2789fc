//! A sandbox's own certificate authority. Its key is only ever in the memory of the worker and of that sandbox's proxy.

use std::io;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SanType, SignatureAlgorithm,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};

use crate::host::Host;

/// Every client takes it, and a P-384 key would add a quarter to a start.
const ALGORITHM: &SignatureAlgorithm = &rcgen::PKCS_ECDSA_P256_SHA256;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const AUTHORITY_DAYS: u32 = 3650;
/// Some clients refuse a server's certificate that lasts longer than 398 days.
const SERVER_DAYS: u32 = 365;

#[derive(Clone, Serialize, Deserialize)]
pub struct Authority {
    /// DER.
    pub certificate: ByteBuf,
    /// PKCS #8.
    key: ByteBuf,
}

impl Authority {
    pub fn generate() -> io::Result<Self> {
        let key = KeyPair::generate_for(ALGORITHM).map_err(io::Error::other)?;
        let certificate = authority_params().self_signed(&key).map_err(io::Error::other)?;
        Ok(Self { certificate: certificate.der().to_vec().into(), key: key.serialize_der().into() })
    }

    /// A certificate for this one host, so that no client takes a connection for one to another.
    pub(crate) fn certify(
        &self,
        host: &Host,
    ) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), rcgen::Error> {
        let mut params = params("sandboxd proxy", SERVER_DAYS);
        params.subject_alt_names = vec![match host {
            Host::Name(name) => SanType::DnsName(name.as_str().try_into()?),
            Host::Address(address) => SanType::IpAddress(*address),
        }];
        // Python's strict checks want each of these.
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let (key, issuer) =
            (KeyPair::generate_for(ALGORITHM)?, Issuer::new(authority_params(), KeyPair::try_from(&self.key[..])?));
        Ok((params.signed_by(&key, &issuer)?.into(), PrivatePkcs8KeyDer::from(key.serialize_der()).into()))
    }
}

impl std::fmt::Debug for Authority {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Authority(..)")
    }
}

fn authority_params() -> CertificateParams {
    let mut params = params("sandboxd authority of one sandbox", AUTHORITY_DAYS);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn params(name: &str, days: u32) -> CertificateParams {
    let (mut params, now) = (CertificateParams::default(), SystemTime::now());
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = ((now - DAY).into(), (now + DAY * days).into());
    params
}
