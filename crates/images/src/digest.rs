//! SHA-256 digests, which name blobs, layers and images.

use std::fmt;
use std::str::FromStr;

use ring::digest::{Context, SHA256};
use sandboxd_protocol::{Error, Result, text};
use serde::{Deserialize, Serialize};

/// It is written as `sha256:` and 64 hexadecimal digits, so it is safe in a path and in a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest(pub(crate) [u8; 32]);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        let mut hasher = Hasher::new();
        hasher.update(bytes.as_ref());
        hasher.finish()
    }

    pub fn hex(&self) -> String {
        self.0.iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        let digit = |digit: u8| char::from(digit).to_digit(16).filter(|_| !digit.is_ascii_uppercase());
        let parse = || {
            let hex = word.strip_prefix("sha256:").filter(|hex| hex.len() == 64)?;
            let bytes = hex.as_bytes().chunks(2).map(|pair| u8::try_from(digit(pair[0])? << 4 | digit(pair[1])?).ok());
            bytes.collect::<Option<Vec<u8>>>()?.try_into().ok()
        };
        parse().map(Self).ok_or_else(|| {
            let word = text::escape(&*text::shorten(word, 80));
            Error::unsupported(format!("`{word}` is not a SHA-256 digest, which is the only kind that is supported"))
        })
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "sha256:{}", self.hex())
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(word: String) -> Result<Self> {
        word.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

#[derive(Clone)]
pub struct Hasher(Context);

impl Default for Hasher {
    fn default() -> Self {
        Self::new()
    }
}

impl Hasher {
    pub fn new() -> Self {
        Self(Context::new(&SHA256))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(self.0.finish().as_ref());
        Digest(bytes)
    }
}
