//! The variables that an instruction sees, and the `NAME=value` arguments that set them.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use sandboxd_protocol::{Error, Result};

use crate::words::{self, Expander, Quotes};

#[derive(Clone)]
pub struct Variables<'a> {
    pub values: BTreeMap<String, String>,
    /// Those that an `ENV` of this file has set, which no `ARG` changes.
    pub fixed: BTreeSet<String>,
    pub escape: char,
    /// What is left of [`crate::limits::EXPANDED_BYTES`].
    pub room: &'a Cell<usize>,
}

impl Variables<'_> {
    /// It also removes quotes.
    pub fn expand(&self, word: &str) -> Result<String> {
        self.expand_with(word, self.escape, Quotes::Removed)
    }

    pub fn expand_heredoc(&self, content: &str) -> Result<String> {
        self.expand_with(content, '\\', Quotes::Plain)
    }

    fn expand_with(&self, word: &str, escape: char, quotes: Quotes) -> Result<String> {
        let expanded = Expander { variables: &self.values, escape, quotes, room: self.room.get() }.expand(word)?;
        self.charge(expanded.len()).map(|()| expanded)
    }

    /// For each copy that is made of them.
    pub fn charge_copy(&self) -> Result<()> {
        self.charge(self.values.iter().map(|(name, value)| name.len() + value.len() + size_of::<[String; 2]>()).sum())
    }

    pub fn charge(&self, bytes: usize) -> Result<()> {
        self.room.get().checked_sub(bytes).map(|left| self.room.set(left)).ok_or_else(words::too_large)
    }

    /// The arguments of `ENV` or `LABEL`: `NAME=value…`, or one name and then its value.
    pub fn pairs(&self, arguments: &str) -> Result<Vec<(String, String)>> {
        let words = Vec::from_iter(words::split(arguments, self.escape).into_iter().map(|word| &arguments[word]));
        let pairs = match words[..] {
            [name, _, ..] if !name.contains('=') => vec![Ok((name, arguments.trim_start()[name.len()..].trim_start()))],
            _ => words.iter().map(|word| word.split_once('=').ok_or(word)).collect(),
        };
        let expand = |pair: Result<(&str, &str), _>| {
            let no_value =
                |word| Error::invalid(format!("`{word}` has no `=`; write NAME=value, and quote any spaces"));
            let (name, value) = pair.map_err(no_value)?;
            Ok((check_name(self.expand(name)?)?, self.expand(value)?))
        };
        pairs.into_iter().map(expand).collect()
    }

    /// Follows an `ARG`, and returns the names in it. `given` outrank its defaults, and those outrank `globals`.
    pub fn declare(
        &mut self,
        arguments: &str,
        given: &BTreeMap<String, String>,
        globals: &BTreeMap<String, String>,
    ) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for word in words::split(arguments, self.escape).into_iter().map(|word| &arguments[word]) {
            let (name, default) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            let name = check_name(name.to_owned())?;
            let value = match (given.get(&name), default) {
                (None, Some(default)) => Some(self.expand(default)?),
                (given, _) => given.or(globals.get(&name)).cloned(),
            };
            self.values.extend(value.filter(|_| !self.fixed.contains(&name)).map(|value| (name.clone(), value)));
            names.push(name);
        }
        Ok(names)
    }
}

fn check_name(name: String) -> Result<String> {
    if name.is_empty() { Err(Error::invalid("a name is missing before `=`; put no space there")) } else { Ok(name) }
}
