//! A path in a sandbox, which is checked as it is made or received.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// A path as the sandbox sees it. A host path never reaches a launcher, which gets a descriptor for it.
///
/// It is absolute, with no `.`, `..`, empty part or NUL.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "ByteBuf", into = "ByteBuf")]
pub struct InsidePath(Vec<u8>);

impl InsidePath {
    pub fn new(path: &Path) -> Result<Self> {
        Self::try_from(ByteBuf::from(path.as_os_str().as_bytes()))
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }
}

impl TryFrom<ByteBuf> for InsidePath {
    type Error = Error;

    fn try_from(bytes: ByteBuf) -> Result<Self> {
        let plain = |part: &[u8]| !matches!(part, b"" | b"." | b"..") && !part.contains(&0);
        match bytes.strip_prefix(b"/") {
            Some(rest) if bytes.len() < libc::PATH_MAX as usize && rest.split(|byte| *byte == b'/').all(plain) => {
                Ok(Self(bytes.into_vec()))
            }
            _ => Err(Error::invalid(format!("{} is not a plain absolute path", Self(bytes.into_vec())))),
        }
    }
}

impl From<InsidePath> for ByteBuf {
    fn from(path: InsidePath) -> Self {
        Self::from(path.0)
    }
}

impl std::fmt::Display for InsidePath {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.as_path().display().fmt(formatter)
    }
}
