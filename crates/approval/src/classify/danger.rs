//! Matches commands and paths against `profiles/commands/dangerous.toml`. Paths are compared as text.

use super::arg::{Arg, UNKNOWN};
use crate::knowledge::{KNOWLEDGE, Phrase, Words};
use crate::pattern::{base_name, gives_flag, glob, is_flag};

/// The harm that a command would do, if it is listed.
pub fn of_command(words: &[Arg], directory: &str) -> Option<&'static str> {
    let listed = |phrases: &[Phrase]| phrases.iter().any(|phrase| matches(phrase, words, directory));
    KNOWLEDGE.dangerous.commands.iter().filter(|(_, phrases)| listed(phrases)).map(|(harm, _)| harm.as_str()).min()
}

/// Whether the program is the phrase's first term, and each other term is met by some argument.
pub fn matches(phrase: &Phrase, words: &[Arg], directory: &str) -> bool {
    let (Some((names, terms)), Some((program, args))) = (phrase.0.split_first(), words.split_first()) else {
        return false;
    };
    let program = base_name(&program.text);
    let met = |pattern: &str| match pattern.strip_prefix("last:") {
        Some(pattern) => args.last().is_some_and(|arg| meets(&arg.text, pattern, directory)),
        None => args.iter().any(|arg| meets(&arg.text, pattern, directory)),
    };
    names.iter().any(|name| glob(name, program))
        && terms.iter().all(|term| {
            let negated = term.first().is_some_and(|first| first.starts_with('!'));
            term.iter().any(|pattern| met(pattern.trim_start_matches('!'))) != negated
        })
}

fn meets(word: &str, pattern: &str, directory: &str) -> bool {
    if let Some((start, kind)) = pattern.split_once('@') {
        let Some(paths) = word.strip_prefix(start).filter(|path| !is_flag(path)) else { return false };
        // A loop's variable holds all its values.
        paths.split(' ').take(16).any(|path| match kind {
            "tree" => is_vital_tree(path, directory),
            "system" => is_all_of(&KNOWLEDGE.dangerous.systems, path, directory),
            "file" => is_vital_file(path, directory),
            _ => is_device(&resolve(path, directory)),
        })
    } else if is_flag(pattern) {
        gives_flag(word, pattern)
    } else {
        glob(pattern, word)
    }
}

/// Whether this is all of a directory that a system or a user cannot do without.
pub fn is_vital_tree(path: &str, directory: &str) -> bool {
    is_all_of(&KNOWLEDGE.dangerous.trees, path, directory)
}

fn is_all_of(trees: &Words, path: &str, directory: &str) -> bool {
    // `"$unset"/*` is the root.
    let path = path.strip_prefix(UNKNOWN).filter(|rest| matches!(*rest, "/" | "/*")).unwrap_or(path);
    let path = resolve(path, directory);
    let mut whole = path.as_str();
    while let Some(parent) = whole.strip_suffix("/*").or_else(|| whole.strip_suffix("/.*")) {
        whole = if parent.is_empty() { "/" } else { parent };
    }
    let same = |pattern: &str| {
        pattern.split('/').count() == whole.split('/').count()
            && pattern.split('/').zip(whole.split('/')).all(|(known, given)| glob(known, given) || glob(given, known))
    };
    whole.starts_with(['/', '~']) && trees.iter().any(same)
}

/// Whether overwriting this ruins a disk, or the machine's means to boot or to let people in.
pub fn is_vital_file(path: &str, directory: &str) -> bool {
    let path = resolve(path, directory);
    KNOWLEDGE.dangerous.files.has(&path) || is_device(&path)
}

fn is_device(path: &str) -> bool {
    KNOWLEDGE.dangerous.devices.has(path)
}

pub fn resolve(path: &str, directory: &str) -> String {
    if path.starts_with(['/', '~', UNKNOWN]) || directory.is_empty() || path.is_empty() {
        normalise(path)
    } else {
        normalise(&format!("{directory}/{path}"))
    }
}

/// The path without `.`, repeated slashes, and each `..` that can be taken out.
pub fn normalise(path: &str) -> String {
    let mut names: Vec<&str> = Vec::new();
    let mut absolute = path.starts_with('/');
    for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
        match (name, names.as_slice()) {
            ("..", ["~"]) => (names, absolute) = (vec!["home"], true),
            ("..", []) if absolute => {}
            ("..", [.., last]) if *last != ".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    format!("{}{}", if absolute { "/" } else { "" }, names.join("/"))
}
