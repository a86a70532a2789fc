//! A parser for bash command lines. It builds a tree, and never expands or runs anything.
//!
//! It runs inside the worker, so no input may crash or stall it. The published bash parsers have crashed or run out
//! of memory on a few bytes, and a helper process around one would put two context switches, a restart policy and a
//! second failure mode into every decision. This one is safe by construction instead:
//!
//! - It is safe Rust, and reads the text only through a cursor that moves forward. Nothing is tried twice, and every
//!   loop consumes a character or ends.
//! - Only backquotes and here-documents are read again, once for each level that encloses them.
//! - Every cycle of calls passes through [`Parser::nested`], so [`MAX_DEPTH`] bounds the stack and the tree.
//!
//! Time and memory are therefore linear in the text. It need not accept all of bash, because what it refuses is never
//! read-only: where bash's reading is ambiguous or depends on its version, it gives up.

mod grammar;
mod words;

use std::cell::OnceCell;
use std::rc::Rc;

/// Deeper than any line written for work, and shallow enough for a small stack.
const MAX_DEPTH: usize = 24;

pub type Script = Vec<Pipeline>;

pub struct Parsed {
    /// If the text is not `complete`, the commands before the fault, which a shell may still run.
    pub script: Script,
    pub complete: bool,
    /// It uses syntax that a POSIX shell reads differently, such as `&>` or `[[ a > b ]]`.
    pub needs_bash: bool,
}

pub struct Pipeline {
    pub commands: Vec<Command>,
    pub background: bool,
}

pub struct Command {
    pub form: Form,
    pub redirects: Vec<Redirect>,
}

pub enum Form {
    Simple {
        assignments: Vec<(String, Word)>,
        words: Vec<Word>,
    },
    /// A group, subshell, `if`, `while` or `case`: the words it expands, and all the commands it may run.
    Compound {
        words: Vec<Word>,
        body: Script,
    },
    For {
        name: String,
        values: Vec<Word>,
        body: Script,
    },
    /// `[[ … ]]` or `(( … ))`.
    Test(Vec<Word>),
    Function {
        name: String,
        body: Script,
    },
}

pub enum Redirect {
    Read(Word),
    Write(Word),
    /// `>&`: a descriptor, or else a file.
    Duplicate(Word),
    /// A here-string or here-document. The latter is filled in when its line ends.
    Text(Rc<OnceCell<Word>>),
}

pub type Word = Vec<Piece>;

pub enum Piece {
    /// Unquoted text, in which globs, braces and `~` are live.
    Bare(String),
    Quoted(String),
    /// `$name`, or `${name…}` with what follows the name.
    Variable {
        name: String,
        modifier: Word,
        quoted: bool,
    },
    Command {
        script: Script,
        quoted: bool,
    },
    /// `<(…)` or `>(…)`.
    Process(Script),
    Arithmetic(Word),
}

pub fn parse(text: &str) -> Parsed {
    let mut parser = Parser::new(text, 0);
    let mut script = Vec::new();
    let complete = !text.contains('\0') && parser.whole(&mut script).is_some();
    Parsed { script, complete, needs_bash: parser.needs_bash }
}

pub fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit()) && text.chars().all(is_name_character)
}

pub fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn ends_word(character: char) -> bool {
    matches!(character, ' ' | '\t' | '\n' | ';' | '&' | '|' | '(' | ')' | '<' | '>')
}

/// A here-document whose body starts after the next newline.
struct Awaited {
    delimiter: String,
    quoted: bool,
    strip_tabs: bool,
    body: Rc<OnceCell<Word>>,
}

/// Its methods return `None` for text that they do not understand.
struct Parser<'a> {
    rest: &'a str,
    depth: usize,
    awaited: Vec<Awaited>,
    needs_bash: bool,
}

impl<'a> Parser<'a> {
    fn new(rest: &'a str, depth: usize) -> Self {
        Self { rest, depth, awaited: Vec::new(), needs_bash: false }
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        if self.depth >= MAX_DEPTH {
            return None;
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    /// Parses text that was cut out of this one.
    fn within<T>(&mut self, text: &str, parse: impl FnOnce(&mut Parser) -> Option<T>) -> Option<T> {
        let mut inner = Parser::new(text, self.depth);
        let parsed = inner.nested(parse);
        self.needs_bash |= inner.needs_bash;
        parsed
    }

    fn peek(&self) -> Option<char> {
        self.rest.chars().next()
    }

    fn next(&mut self) -> Option<char> {
        let mut characters = self.rest.chars();
        let character = characters.next()?;
        self.rest = characters.as_str();
        Some(character)
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, token: &str) -> Option<()> {
        self.eat(token).then_some(())
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    fn at_keyword(&self, keyword: &str) -> bool {
        self.rest.strip_prefix(keyword).is_some_and(|rest| rest.chars().next().is_none_or(ends_word))
    }

    fn keyword(&mut self, keyword: &str) -> bool {
        self.at_keyword(keyword) && self.eat(keyword)
    }

    /// Skips blanks, continued lines and a comment.
    fn blanks(&mut self) {
        while self.eat(" ") || self.eat("\t") || self.eat("\\\n") {}
        if self.eat("#") {
            self.take_while(|c| c != '\n');
        }
    }

    /// Skips blanks and newlines, reading the here-documents that follow them.
    fn lines(&mut self) -> Option<()> {
        self.blanks();
        while self.eat("\n") {
            for awaited in std::mem::take(&mut self.awaited) {
                self.here_document(awaited)?;
            }
            self.blanks();
        }
        Some(())
    }
}
