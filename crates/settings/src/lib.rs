//! Makes copies of the user's settings for git and other tools, without their secrets.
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
use crate::table::{File, TABLE, Tool};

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

/// Reads and filters all of the caller's settings. The same input gives the same output.
pub fn read(caller: &Caller<'_>) -> Settings {
    let mut collector = Collector::new(caller);
    git::copy(&mut collector);
    for tool in TABLE.tools.values() {
        for file in &tool.files {
            copy_file(&mut collector, tool, file);
        }
        copy_variables(&mut collector, tool);
    }
    collector.finish()
}

fn copy_file(collector: &mut Collector<'_>, tool: &Tool, file: &File) {
    let Some((source, at)) = file.locate(collector.caller) else { return };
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
