//! Makes copies of the user's settings for git and other tools, without their secrets, and decides which changes to a
//! [`repository`]'s configuration may go the other way.
//!
//! It reads files only through [`Caller::read`], runs no program, and writes nothing.

mod collector;
mod filter;
mod formats;
mod git;
mod limits;
mod secrets;
mod table;
mod urls;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use crate::collector::{Collector, Origin};
use crate::filter::Filter;
pub use crate::git::repository;
use crate::table::{File, TABLE, Tool};

/// Whose settings are read.
pub struct Caller<'a> {
    /// The home directory, which has the same path inside.
    pub home: &'a Path,
    pub variables: &'a BTreeMap<String, String>,
    /// The workspace's git directory, if it has one.
    pub git_dir: Option<&'a Path>,
    /// The directories above each `bin` on `PATH` that is shown and is not the system's.
    pub prefixes: &'a [PathBuf],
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
#[derive(Debug, Clone)]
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

/// Reads and filters all of the caller's settings. The same input gives the same output.
pub fn read(caller: &Caller<'_>) -> Settings {
    let mut collector = Collector::new(caller);
    git::copy(&mut collector);
    for tool in TABLE.tools.values() {
        for file in &tool.files {
            file.locate(caller).into_iter().for_each(|paths| copy_file(&mut collector, tool, file, paths));
        }
        copy_variables(&mut collector, tool);
    }
    collector.finish()
}

/// Whether a variable says where a file of settings is.
pub fn locates_a_file(variable: &str) -> bool {
    ["GIT_CONFIG_GLOBAL", "XDG_CONFIG_HOME"].contains(&variable)
        || TABLE.tools.values().flat_map(|tool| &tool.files).any(|file| file.depends_on(variable))
}

fn copy_file(collector: &mut Collector<'_>, tool: &Tool, file: &File, (source, at): (PathBuf, PathBuf)) {
    let Some(read) = collector.read(&source).transpose() else { return };
    let copy = read.and_then(|Source { text, is_trusted }| {
        let mut filter = Filter::new(tool);
        Ok((formats::copy(file.format, &text, &mut filter)?, filter, is_trusted))
    });
    match copy {
        Ok((content, filter, is_trusted)) => collector.add(Origin { source, at, is_trusted }, content, filter),
        Err(reason) => collector.refuse(source, at, &reason),
    }
}

fn copy_variables(collector: &mut Collector<'_>, tool: &Tool) {
    let mut filter = Filter::new(tool);
    let mut kept = Vec::new();
    for prefix in &tool.prefixes {
        for (name, value) in collector.caller.variables {
            let Some(key) = name.strip_prefix(prefix) else { continue };
            if prefix.is_empty() && (name.contains(char::is_lowercase) || !filter.knows(&[key])) {
                continue;
            }
            kept.extend(filter.setting(&[key], value).map(|value| (name.clone(), value)));
        }
    }
    collector.set_variables(kept);
    collector.show_named(&mut filter);
}
