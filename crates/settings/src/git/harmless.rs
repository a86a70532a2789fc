//! Decides whether a value in a repository's configuration is harmless: it makes git run nothing, and read or write no
//! other place. The keys are in `profiles/git.toml`.

use std::path::Path;
use std::sync::LazyLock;

use serde::Deserialize;

use super::document::{Key, Values};
use crate::limits::{NAME_BYTES, VALUE_BYTES};
use crate::table::{self, Patterns};

static KEYS: LazyLock<Keys> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../profiles/git.toml")).expect("the table of git's keys is tested")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    word: Patterns,
    text: Patterns,
    reference: Patterns,
    remote: Patterns,
    refspec: Patterns,
    url: Patterns,
    initial: Patterns,
}

/// Whether the host's git may fetch from and push to the repository at an absolute path.
pub type IsSafeRepository<'a> = &'a dyn Fn(&Path) -> bool;

pub fn is_url(key: &Key) -> bool {
    KEYS.url.match_name(&table::name(&key.parts()))
}

pub fn is_initial(key: &Key) -> bool {
    KEYS.initial.match_name(&table::name(&key.parts()))
}

/// Whether `key` may have `values` in the configuration `config`. With none, whether it may be removed.
pub fn is_harmless(key: &Key, values: &[Option<String>], config: &Values, is_safe: IsSafeRepository<'_>) -> bool {
    let subsection = key.subsection.as_deref();
    // A remote whose name is a URL or a path would take over commands that name that place.
    let is_named_plainly = |name| if key.section == "remote" { is_name(name) } else { is_reference(name) };
    if !subsection.is_none_or(is_named_plainly) {
        return false;
    }
    let has_url = |remote: &str| {
        config.contains_key(&Key { section: "remote".into(), subsection: Some(remote.into()), name: "url".into() })
    };
    let is_refspec = |refspec: &str| {
        refspec.strip_prefix('+').unwrap_or(refspec).split_once(':').is_some_and(|(from, to)| {
            let is_own = to.starts_with(&format!("refs/remotes/{}/", subsection.unwrap_or_default()));
            is_own && [from, to].iter().all(|side| is_reference(&side.replacen('*', "x", 1)))
        })
    };
    type Check<'a> = &'a dyn Fn(&str) -> bool;
    let kinds: [(&Patterns, Check<'_>); 6] = [
        (&KEYS.word, &|word| has_only(word, "-_.,: ")),
        (&KEYS.text, &|text| !text.contains(|c: char| is_odd(c) && c != '\n' && c != '\t')),
        (&KEYS.reference, &is_reference),
        (&KEYS.remote, &|remote| remote == "." || (is_name(remote) && has_url(remote))),
        (&KEYS.refspec, &is_refspec),
        (&KEYS.url, &|url| is_address(url) || (url.starts_with('/') && !url.contains(is_odd) && is_safe(url.as_ref()))),
    ];
    let name = table::name(&key.parts());
    kinds.iter().find(|(keys, _)| keys.match_name(&name)).is_some_and(|(keys, fits)| {
        values.iter().all(|value| match value {
            Some(value) => value.len() <= VALUE_BYTES && fits(value),
            None => std::ptr::eq(*keys, &KEYS.word),
        })
    })
}

/// A control character, what stands for a byte that is not UTF-8, or what starts a section or a value. The host's file is
/// written in place, so a git that reads it just then could start to parse in the middle of a line.
fn is_odd(character: char) -> bool {
    character.is_control() || matches!(character, char::REPLACEMENT_CHARACTER | '[' | '=')
}

fn has_only(text: &str, punctuation: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// The name of a remote, a user or a host. It cannot be taken for an option.
fn is_name(name: &str) -> bool {
    name.len() <= NAME_BYTES && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && has_only(name, "-_.")
}

fn is_reference(name: &str) -> bool {
    (1..=NAME_BYTES).contains(&name.len())
        && !name.starts_with(['-', '/'])
        && !name.contains("..")
        && !name.contains(|c: char| is_odd(c) || "~^:?*\\".contains(c))
}

/// `SCHEME://[USER@]HOST[:PORT]/PATH` or `[USER@]HOST:PATH`. Any other scheme names a program for git to run.
fn is_address(url: &str) -> bool {
    let parts = match url.split_once("://") {
        Some(("https" | "http" | "ssh" | "git", rest)) => Some(rest.split_once('/').unwrap_or((rest, ""))),
        Some(_) => None,
        None => url.split_once(':'),
    };
    parts.is_some_and(|(authority, path)| {
        let (user, address) = authority.split_once('@').unwrap_or(("git", authority));
        let (host, port) = address.split_once(':').unwrap_or((address, "0"));
        is_name(user)
            && is_name(host)
            && port.parse::<u16>().is_ok()
            && !path.starts_with('-')
            && has_only(path, "-_./~+")
    })
}
