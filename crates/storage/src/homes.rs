//! Home directories that last, each under a name.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use sandboxd_protocol::{Error, Result};

/// A named home. It cannot be removed while this exists.
#[derive(Debug)]
pub struct Home {
    /// The directory that a sandbox gets.
    pub dir: OwnedFd,
}

pub fn check_name(_name: &str) -> Result<()> {
    Ok(())
}

impl Home {
    /// Makes it if need be, and brings its copies of the user's settings up to date. Their paths are from its top.
    pub fn open(_state: &Path, _name: &str, _settings: &[(PathBuf, String)]) -> Result<Self> {
        Err(Error::unsupported("named homes are not built"))
    }
}
