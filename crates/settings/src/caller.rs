//! What the settings are read from.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

/// Whose settings are read.
pub struct Caller<'a> {
    /// The home directory, which has the same path inside.
    pub home: &'a Path,
    pub variables: &'a BTreeMap<String, String>,
    /// Those of [`crate::optional_tools`] that are wanted.
    pub optional_tools: &'a [&'a str],
    /// The workspace's git directory, if it has one.
    pub git_dir: Option<&'a Path>,
    /// The directories above each `bin` on `PATH` that is shown and is not the system's.
    pub prefixes: &'a [PathBuf],
    /// Whether the sandbox can sign with the keys in the caller's SSH agent.
    pub has_ssh_agent: bool,
    /// Whether the sandbox sees a path of the host's already.
    pub is_shown: &'a dyn Fn(&Path) -> bool,
    /// Reads a regular file of bounded size, with any BOM removed and LF for each line end. A file that is missing, or
    /// that the user has hidden, gives `NotFound`.
    pub read: &'a dyn Fn(&Path) -> io::Result<Source>,
}

/// A file of settings on the host.
pub struct Source {
    pub text: String,
    /// Whether it is out of a command's reach. If not, no path that it names is read or shown.
    pub is_trusted: bool,
}
