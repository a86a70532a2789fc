//! The parser's state: a cursor that only moves forward, and the limit on nesting. The rules are in `grammar` and
//! `words`.

use std::cell::OnceCell;
use std::rc::Rc;

use super::syntax::{Word, ends_word};

/// Deeper than any line written for work, and shallow enough for a small stack.
const MAX_DEPTH: usize = 24;

/// A here-document whose body starts after the next newline.
pub struct PendingHeredoc {
    pub delimiter: String,
    pub quoted: bool,
    pub strip_tabs: bool,
    pub body: Rc<OnceCell<Word>>,
}

/// Its methods return `None` for text that they do not understand.
pub struct Parser<'a> {
    pub rest: &'a str,
    pub depth: usize,
    pub heredocs: Vec<PendingHeredoc>,
    pub needs_bash: bool,
}

impl<'a> Parser<'a> {
    pub fn new(rest: &'a str, depth: usize) -> Self {
        Self { rest, depth, heredocs: Vec::new(), needs_bash: false }
    }

    pub fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        if self.depth >= MAX_DEPTH {
            return None;
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    /// Parses text that was cut out of this one.
    pub fn within<T>(&mut self, text: &str, parse: impl FnOnce(&mut Parser) -> Option<T>) -> Option<T> {
        let mut inner = Parser::new(text, self.depth);
        let parsed = inner.nested(parse);
        self.needs_bash |= inner.needs_bash;
        parsed
    }

    pub fn peek(&self) -> Option<char> {
        self.rest.chars().next()
    }

    pub fn next(&mut self) -> Option<char> {
        let mut characters = self.rest.chars();
        let character = characters.next()?;
        self.rest = characters.as_str();
        Some(character)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    pub fn expect(&mut self, token: &str) -> Option<()> {
        self.eat(token).then_some(())
    }

    pub fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    pub fn at_keyword(&self, keyword: &str) -> bool {
        self.rest.strip_prefix(keyword).is_some_and(|rest| rest.chars().next().is_none_or(ends_word))
    }

    pub fn keyword(&mut self, keyword: &str) -> bool {
        self.at_keyword(keyword) && self.eat(keyword)
    }

    /// Skips blanks, continued lines and a comment.
    pub fn blanks(&mut self) {
        while self.eat(" ") || self.eat("\t") || self.eat("\\\n") {}
        if self.eat("#") {
            self.take_while(|c| c != '\n');
        }
    }
}
