//! Makes copies of the user's settings for git and other tools, without their secrets.
//!
//! It reads files only through [`Caller::read`], runs no program, and writes nothing.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

/// Whose settings are read.
pub struct Caller<'a> {
    /// The home directory, which has the same path inside.
    pub home: &'a Path,
    pub variables: &'a BTreeMap<String, String>,
    /// The workspace's git directory, if it has one.
    pub git_dir: Option<&'a Path>,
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

/// What a sandbox gets.
#[derive(Debug, Default)]
pub struct Settings {
    /// One for each file that was read, and one for each that could not be used.
    pub files: Vec<FilteredFile>,
    /// Files and directories of the host's that the settings name, such as git's hooks, to show read-only.
    pub shown: Vec<PathBuf>,
    /// The caller's variables that hold settings, without their secrets.
    pub variables: BTreeMap<String, String>,
    /// One for each file that could not be used.
    pub warnings: Vec<String>,
    /// Whether git signs commits in the workspace's repository on the host. Inside it has no key, and does not.
    pub signs_commits: bool,
}

/// The copy of one file.
#[derive(Debug)]
pub struct FilteredFile {
    /// Where the host has it.
    pub source: PathBuf,
    /// Where its tool looks for it inside.
    pub at: PathBuf,
    /// `None` if nothing of it gets in.
    pub content: Option<String>,
    /// The names of the settings that were taken out. They hold no part of a secret.
    pub left_out: Vec<String>,
}

pub fn read(_: &Caller<'_>) -> Settings {
    Settings::default()
}
