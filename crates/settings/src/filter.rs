//! Decides about each setting of one file, whatever its format, and records what it left out.

use crate::limits::{LEFT_OUT_NAMES, NAME_BYTES, VALUE_BYTES};
use crate::table::{self, Tool};
use crate::{secrets, urls};

pub struct Filter<'a> {
    tool: &'a Tool,
    pub left_out: Vec<String>,
    /// The first listed setting whose URL was left out. Its tool would go to its default registry instead.
    pub lost_url: Option<String>,
    /// The first setting that restricts its tool, and was left out.
    pub lost_restriction: Option<String>,
    /// The hosts of the package registries that kept settings name.
    pub registries: Vec<String>,
    /// The paths that kept settings name, as they are written.
    pub named: Vec<Named>,
}

pub enum Named {
    Path(String),
    /// The first word of the command in the setting of this label.
    Program {
        path: String,
        label: String,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Dropped,
    Path,
    Literal,
    Arguments,
    Command,
    Reference,
    Rule,
    Known,
    Unknown,
}

impl<'a> Filter<'a> {
    pub fn new(tool: &'a Tool) -> Self {
        Self {
            tool,
            left_out: Vec::new(),
            lost_url: None,
            lost_restriction: None,
            registries: Vec::new(),
            named: Vec::new(),
        }
    }

    /// Whether the table lists the setting as one that comes in.
    pub fn knows(&self, name: &[&str]) -> bool {
        !matches!(self.kind(name), Kind::Dropped | Kind::Unknown)
    }

    /// Whether the setting is a permission rule, or a list of them.
    pub fn is_rule(&self, name: &[&str]) -> bool {
        self.kind(name) == Kind::Rule
    }

    /// Whether the table that has the setting would be an error to its tool without it, as an index is without its URL.
    pub fn is_essential(&self, name: &[&str]) -> bool {
        name.last() == Some(&"url") || (!is_too_long(name) && self.tool.essential.match_name(&table::name(name)))
    }

    /// The value that a setting has inside, if any. `name` is its sections and its key.
    pub fn setting(&mut self, name: &[&str], value: &str) -> Option<String> {
        let kind = self.kind(name);
        let is_usable = kind != Kind::Dropped
            && value.len() <= VALUE_BYTES
            && name.iter().all(|part| is_safe_name(part))
            && (matches!(kind, Kind::Rule | Kind::Reference)
                || name.last().is_some_and(|key| !secrets::has_strong_word(key)));
        let kept = if is_usable { clean(kind, name, value) } else { None };
        match &kept {
            None => self.leave_out(label(name)),
            Some(kept) if kept != value => self.leave_out(format!("{} (a part of its value)", label(name))),
            Some(_) => {}
        }
        if kept.is_none() && kind == Kind::Known && value.contains("://") {
            self.lost_url.get_or_insert_with(|| label(name));
        }
        if kept.is_none() && self.restricts(name, value) {
            self.lost_restriction.get_or_insert_with(|| label(name));
        }
        let kept = kept?;
        if kept.contains("://") && self.tool.registries.match_name(&table::name(name)) {
            self.registries.extend(urls::web_hosts(&kept));
        }
        if kind == Kind::Path {
            self.named.push(Named::Path(kept.clone()));
        } else if kind == Kind::Command
            && let Some(program) = kept.split_whitespace().next().map(|it| it.trim_matches(['!', '"', '\'']))
            && program.contains('/')
        {
            self.named.push(Named::Program { path: program.to_owned(), label: label(name) });
        }
        Some(kept)
    }

    /// Whether a statement of a program comes in. It cannot be changed, so its URLs must be clean as they are.
    pub fn allows_statement(&self, statement: &str) -> bool {
        if statement.len() > VALUE_BYTES {
            return false;
        }
        let words = statement.split_whitespace().collect::<Vec<_>>().join(" ");
        self.tool.keep.match_statement(&words) && !self.tool.drop.match_statement(&words) && is_clean(statement)
    }

    pub fn leave_out(&mut self, label: String) {
        if self.left_out.len() < LEFT_OUT_NAMES && !self.left_out.contains(&label) {
            self.left_out.push(label);
        }
    }

    fn restricts(&self, name: &[&str], value: &str) -> bool {
        let value = if value.len() <= VALUE_BYTES { value } else { "" };
        !is_too_long(name) && self.tool.restrictions.match_statement(&format!("{}={value}", table::name(name)))
    }

