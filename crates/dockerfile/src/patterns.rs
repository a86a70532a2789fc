//! Wildcards in the sources of `COPY`, and the patterns of a `.dockerignore`.
//!
//! Unlike git's, a pattern starts at the top, and an exception can bring back a file of an ignored directory.

use regex::{Regex, RegexSet};
use sandboxd_protocol::{Error, Result, text};

use crate::{limits, lines, paths};

const SPECIAL: [char; 4] = ['*', '?', '[', '\\'];

/// A pattern for one name.
pub struct Wildcard(Regex);

#[derive(Debug, Clone, Default)]
pub struct Patterns {
    /// Each matches a path, and all beneath it.
    set: RegexSet,
    /// For each, its text if it is an exception.
    exceptions: Vec<Option<String>>,
}

impl Wildcard {
    pub fn is_in(path: &str) -> bool {
        path.contains(&SPECIAL[..3])
    }

    pub fn new(pattern: &str) -> Result<Self> {
        Regex::new(&format!("(?s)^{}$", translate(pattern)?)).map(Self).map_err(|_| malformed(pattern))
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        self.0.is_match(&String::from_utf8_lossy(name))
    }
}

impl Patterns {
    /// `name` is the file's, for messages.
    pub fn read(name: &str, content: &[u8]) -> Result<Self> {
        let text = lines::decode(name, content)?;
        let numbered = text.lines().zip(1..).filter(|(line, _)| !line.starts_with('#') && !line.trim().is_empty());
        Self::new(numbered.clone().map(|(line, _)| line)).map_err(|error| {
            let blame = |(line, number)| Some(lines::at(&format!("{name}:{number}"), Self::new([line]).err()?));
            numbered.take(limits::PATTERNS).find_map(blame).unwrap_or_else(|| lines::at(name, error))
        })
    }

    /// One that starts with `!` is an exception. The last that matches a path decides.
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let (mut expressions, mut exceptions, mut last) = (Vec::new(), Vec::new(), "");
        for written in patterns {
            let exception = written.trim().strip_prefix('!').map(str::trim);
            if exception == Some("") {
                return Err(Error::invalid("`!` needs a pattern after it"));
            }
            if expressions.len() == limits::PATTERNS {
                return Err(too_many());
            }
            let pattern = paths::clean(exception.unwrap_or(written.trim()));
            expressions.push(format!("(?s)^{}(?:/|$)", translate(&pattern)?));
            exceptions.push(exception.map(|_| pattern));
            last = written;
        }
        match RegexSet::new(expressions) {
            Ok(set) => Ok(Self { set, exceptions }),
            Err(regex::Error::Syntax(_)) => Err(malformed(last)),
            Err(_) => Err(too_many()),
        }
    }

    /// Also ignores these paths, whatever exceptions there are.
    pub fn and_paths(mut self, paths: &[&[u8]]) -> Result<Self> {
        let exact = paths.iter().map(|path| format!("^{}(?:/|$)", regex::escape(&String::from_utf8_lossy(path))));
        let set = RegexSet::new(self.set.patterns().iter().cloned().chain(exact)).map_err(|_| too_many())?;
        self.exceptions.resize(set.len(), None);
        Ok(Self { set, ..self })
    }

    /// `path` has no slash at either end.
    pub fn ignores(&self, path: &[u8]) -> bool {
        let last = || self.set.matches(&String::from_utf8_lossy(path)).iter().next_back();
        !path.is_empty() && !self.set.is_empty() && last().is_some_and(|last| self.exceptions[last].is_none())
    }

    /// Whether it is certain that a directory is ignored with all that is beneath it.
    pub fn ignores_tree(&self, path: &[u8]) -> bool {
        let directory = String::from_utf8_lossy(path) + "/";
        let may_be_beneath = |pattern: &String| {
            let plain = pattern.split(SPECIAL).next().unwrap_or_default();
            (plain.starts_with(&*directory) || (directory.starts_with(plain) && plain != pattern))
                && (pattern.contains("**") || pattern.matches('/').count() >= directory.matches('/').count())
        };
        self.ignores(path) && !self.exceptions.iter().flatten().any(may_be_beneath)
    }
}

/// A pattern that matches only this path. Its final slash keeps a space before that from being trimmed.
pub fn literal(path: &str) -> String {
    path.split('/').map(|name| String::from_iter(name.chars().flat_map(|it| ['\\', it]).chain(['/']))).collect()
}

/// Into a regular expression. The syntax is that of Go's `filepath.Match`, and `**` for any number of directories.
fn translate(pattern: &str) -> Result<String> {
    let (mut expression, mut rest, mut is_in_class) = (String::new(), pattern.chars().peekable(), false);
    let literal = |character: char| regex::escape(character.encode_utf8(&mut [0; 4]));
    while let Some(character) = rest.next() {
        match (character, is_in_class) {
            ('\\', _) => expression += &literal(rest.next().ok_or_else(|| malformed(pattern))?),
            ('*', false) if rest.next_if_eq(&'*').is_some() => {
                let is_whole_name = rest.next_if_eq(&'/').is_some();
                expression += match rest.peek() {
                    None => ".*",
                    // Docker takes `**.log` for any path with that ending.
                    Some(_) if expression.is_empty() && !is_whole_name => ".*",
                    Some(_) => "(?:.*/)?",
                };
            }
            ('*', false) => expression += "[^/]*",
            ('?', false) => expression += "[^/]",
            ('[', false) => {
                expression += if rest.next_if_eq(&'^').is_some() { "[^/" } else { "[" };
                is_in_class = true;
            }
            (']' | '-', true) => {
                expression.push(character);
                is_in_class = character == '-';
            }
            _ => expression += &literal(character),
        }
    }
    if is_in_class { Err(malformed(pattern)) } else { Ok(expression) }
}

fn too_many() -> Error {
    Error::limit(format!("the limit is {} short patterns; use fewer", limits::PATTERNS))
}

fn malformed(pattern: &str) -> Error {
    let pattern = text::shorten(pattern, 200);
    Error::invalid(format!("the pattern `{pattern}` is malformed; write `[[]` for a plain `[`"))
}
