//! The variables that an instruction sees, and the `NAME=value` arguments that set them.

use std::collections::{BTreeMap, BTreeSet};

use sandboxd_protocol::{Error, Result};

use crate::budget::Budget;
use crate::words::{self, Expander, Quotes};

pub struct Variables<'a> {
    pub values: BTreeMap<String, String>,
    /// Those that an `ENV` of this file has set, which no `ARG` changes.
    pub fixed: BTreeSet<String>,
    pub escape: char,
    pub budget: &'a Budget,
}

impl<'a> Variables<'a> {
    pub fn new(values: BTreeMap<String, String>, escape: char, budget: &'a Budget) -> Self {
        Self { values, fixed: BTreeSet::new(), escape, budget }
    }

    /// For a stage that starts from the one that has these.
    pub fn inherit(&self) -> Result<Self> {
        self.budget.charge_texts(&self.fixed)?;
        Ok(Self { values: self.copy_values()?, fixed: self.fixed.clone(), ..*self })
    }

    pub fn copy_values(&self) -> Result<BTreeMap<String, String>> {
        self.budget.charge_texts(self.values.iter().flat_map(|(name, value)| [name, value]))?;
        Ok(self.values.clone())
    }

    /// As [`Self::expand`], for the value of an option, which may then be split at its commas.
    pub fn expand_list(&self, word: &str) -> Result<String> {
        let list = self.expand(word)?;
        self.budget.charge_texts(list.split(',')).map(|()| list)
    }

    /// It also removes quotes.
    pub fn expand(&self, word: &str) -> Result<String> {
        self.expand_with(word, self.escape, Quotes::Removed)
    }

    pub fn expand_heredoc(&self, content: &str) -> Result<String> {
        self.expand_with(content, '\\', Quotes::Plain)
    }

    fn expand_with(&self, word: &str, escape: char, quotes: Quotes) -> Result<String> {
        Expander { variables: &self.values, escape, quotes, budget: self.budget }.expand(word)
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
                (given, _) => {
                    let value = given.or(globals.get(&name));
                    self.budget.charge_texts(value)?;
                    value.cloned()
                }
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
