//! Splits an instruction's arguments into words, and replaces the variables in one, much as a shell does.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::ops::Range;
use std::str::Chars;

use regex::{NoExpand, Regex};
use sandboxd_protocol::{Error, Result, text};

use crate::budget::Budget;
use crate::limits;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quotes {
    Removed,
    /// As in a here-document.
    Plain,
}

pub struct Expander<'a> {
    pub variables: &'a BTreeMap<String, String>,
    pub escape: char,
    pub quotes: Quotes,
    pub budget: &'a Budget,
}

type Rest<'a> = Peekable<Chars<'a>>;

/// Where the words are. They keep their quotes, and one that is not closed goes to the end.
pub fn split(line: &str, escape: char) -> Vec<Range<usize>> {
    let (mut words, mut start, mut quote, mut rest) = (Vec::new(), None, None, line.char_indices());
    while let Some((at, character)) = rest.next() {
        if quote.is_none() && character.is_whitespace() {
            words.extend(start.take().map(|start| start..at));
            continue;
        }
        start.get_or_insert(at);
        match (character, quote) {
            (_, None | Some('"')) if character == escape => _ = rest.next(),
            ('"' | '\'', None) => quote = Some(character),
            _ if quote == Some(character) => quote = None,
            _ => {}
        }
    }
    words.extend(start.map(|start| start..line.len()));
    words
}

impl Expander<'_> {
    pub fn expand(&self, word: &str) -> Result<String> {
        self.until(&mut word.chars().peekable(), None, Place::Text, 0)
    }

    fn until(&self, rest: &mut Rest<'_>, end: Option<char>, place: Place, depth: usize) -> Result<String> {
        if depth > limits::NESTED_SUBSTITUTIONS {
            return Err(Error::limit(format!("substitutions are nested more than {} deep", depth - 1)));
        }
        let (mut result, has_quotes) = (String::new(), self.quotes == Quotes::Removed && end != Some('"'));
        loop {
            match rest.next() {
                next if next == end => return Ok(result),
                None => return Err(unclosed(end.unwrap_or_default())),
                Some('$') => result += &self.variable(rest, depth + 1)?,
                Some('"') if has_quotes => result += &self.until(rest, Some('"'), place, depth)?,
                Some('\'') if has_quotes => {
                    result.extend(std::iter::from_fn(|| rest.next_if(|next| *next != '\'')));
                    rest.next().ok_or_else(|| unclosed('\''))?;
                }
                Some(escape) if escape == self.escape => {
                    let escaped = rest.next_if(|next| end != Some('"') || ['"', '$', escape].contains(next));
                    result.extend((place == Place::Pattern && escaped.is_some()).then_some('\\'));
                    result.extend(escaped.or((end == Some('"')).then_some(escape)));
                }
                Some(character) => result.push(character),
            }
        }
    }

    /// After a `$`.
    fn variable(&self, rest: &mut Rest<'_>, depth: usize) -> Result<String> {
        let (has_braces, name) = (rest.next_if_eq(&'{').is_some(), name(rest));
        let found = self.variables.get(&name);
        self.budget.charge(found.map_or(0, String::len))?;
        let value = found.cloned().unwrap_or_default();
        let malformed =
            || Error::invalid(format!("`${{{}` is not followed by `}}` or a known modifier", text::shorten(&name, 64)));
        match (has_braces, name.is_empty()) {
            (false, true) => return Ok("$".to_owned()),
            (false, false) => return Ok(value),
            (true, true) => return Err(malformed()),
            (true, false) => {}
        }
        let has_colon = rest.next_if_eq(&':').is_some();
        let is_set = found.is_some() && !(has_colon && value.is_empty());
        let modifier = rest.next().filter(|next| !has_colon || "-+?".contains(*next)).ok_or_else(malformed)?;
        let is_doubled = "#%/".contains(modifier) && rest.next_if_eq(&modifier).is_some();
        let mut word = |end, place| self.until(rest, Some(end), place, depth);
        match modifier {
            '}' => Ok(value),
            '-' => word('}', Place::Text).map(|word| if is_set { value } else { word }),
            '+' => word('}', Place::Text).map(|word| if is_set { word } else { String::new() }),
            '?' => match word('}', Place::Text)? {
                _ if is_set => Ok(value),
                word if word.is_empty() => {
                    Err(Error::invalid(format!("{name} needs a value; give it with --build-arg")))
                }
                word => Err(Error::invalid(format!("{name}: {word}"))),
            },
            '#' | '%' => {
                let (any, kept) = if is_doubled { (".*", "(.*?)") } else { (".*?", "(.*)") };
                let pattern = translate(&word('}', Place::Pattern)?, any);
                let whole = if modifier == '#' { format!("^{pattern}(.*)$") } else { format!("^{kept}{pattern}$") };
                Ok(self.compile(&whole, &value)?.replace(&value, "$1").into_owned())
            }
            '/' => {
                let pattern = self.compile(&translate(&word('/', Place::Pattern)?, ".*"), &value)?;
                let replacement = word('}', Place::Text)?;
                let count = if is_doubled { pattern.find_iter(&value).count() } else { 1 };
                self.budget.charge(count.saturating_mul(replacement.len()))?;
                Ok(pattern.replacen(&value, usize::from(!is_doubled), NoExpand(&replacement)).into_owned())
            }
            _ => Err(malformed()),
        }
    }

    fn compile(&self, expression: &str, subject: &str) -> Result<Regex> {
        self.budget.charge_pattern(expression, subject)?;
        Regex::new(&format!("(?s){expression}")).map_err(|_| Error::limit("a pattern in a substitution is too long"))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Text,
    /// An escaped character keeps a backslash.
    Pattern,
}

fn name(rest: &mut Rest<'_>) -> String {
    if let Some(special) = rest.next_if(|next| "@*#?-$!".contains(*next)) {
        return special.into();
    }
    let is_number = rest.peek().is_some_and(char::is_ascii_digit);
    let fits = |next: &char| next.is_ascii_digit() || (!is_number && (next.is_alphanumeric() || *next == '_'));
    std::iter::from_fn(|| rest.next_if(fits)).collect()
}

/// Into a regular expression, with `any` for a `*`.
fn translate(pattern: &str, any: &str) -> String {
    let (mut expression, mut rest) = (String::new(), pattern.chars());
    while let Some(character) = rest.next() {
        match character {
            '*' => expression += any,
            '?' => expression += ".",
            '\\' => expression += &regex::escape(&rest.next().unwrap_or('\\').to_string()),
            _ => expression += &regex::escape(&character.to_string()),
        }
    }
    expression
}

fn unclosed(end: char) -> Error {
    Error::invalid(format!("a closing `{end}` is missing"))
}
