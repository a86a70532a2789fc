//! The table of tools in `profiles/settings.toml`, which explains its keys.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use gix_glob::wildmatch::Mode;
use serde::Deserialize;

use crate::caller::Caller;

pub static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../profiles/settings.toml")).expect("the table of settings is tested")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    pub git: Tool,
    pub tools: BTreeMap<String, Tool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tool {
    /// Whether it counts only where a profile's `filesystem.settings` names it.
    pub optional: bool,
    pub files: Vec<File>,
    pub shown: Vec<String>,
    pub prefixes: Vec<String>,
    pub drop: Patterns,
    pub keep: Patterns,
    pub literal: Patterns,
    pub arguments: Patterns,
    pub commands: Patterns,
    pub paths: Patterns,
    pub references: Patterns,
    pub rules: Patterns,
    pub essential: Patterns,
    pub restrictions: Patterns,
    pub registries: Patterns,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    at: Vec<String>,
    #[serde(default)]
    from: Vec<String>,
    pub format: Format,
    /// It may be in another project, where a command could have written it.
    #[serde(default)]
    pub in_project: bool,
    #[serde(default)]
    pub set: toml::Table,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    /// `key=value` in optional sections, as npm reads it.
    Ini,
    /// As Python's `configparser` reads it.
    PythonIni,
    /// Java's.
    Properties,
    /// `key "value"`, as Yarn 1 reads it.
    Words,
    Toml,
    Yaml,
    /// Also with comments and trailing commas.
    Json,
    Xml,
    /// Prose, which comes in whole or not at all.
    Text,
    /// A pattern of file names on each line, as in `.gitignore`.
    Patterns,
    Vim,
    Lua,
    /// A statement on each line, and `#` before a comment.
    Lines,
}

/// Each pattern, with the length of its part before the first wildcard.
#[derive(Default, Deserialize)]
#[serde(from = "String")]
pub struct Patterns(Vec<(String, usize)>);

impl File {
    /// Where the host has the file, and where its tool looks inside. One beneath `$PREFIX` can be in several places.
    pub fn locate(&self, caller: &Caller<'_>) -> Vec<(PathBuf, PathBuf)> {
        if let Some(below) = self.at.iter().find_map(|at| at.strip_prefix("$PREFIX/")) {
            return caller.prefixes.iter().map(|prefix| (prefix.join(below), prefix.join(below))).collect();
        }
        let first = |paths: &[String]| paths.iter().find_map(|path| expand(caller, path));
        Vec::from_iter(first(&self.at).map(|at| (first(&self.from).unwrap_or_else(|| on_host(caller, &at)), at)))
    }

    pub fn depends_on(&self, variable: &str) -> bool {
        let mut starts = self.at.iter().chain(&self.from).filter_map(|path| path.strip_prefix('$')?.split('/').next());
        starts.any(|name| name == variable)
    }
}

impl Patterns {
    pub fn match_name(&self, name: &str) -> bool {
        self.matches(name, Mode::NO_MATCH_SLASH_LITERAL)
    }

    pub fn match_statement(&self, statement: &str) -> bool {
        self.matches(statement, Mode::empty())
    }

    fn matches(&self, text: &str, mode: Mode) -> bool {
        // Nearly all patterns differ in the first byte, and this loop is most of the time that filtering takes.
        self.0.iter().any(|(pattern, fixed)| {
            (*fixed == 0 || text.as_bytes().first() == pattern.as_bytes().first())
                && text.starts_with(&pattern[..*fixed])
                && gix_glob::wildmatch(pattern.as_str().into(), text.into(), mode)
        })
    }
}

impl From<String> for Patterns {
    fn from(list: String) -> Self {
        let patterns = list.split([',', '\n']).map(str::trim).filter(|pattern| !pattern.is_empty());
        Self(patterns.map(|it| (it.to_owned(), it.find(['*', '?', '[']).unwrap_or(it.len()))).collect())
    }
}

/// The name that patterns are matched against, from a setting's sections and key.
pub fn name(parts: &[&str]) -> String {
    let mut name = String::with_capacity(64);
    for part in parts {
        name.extend(part.chars().map(|c| if matches!(c, '_' | '/') { '-' } else { c.to_ascii_lowercase() }));
        name.push('/');
    }
    name.pop();
    name
}

/// A path that starts with `~/` or `$NAME`, unless that variable does not hold an absolute path.
pub fn expand(caller: &Caller<'_>, path: &str) -> Option<PathBuf> {
    let (start, rest) = path.split_once('/').unwrap_or((path, ""));
    let base = match start.strip_prefix('$') {
        Some(name) => Path::new(caller.variables.get(name)?),
        None => caller.home,
    };
    base.is_absolute().then(|| if rest.is_empty() { base.to_owned() } else { base.join(rest) })
}

/// Where the host has a file whose default place is `at`.
pub fn on_host(caller: &Caller<'_>, at: &Path) -> PathBuf {
    let moved = || Some(expand(caller, "$XDG_CONFIG_HOME")?.join(at.strip_prefix(caller.home.join(".config")).ok()?));
    moved().unwrap_or_else(|| at.to_owned())
}
