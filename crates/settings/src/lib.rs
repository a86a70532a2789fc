//! Makes copies of the user's settings for git and other tools, without their secrets, and decides which changes to a
//! [`repository`]'s configuration may go the other way.
//!
//! It reads files only through [`Caller::read`], runs no program, and writes nothing.

mod caller;
mod collector;
mod filter;
mod formats;
mod git;
mod limits;
mod secrets;
mod ssh;
mod table;
mod urls;

use std::path::PathBuf;

pub use crate::caller::{Caller, Source};
use crate::collector::{Collector, Origin};
pub use crate::collector::{FilteredFile, Settings, secret_file_warning};
use crate::filter::Filter;
pub use crate::git::repository;
pub use crate::secrets::file_has_secret;
use crate::table::{File, TABLE, Tool};

/// Reads and filters all of the caller's settings. The same input gives the same output.
pub fn read(caller: &Caller<'_>) -> Settings {
    let mut collector = Collector::new(caller);
    if caller.has_ssh_agent {
        ssh::copy(&mut collector);
    }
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
        Ok((formats::copy(file.format, &text, &mut filter)?, filter, is_trusted && !file.in_project))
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
    if let Some(name) = filter.lost_url.take() {
        collector.settings.warnings.push(format!(
            "the variable for {name} is left out, as its URL may hold a secret, so the tool uses its default; \
            -e hands it over"
        ));
    }
    collector.set_variables(kept);
    collector.show_named(&mut filter);
}
