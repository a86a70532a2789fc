//! Loads a file of git's configuration with all that it includes, whatever the conditions, and judges conditions.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gix_glob::wildmatch::Mode;

use super::document::Document;
use super::syntax::Section;
use crate::caller::{Caller, Source};
use crate::collector::{Collector, printable};
use crate::limits::{INCLUDE_DEPTH, INCLUDES, INCLUDES_IN_A_FILE, NAME_BYTES};
use crate::{filter, secrets, urls};

pub struct Loaded {
    pub source: PathBuf,
    /// Or why it cannot be used.
    pub config: Result<Config, String>,
}

pub struct Config {
    pub sections: Vec<Section>,
    pub is_trusted: bool,
    /// The included files that exist, by the index of the section and of the entry in it.
    pub included: BTreeMap<(usize, usize), Loaded>,
}

#[derive(Default)]
pub struct Loader {
    /// The files that are being loaded, outermost first. Their text tells them apart, since links give one many paths.
    open: Vec<(PathBuf, String)>,
    followed: usize,
}

impl Loader {
    /// `None` if there is no such file.
    pub fn load(&mut self, collector: &mut Collector<'_>, source: PathBuf) -> Option<Loaded> {
        let file = collector.read(&source).transpose()?;
        Some(self.parse(collector, source, file))
    }

    /// Loads what `sections` include. Relative paths start at `dir`.
    pub fn follow(
        &mut self,
        collector: &mut Collector<'_>,
        sections: &[Section],
        dir: &Path,
    ) -> Result<BTreeMap<(usize, usize), Loaded>, String> {
        let mut paths = Vec::new();
        for (outer, section) in sections.iter().enumerate() {
            let includes = section.entries.iter().enumerate().filter(|(_, (key, _))| section.is_include(key));
            paths.extend(includes.filter_map(|(inner, (_, path))| Some(((outer, inner), path.as_deref()?))));
        }
        if paths.len() > INCLUDES_IN_A_FILE {
            return Err(format!("includes more than {INCLUDES_IN_A_FILE} files"));
        }
        let mut included = BTreeMap::new();
        for (place, path) in paths.into_iter().filter(|(_, path)| !path.is_empty()) {
            self.followed += 1;
            let path = path.strip_prefix("~/").map_or_else(|| dir.join(path), |rest| collector.caller.home.join(rest));
            let path: PathBuf = path.components().collect();
            if let Some(file) = collector.read(&path).transpose() {
                self.check_nesting(&file)?;
                included.insert(place, self.parse(collector, path, file));
            }
            // Each open file fails here in turn, so the outermost one gets the warning.
            if self.followed > INCLUDES {
                return Err(format!("leads to more than {INCLUDES} includes"));
            }
        }
        Ok(included)
    }

    fn parse(&mut self, collector: &mut Collector<'_>, source: PathBuf, file: Result<Source, String>) -> Loaded {
        let config = file.and_then(|Source { text, is_trusted }| {
            let sections = Document::parse(text.as_bytes())?.into_sections();
            self.open.push((source.clone(), text));
            let dir = source.parent().unwrap_or(&source);
            let included = if is_trusted { self.follow(collector, &sections, dir) } else { Ok(BTreeMap::new()) };
            self.open.pop();
            Ok(Config { sections, is_trusted, included: included? })
        });
        Loaded { source, config }
    }

    fn check_nesting(&self, next: &Result<Source, String>) -> Result<(), String> {
        match self.open.iter().position(|(_, text)| next.as_ref().is_ok_and(|next| next.text == *text)) {
            Some(index) if index + 1 == self.open.len() => Err("includes itself".to_owned()),
            Some(index) => Err(format!("includes itself through {}", printable(&self.open[index].0))),
            None if self.open.len() > INCLUDE_DEPTH => Err(format!("nests includes more than {INCLUDE_DEPTH} deep")),
            None => Ok(()),
        }
    }
}

/// The condition that means the same in a copy as `condition` does in a file in `dir`, unless it has a secret.
pub fn condition_inside(condition: &str, dir: &Path) -> Option<String> {
    if condition.len() > NAME_BYTES || secrets::has_known_token(condition) {
        return None;
    }
    if let Some(url) = condition.strip_prefix("hasconfig:remote.*.url:") {
        let url = urls::clean(url).filter(|url| filter::is_safe_name(url))?;
        return Some(format!("hasconfig:remote.*.url:{url}"));
    }
    match condition.split_once(':')? {
        (kind @ ("gitdir" | "gitdir/i"), pattern) if pattern.starts_with("./") => {
            Some(format!("{kind}:{}{}", escape_glob(dir), &pattern[1..])).filter(|it| !it.contains('\n'))
        }
        ("gitdir" | "gitdir/i" | "onbranch", _) => Some(condition.to_owned()),
        _ => None,
    }
}

/// Whether a condition from [`condition_inside`] can hold in the workspace. Only `gitdir` is known beforehand.
pub fn may_hold(condition: &str, caller: &Caller<'_>) -> bool {
    let (pattern, case) = match condition.split_once(':') {
        Some(("gitdir", pattern)) => (pattern, Mode::empty()),
        Some(("gitdir/i", pattern)) => (pattern, Mode::IGNORE_CASE),
        _ => return true,
    };
    let mut pattern = match pattern.strip_prefix("~/") {
        Some(rest) => format!("{}/{rest}", escape_glob(caller.home)),
        None if pattern.starts_with('/') => pattern.to_owned(),
        None => format!("**/{pattern}"),
    };
    if pattern.ends_with('/') {
        pattern.push_str("**");
    }
    caller.git_dir.and_then(Path::to_str).is_some_and(|git_dir| {
        gix_glob::wildmatch(pattern.as_str().into(), git_dir.into(), Mode::NO_MATCH_SLASH_LITERAL | case)
    })
}

fn escape_glob(dir: &Path) -> String {
    let dir = dir.to_string_lossy();
    let escaped = |c| matches!(c, '*' | '?' | '[' | '\\').then_some('\\').into_iter().chain([c]);
    dir.trim_end_matches('/').chars().flat_map(escaped).collect()
}
