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
use crate::filter::{Filter, Named};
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
    let wanted =
        TABLE.tools.iter().filter(|(name, tool)| !tool.optional || caller.optional_tools.contains(&name.as_str()));
    for (_, tool) in wanted {
        show_directories(&mut collector, tool);
        for file in &tool.files {
            file.locate(caller).into_iter().for_each(|paths| copy_file(&mut collector, tool, file, paths));
        }
        copy_variables(&mut collector, tool);
    }
    collector.finish()
}

/// The tools whose settings are read only on request.
pub fn optional_tools() -> impl Iterator<Item = &'static str> + Clone {
    TABLE.tools.iter().filter(|(_, tool)| tool.optional).map(|(name, _)| name.as_str())
}

/// Whether a variable says where a file of settings is.
pub fn locates_a_file(variable: &str) -> bool {
    ["GIT_CONFIG_GLOBAL", "XDG_CONFIG_HOME"].contains(&variable)
        || TABLE.tools.values().flat_map(|tool| &tool.files).any(|file| file.depends_on(variable))
}

fn copy_file(collector: &mut Collector<'_>, tool: &Tool, file: &File, (source, at): (PathBuf, PathBuf)) {
    let empty = || (!file.set.is_empty()).then(|| Source { text: String::new(), is_trusted: true });
    let Some(read) = collector.read(&source).map(|found| found.or_else(empty)).transpose() else { return };
    let copy = |Source { text, is_trusted }| {
        let mut filter = Filter::new(tool);
        Ok((formats::copy(file, &text, &mut filter)?, filter, is_trusted && !file.in_project))
    };
    match read.and_then(copy) {
        Ok((content, filter, is_trusted)) => collector.add(Origin { source, at, is_trusted }, content, filter),
        Err(reason) => {
            let only_set = empty().and_then(|empty| copy(empty).ok()).map(|(content, ..)| content);
            collector.replace(source, at, &reason, only_set);
        }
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
            if let Some(label) = filter.lost_url.take() {
                collector.settings.warnings.push(format!(
                    "the variable {prefix}{label} is left out, as its URL may hold a secret, so the tool uses its \
                    default; -e hands it over"
                ));
            }
        }
    }
    collector.set_variables(kept);
    collector.show_named(&mut filter);
    collector.settings.registries.extend(filter.registries);
}

fn show_directories(collector: &mut Collector<'_>, tool: &Tool) {
    let mut filter = Filter::new(tool);
    filter.named.extend(tool.shown.iter().cloned().map(Named::Path));
    collector.show_named(&mut filter);
}
