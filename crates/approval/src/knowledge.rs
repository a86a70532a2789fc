//! What is known about programs, variables and paths: the files of `profiles/commands/`, parsed on first use.
//!
//! Those files say what each key means.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock};

use serde::Deserialize;

use crate::pattern::{gives_flag, glob};

pub static KNOWLEDGE: LazyLock<Knowledge> = LazyLock::new(|| {
    let text = concat!(
        include_str!("../../../profiles/commands/general.toml"),
        include_str!("../../../profiles/commands/dangerous.toml"),
        include_str!("../../../profiles/commands/programs.toml"),
    );
    toml::from_str(text).expect("the built-in command data is valid, as every test of the classifier shows")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Knowledge {
    pub general: General,
    pub variables: Variables,
    pub sql: Sql,
    pub dangerous: Dangerous,
    pub programs: Programs,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct General {
    pub directories: Words,
    pub sinks: Words,
    pub readers: Words,
    pub versioned: Words,
    pub queries: Vec<Phrase>,
    pub downloaders: Words,
    pub decoders: Vec<Phrase>,
    pub plain_output: Vec<Phrase>,
    pub prefixes: Vec<Phrase>,
    pub listers: HashMap<Phrase, Words>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Variables {
    pub harmless: Words,
    pub pagers: Words,
    pub sensitive: Words,
    pub plain: Words,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sql {
    pub queries: Words,
    pub writes: Words,
    pub functions: Words,
    pub commands: Words,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dangerous {
    pub trees: Words,
    pub systems: Words,
    pub files: Words,
    pub devices: Words,
    pub statements: Words,
    pub commands: HashMap<String, Vec<Phrase>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Program {
    pub values: Words,
    pub writes: Words,
    pub only: Option<Words>,
    pub needs: Option<Words>,
    pub operands: Option<usize>,
    pub lists: Words,
    pub words: Option<Words>,
    pub writing_words: Words,
    pub read: Option<Words>,
    pub sub: Programs,
    pub bare: bool,
    pub runs: Option<Runs>,
    pub skip: usize,
    pub script: Words,
    pub language: Option<Language>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Runs {
    Plainly,
    Elevated,
    WithEffects,
    Line,
    RemoteLine,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Language {
    Bash,
    Sh,
    OtherShell,
    Interpreter,
    Awk,
    Sed,
    Find,
    Fd,
    Xargs,
    Sql,
    Database,
}

/// Programs by name. One key may hold several names.
#[derive(Default, Deserialize)]
#[serde(from = "HashMap<String, Program>")]
pub struct Programs(HashMap<String, Arc<Program>>);

impl From<HashMap<String, Program>> for Programs {
    fn from(written: HashMap<String, Program>) -> Self {
        let mut programs = HashMap::new();
        for (names, program) in written {
            let program = Arc::new(program);
            programs.extend(names.split_whitespace().map(|name| (name.to_owned(), Arc::clone(&program))));
        }
        Self(programs)
    }
}

impl Programs {
    pub fn get(&self, name: &str) -> Option<&Program> {
        self.0.get(name).map(Arc::as_ref)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// A set of patterns, written with spaces between them.
#[derive(Default, Deserialize)]
#[serde(from = "String")]
pub struct Words {
    whole: HashSet<String>,
    starred: Vec<String>,
}

impl From<String> for Words {
    fn from(text: String) -> Self {
        let (starred, whole): (Vec<_>, Vec<_>) =
            text.split_whitespace().map(String::from).partition(|w| w.contains('*'));
        Self { whole: whole.into_iter().collect(), starred }
    }
}

impl Words {
    pub fn has(&self, word: &str) -> bool {
        self.whole.contains(word) || self.starred.iter().any(|pattern| glob(pattern, word))
    }

    /// As [`Self::has`], but a long flag may be abbreviated.
    pub fn has_flag(&self, flag: &str) -> bool {
        self.has(flag) || (flag.starts_with("--") && self.iter().any(|known| gives_flag(flag, known)))
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.whole.iter().chain(&self.starred).map(String::as_str)
    }
}

/// A sequence of terms, each a choice of patterns: `git add|commit`.
#[derive(PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "String")]
pub struct Phrase(pub Vec<Vec<String>>);

impl From<String> for Phrase {
    fn from(text: String) -> Self {
        Self(text.split_whitespace().map(|term| term.split('|').map(String::from).collect()).collect())
    }
}

impl Phrase {
    /// Whether these are all of `words`.
    pub fn is<'a>(&self, words: impl ExactSizeIterator<Item = &'a str>) -> bool {
        self.0.len() == words.len() && self.begins(words)
    }

    /// Whether these are the first of `words`.
    pub fn begins<'a>(&self, mut words: impl Iterator<Item = &'a str>) -> bool {
        self.0.iter().all(|term| words.next().is_some_and(|word| term.iter().any(|pattern| glob(pattern, word))))
    }
}
