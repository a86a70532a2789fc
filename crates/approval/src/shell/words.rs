//! Words: quoting, variables and substitutions.

use super::parser::Parser;
use super::syntax::{Piece, Script, Word, ends_word, is_name_character};

impl Parser<'_> {
    pub(super) fn at_word(&self) -> bool {
        self.peek().is_some_and(|c| !ends_word(c)) || self.rest.starts_with("<(") || self.rest.starts_with(">(")
    }

    pub(super) fn word(&mut self) -> Option<Word> {
        self.at_word().then_some(())?;
        let mut word = Vec::new();
        while self.at_word() {
            match self.next()? {
                '<' | '>' => {
                    self.expect("(")?;
                    word.push(Piece::Process(self.substitution()?));
                }
                '\\' => match self.next()? {
                    '\n' => {}
                    character => push_quoted(&mut word, character),
                },
                '\'' => {
                    word.push(Piece::Quoted(self.take_while(|c| c != '\'').into()));
                    self.expect("'")?;
                }
                '"' => self.double_quoted(&mut word)?,
                '$' if self.eat("\"") => {
                    self.needs_bash = true;
                    self.double_quoted(&mut word)?;
                }
                '$' if self.eat("'") => word.push(Piece::Quoted(self.ansi_quoted()?)),
                start @ ('$' | '`') => {
                    let mut piece = self.expansion(start)?;
                    if let Piece::Variable { quoted, .. } | Piece::Command { quoted, .. } = &mut piece {
                        *quoted = false;
                    }
                    word.push(piece);
                }
                character => match word.last_mut() {
                    Some(Piece::Bare(text)) => text.push(character),
                    _ => word.push(Piece::Bare(character.into())),
                },
            }
        }
        (!word.is_empty()).then_some(word)
    }

    /// The body of a here-document whose delimiter is not quoted.
    pub(super) fn document(&mut self) -> Option<Word> {
        let mut word = Vec::new();
        while !self.rest.is_empty() {
            self.quoted_piece(&mut word)?;
        }
        Some(word)
    }

    /// After `((`. Text that turns out to be two subshells is refused, not read again.
    pub(super) fn arithmetic(&mut self) -> Option<Piece> {
        let (mut word, mut open) = (Vec::new(), 0_usize);
        loop {
            match self.peek()? {
                '\'' | '"' | '\\' => return None,
                ')' if open == 0 => return self.expect("))").map(|()| Piece::Arithmetic(word)),
                ')' => open -= 1,
                '(' => open += 1,
                _ => {}
            }
            self.quoted_piece(&mut word)?;
        }
    }

    fn double_quoted(&mut self, word: &mut Word) -> Option<()> {
        word.push(Piece::Quoted(String::new()));
        while !self.eat("\"") {
            self.quoted_piece(word)?;
        }
        Some(())
    }

    /// One character or expansion, as read between double quotes.
    fn quoted_piece(&mut self, word: &mut Word) -> Option<()> {
        match self.next()? {
            '\\' => match self.next()? {
                '\n' => {}
                character @ ('$' | '`' | '"' | '\\') => push_quoted(word, character),
                character => ['\\', character].into_iter().for_each(|character| push_quoted(word, character)),
            },
            start @ ('$' | '`') => word.push(self.expansion(start)?),
            character => push_quoted(word, character),
        }
        Some(())
    }

    /// After `$` or a backquote.
    fn expansion(&mut self, start: char) -> Option<Piece> {
        if start == '`' {
            return Some(Piece::Command { script: self.backquoted()?, quoted: true });
        }
        if self.eat("((") {
            self.nested(Self::arithmetic)
        } else if self.eat("(") {
            Some(Piece::Command { script: self.substitution()?, quoted: true })
        } else if self.eat("{") {
            self.nested(Self::braced)
        } else if self.rest.starts_with('[') || self.rest.starts_with("\\\n") {
            None
        } else {
            Some(match self.parameter() {
                Some(name) => Piece::Variable { name, modifier: Vec::new(), quoted: true },
                None => Piece::Quoted("$".into()),
            })
        }
    }

    fn parameter(&mut self) -> Option<String> {
        match self.peek()? {
            '0'..='9' | '@' | '*' | '#' | '?' | '-' | '$' | '!' => self.next().map(String::from),
            character if is_name_character(character) => Some(self.take_while(is_name_character).into()),
            _ => None,
        }
    }

    /// After `${`. Indirection and `@` transformations can run a variable's content, and are refused.
    fn braced(&mut self) -> Option<Piece> {
        let mut modifier = Vec::new();
        if !self.rest.starts_with("#}") && self.eat("#") {
            push_quoted(&mut modifier, '#');
        }
        let name = self.parameter().filter(|name| name != "!")?;
        while !self.eat("}") {
            let transformation = ["@P", "@\\\n", "<(", ">("].iter().any(|token| self.rest.starts_with(token));
            match self.peek()? {
                '\'' | '{' => return None,
                _ if transformation => return None,
                '"' => self.expect("\"").and_then(|()| self.double_quoted(&mut modifier))?,
                _ => self.quoted_piece(&mut modifier)?,
            }
        }
        Some(Piece::Variable { name, modifier, quoted: true })
    }

    /// After `$(`, `<(` or `>(`.
    fn substitution(&mut self) -> Option<Script> {
        let outer = std::mem::take(&mut self.heredocs);
        let mut script = Vec::new();
        self.nested(|parser| parser.list(&mut script))?;
        self.expect(")")?;
        std::mem::replace(&mut self.heredocs, outer).is_empty().then_some(script)
    }

    fn backquoted(&mut self) -> Option<Script> {
        let (mut text, mut script) = (String::new(), Vec::new());
        loop {
            match self.next()? {
                '`' => break,
                '\\' => match self.next()? {
                    character @ ('$' | '`' | '\\') => text.push(character),
                    // What these mean depends on the quotes around the backquotes.
                    '"' | '\n' => return None,
                    character => text.extend(['\\', character]),
                },
                character => text.push(character),
            }
        }
        self.within(&text, |inner| inner.whole(&mut script))?;
        Some(script)
    }

    /// After `$'`.
    fn ansi_quoted(&mut self) -> Option<String> {
        self.needs_bash = true;
        let mut text = String::new();
        loop {
            text.push(match self.next()? {
                '\'' => return Some(text),
                '\\' if self.peek()?.is_digit(8) => self.code(8, 3)?,
                '\\' => match self.next()? {
                    'x' => self.code(16, 2)?,
                    'u' => self.code(16, 4)?,
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    'e' | 'E' => '\x1b',
                    character @ ('\\' | '\'' | '"') => character,
                    _ => return None,
                },
                character => character,
            });
        }
    }

    /// A character by its number. NUL would cut the word short, and an octal number past a byte wraps.
    fn code(&mut self, radix: u32, most_digits: usize) -> Option<char> {
        let mut code = 0;
        for _ in 0..most_digits {
            let Some(digit) = self.peek().and_then(|c| c.to_digit(radix)) else { break };
            code = code * radix + digit;
            self.next();
        }
        char::from_u32(code).filter(|_| code != 0 && (radix != 8 || code < 256))
    }
}

fn push_quoted(word: &mut Word, character: char) {
    match word.last_mut() {
        Some(Piece::Quoted(text)) => text.push(character),
        _ => word.push(Piece::Quoted(character.into())),
    }
}