    fn kind(&self, name: &[&str]) -> Kind {
        if is_too_long(name) {
            return Kind::Dropped;
        }
        let path = table::name(name);
        let Tool { drop, paths, literal, arguments, commands, references, rules, keep, .. } = self.tool;
        let lists = [
            (drop, Kind::Dropped),
            (paths, Kind::Path),
            (literal, Kind::Literal),
            (arguments, Kind::Arguments),
            (commands, Kind::Command),
            (references, Kind::Reference),
            (rules, Kind::Rule),
            (keep, Kind::Known),
        ];
        lists.into_iter().find(|(patterns, _)| patterns.match_name(&path)).map_or(Kind::Unknown, |(_, kind)| kind)
    }
}

/// Whether a text can come in as it is.
pub fn is_clean(text: &str) -> bool {
    text.len() <= VALUE_BYTES && without_secrets(text).is_some_and(|cleaned| cleaned == text)
}

/// Whether a key or the name of a section can be written to a copy.
pub fn is_safe_name(name: &str) -> bool {
    name.len() <= NAME_BYTES
        && !name.contains(char::is_control)
        && match name.contains("://") {
            true => is_clean(name),
            false => !secrets::is_token_like(name),
        }
}

/// A setting's name as it is told to the user, with `*` for each part that is more than a simple word.
pub fn label(name: &[&str]) -> String {
    if is_too_long(name) {
        return "a setting with a very long name".to_owned();
    }
    let is_word = |part: &str| {
        part.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.')) && is_safe_name(part)
    };
    let shown = |part: &&str| match part.rsplit_once(':') {
        _ if is_word(part) => (*part).to_owned(),
        // npm's `@scope:registry` and `//host/:_authToken`.
        Some((scope, key)) if scope.strip_prefix('@').is_some_and(is_word) && is_word(key) => (*part).to_owned(),
        Some((host, key)) if (host.ends_with('/') || key.starts_with('_')) && is_word(key) => format!("*:{key}"),
        _ => "*".to_owned(),
    };
    name.iter().map(shown).collect::<Vec<_>>().join(".")
}

fn is_too_long(name: &[&str]) -> bool {
    name.iter().map(|part| part.len()).sum::<usize>() > NAME_BYTES
}

fn clean(kind: Kind, name: &[&str], value: &str) -> Option<String> {
    match kind {
        Kind::Dropped => None,
        // A line of base64 can read as a key with an empty value.
        Kind::Unknown if value.is_empty() => None,
        Kind::Unknown => (secrets::is_plain(value) && !secrets::is_key_like(name.last()?)).then(|| value.to_owned()),
        Kind::Path | Kind::Literal => urls::clean(value).filter(|value| !secrets::has_known_token(value)),
        // Options can be told apart only if none is quoted, and none takes the next word.
        Kind::Arguments if !value.contains(['"', '\'']) && value.split(' ').all(|word| word.starts_with('-')) => {
            let stays = |word: &&str| is_clean(word) && !word.to_ascii_lowercase().contains("proxy");
            Some(value.split(' ').filter(stays).collect::<Vec<_>>().join(" ")).filter(|kept| !kept.is_empty())
        }
        Kind::Rule => is_clean_rule(name.last()?, value).then(|| value.to_owned()),
        Kind::Reference => secrets::is_reference(value).then(|| value.to_owned()),
        // OpenCode would not start, as the file that this includes is not inside.
        Kind::Known if value.contains("{file:") => None,
        Kind::Arguments | Kind::Command | Kind::Known => without_secrets(value),
    }
}

/// A rule is a verdict and a pattern, and either can be the key. One that forbids names the places of secrets, and one
/// that allows can be a whole command line that the user once approved.
fn is_clean_rule(key: &str, value: &str) -> bool {
    let forbids = [key, value].iter().any(|word| ["deny", "ask"].contains(word));
    // In `Bash(curl:*)`, the colon assigns nothing.
    [key, value]
        .iter()
        .all(|text| if forbids { !secrets::file_has_secret(text) } else { is_clean(&text.replace(":*", " ")) })
}

fn without_secrets(value: &str) -> Option<String> {
    urls::clean(value).filter(|cleaned| !secrets::carries_secret(cleaned))
}
