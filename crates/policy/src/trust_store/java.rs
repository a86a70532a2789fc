//! A trust store in the JKS format, which every version of Java reads, with the password that all of its `cacerts` have.

use sha1_smol::Sha1;

const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
const TRUSTED_CERTIFICATE: u32 = 2;
const PASSWORD: &str = "changeit";
/// The format has these words between the password and the content that it sums.
const SALT: &str = "Mighty Aphrodite";

/// A store that lacks its last certificate.
pub struct JavaStore {
    pub start: Vec<u8>,
    sum: Sha1,
}

impl JavaStore {
    pub fn new(certificates: Vec<&Vec<u8>>) -> Self {
        let mut start = [&MAGIC_AND_VERSION[..], &(certificates.len() as u32 + 1).to_be_bytes()].concat();
        start.extend(certificates.iter().enumerate().flat_map(|(index, der)| entry(&index.to_string(), der)));
        let password = Vec::from_iter(PASSWORD.encode_utf16().flat_map(u16::to_be_bytes));
        Self { sum: Sha1::from([&password, SALT.as_bytes(), &start].concat()), start }
    }

    /// What follows `start`.
    pub fn end_with(&self, certificate: &[u8]) -> Vec<u8> {
        let (mut end, mut sum) = (entry("sandboxd", certificate), self.sum.clone());
        sum.update(&end);
        end.extend(sum.digest().bytes());
        end
    }
}

impl std::fmt::Debug for JavaStore {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("JavaStore(..)")
    }
}

fn entry(alias: &str, der: &[u8]) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let (date, length) = ([0; 8], (der.len() as u32).to_be_bytes());
    [&TRUSTED_CERTIFICATE.to_be_bytes()[..], &text(alias), &date, &text("X.509"), &length, der].concat()
}
