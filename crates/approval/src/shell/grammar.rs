//! Lists, pipelines, compound commands and redirects.

use std::cell::OnceCell;
use std::rc::Rc;

use super::parser::{Parser, PendingHeredoc};
use super::syntax::{Command, Form, Piece, Pipeline, Redirect, Script, Word, is_name, is_name_character};

const CLOSERS: [&str; 8] = ["then", "elif", "else", "fi", "do", "done", "esac", "}"];

impl Parser<'_> {
    pub(super) fn whole(&mut self, script: &mut Script) -> Option<()> {
        self.list(script)?;
        (self.rest.is_empty() && self.heredocs.is_empty()).then_some(())
    }

    /// Adds commands to `script`, up to whatever closes the enclosing construct.
    pub(super) fn list(&mut self, script: &mut Script) -> Option<()> {
        loop {
            self.lines()?;
            if self.at_end_of_list() {
                return Some(());
            }
            let mut pipeline = self.pipeline()?;
            while self.eat("&&") || self.eat("||") {
                script.push(pipeline);
                self.lines()?;
                pipeline = self.pipeline()?;
            }
            pipeline.background = self.eat("&");
            let separated = pipeline.background || self.at_end_of_list() || self.eat(";") || self.peek() == Some('\n');
            script.push(pipeline);
            separated.then_some(())?;
        }
    }

    /// Skips blanks and newlines, reading the here-documents that follow them.
    fn lines(&mut self) -> Option<()> {
        self.blanks();
        while self.eat("\n") {
            for heredoc in std::mem::take(&mut self.heredocs) {
                self.here_document(heredoc)?;
            }
            self.blanks();
        }
        Some(())
    }

    fn at_end_of_list(&self) -> bool {
        self.rest.is_empty()
            || [")", ";;", ";&"].iter().any(|token| self.rest.starts_with(token))
            || CLOSERS.iter().any(|closer| self.at_keyword(closer))
    }

    fn list_until(&mut self, closer: &str, script: &mut Script) -> Option<()> {
        self.list(script)?;
        self.keyword(closer).then_some(())
    }

    fn pipeline(&mut self) -> Option<Pipeline> {
        // Before an option, `time` is left to be read as the program of that name.
        while self.keyword("!") || (!self.rest.starts_with("time -") && self.keyword("time")) {
            self.blanks();
        }
        let mut commands = vec![self.nested(Self::command)?];
        while !self.rest.starts_with("||") && (self.eat("|&") || self.eat("|")) {
            self.lines()?;
            commands.push(self.nested(Self::command)?);
        }
        Some(Pipeline { commands, background: false })
    }

    fn command(&mut self) -> Option<Command> {
        let mut body = Vec::new();
        let form = if self.eat("((") {
            self.needs_bash = true;
            Form::Test(vec![vec![self.arithmetic()?]])
        } else if self.eat("(") {
            self.list(&mut body)?;
            self.expect(")")?;
            Form::Compound { words: Vec::new(), body }
        } else if self.keyword("{") {
            self.list_until("}", &mut body)?;
            Form::Compound { words: Vec::new(), body }
        } else if self.keyword("while") || self.keyword("until") {
            self.list_until("do", &mut body)?;
            self.list_until("done", &mut body)?;
            Form::Compound { words: Vec::new(), body }
        } else if self.keyword("if") {
            self.conditional()?
        } else if self.keyword("for") {
            self.for_loop()?
        } else if self.keyword("case") {
            self.case()?
        } else if self.keyword("[[") {
            self.test()?
        } else if self.keyword("function") {
            self.blanks();
            let name = self.word()?;
            self.blanks();
            self.function(&name)?
        } else if self.at_end_of_list() || self.at_keyword("coproc") || self.at_keyword("select") {
            return None;
        } else {
            return self.simple();
        };
        let mut redirects = Vec::new();
        while self.redirect(&mut redirects)? {}
        Some(Command { form, redirects })
    }

    fn conditional(&mut self) -> Option<Form> {
        let mut body = Vec::new();
        loop {
            self.list_until("then", &mut body)?;
            self.list(&mut body)?;
            if !self.keyword("elif") {
                break;
            }
        }
        if self.keyword("else") {
            self.list(&mut body)?;
        }
        self.keyword("fi").then_some(Form::Compound { words: Vec::new(), body })
    }

    fn for_loop(&mut self) -> Option<Form> {
        self.blanks();
        let (mut values, mut body) = (Vec::new(), Vec::new());
        let name = self.take_while(is_name_character).to_owned();
        if name.is_empty() {
            self.expect("((")?;
            values.push(vec![self.arithmetic()?]);
            self.blanks();
        } else {
            self.lines()?;
            if self.keyword("in") {
                self.blanks();
                while !matches!(self.peek()?, ';' | '\n') {
                    values.push(self.word()?);
                    self.blanks();
                }
            } else {
                values.push(vec![Piece::Variable { name: "@".into(), modifier: Vec::new(), quoted: false }]);
            }
        }
        self.eat(";");
        self.lines()?;
        self.keyword("do").then_some(())?;
        self.list_until("done", &mut body)?;
        Some(if name.is_empty() { Form::Compound { words: values, body } } else { Form::For { name, values, body } })
    }

    fn case(&mut self) -> Option<Form> {
        self.blanks();
        let (mut words, mut body) = (vec![self.word()?], Vec::new());
        self.lines()?;
        self.keyword("in").then_some(())?;
        loop {
            self.lines()?;
            if self.keyword("esac") {
                return Some(Form::Compound { words, body });
            }
            self.eat("(");
            loop {
                self.blanks();
                words.push(self.word()?);
                self.blanks();
                if !self.eat("|") {
                    break;
                }
            }
            self.expect(")")?;
            self.list(&mut body)?;
            (self.eat(";;&") || self.eat(";;") || self.eat(";&") || self.at_keyword("esac")).then_some(())?;
        }
    }

    fn test(&mut self) -> Option<Form> {
        self.needs_bash = true;
        let mut words = Vec::new();
        loop {
            // In a pattern, `#` after an operator starts no comment.
            self.take_while(|c| c == ' ' || c == '\t');
            if self.keyword("]]") {
                return Some(Form::Test(words));
            }
            match self.peek()? {
                '#' => return None,
                _ if self.at_word() => words.push(self.word()?),
                '&' | '|' | '(' | ')' | '<' | '>' => drop(self.next()),
                _ => return None,
            }
        }
    }

    fn function(&mut self, name: &Word) -> Option<Form> {
        let [Piece::Bare(name)] = name.as_slice() else { return None };
        if self.eat("(") {
            self.blanks();
            self.expect(")")?;
        }
        self.lines()?;
        let body = vec![Pipeline { commands: vec![self.nested(Self::command)?], background: false }];
        Some(Form::Function { name: name.clone(), body })
    }

    fn simple(&mut self) -> Option<Command> {
        let (mut assignments, mut words, mut redirects) = (Vec::new(), Vec::new(), Vec::new());
        loop {
            if self.redirect(&mut redirects)? {
                continue;
            }
            if let ([name], Some('('), true) = (words.as_slice(), self.peek(), assignments.is_empty()) {
                return Some(Command { form: self.function(name)?, redirects });
            }
            if !self.at_word() {
                break;
            }
            let mut word = self.word()?;
            // `{name}>file` assigns a descriptor's number to a variable.
            if matches!(self.peek(), Some('<' | '>'))
                && matches!(word.first(), Some(Piece::Bare(text)) if text.starts_with('{'))
            {
                return None;
            }
            match words.is_empty().then(|| take_assigned_name(&mut word)).flatten() {
                Some(name) => assignments.push((name, self.with_array(word)?)),
                None if !words.is_empty() && matches!(word.as_slice(), [Piece::Bare(text)] if text.ends_with('=')) => {
                    words.push(self.with_array(word)?);
                }
                None => words.push(word),
            }
        }
        let empty = assignments.is_empty() && words.is_empty() && redirects.is_empty();
        (!empty).then_some(Command { form: Form::Simple { assignments, words }, redirects })
    }

    /// Adds the elements of `name=(…)` to the value, with spaces between them.
    fn with_array(&mut self, mut value: Word) -> Option<Word> {
        if self.eat("(") {
            self.lines()?;
            while !self.eat(")") {
                if self.peek()? == '[' {
                    // A subscript is arithmetic.
                    value.push(Piece::Arithmetic(self.word()?));
                } else {
                    value.extend(self.word()?);
                }
                value.push(Piece::Quoted(" ".into()));
                self.lines()?;
            }
        }
        Some(value)
    }

    /// Skips blanks, then reads a redirect if there is one.
    fn redirect(&mut self, redirects: &mut Vec<Redirect>) -> Option<bool> {
        const OPERATORS: [&str; 12] = ["&>>", "&>", "<<<", "<<-", "<<", "<>", "<&", "<", ">>", ">|", ">&", ">"];
        self.blanks();
        let rest = self.rest.trim_start_matches(|c: char| c.is_ascii_digit());
        let numbered = rest.len() < self.rest.len();
        let Some(operator) = OPERATORS.into_iter().find(|operator| rest.starts_with(operator)) else {
            return Some(false);
        };
        if rest.starts_with("<(") || rest.starts_with(">(") || (numbered && operator.starts_with('&')) {
            return Some(false);
        }
        self.rest = rest;
        self.eat(operator);
        self.blanks();
        let target = self.word()?;
        self.needs_bash |= operator.starts_with('&');
        redirects.push(match operator {
            // A file that is open as stdout can be opened again for writing, as `/dev/stdout`.
            "<" | "<&" if !numbered => Redirect::Read(target),
            ">&" => Redirect::Duplicate(target),
            "<<<" => Redirect::Text(Rc::new(OnceCell::from(target))),
            "<<" | "<<-" => {
                let (mut delimiter, mut quoted, body) = (String::new(), false, Rc::new(OnceCell::new()));
                for piece in &target {
                    let (Piece::Bare(text) | Piece::Quoted(text)) = piece else { return None };
                    delimiter.push_str(text);
                    quoted |= matches!(piece, Piece::Quoted(_));
                }
                self.heredocs.push(PendingHeredoc {
                    delimiter,
                    quoted,
                    strip_tabs: operator == "<<-",
                    body: Rc::clone(&body),
                });
                Redirect::Text(body)
            }
            _ => Redirect::Write(target),
        });
        Some(true)
    }

    fn here_document(&mut self, heredoc: PendingHeredoc) -> Option<()> {
        let mut text = String::new();
        loop {
            self.peek()?;
            let mut line = String::new();
            loop {
                let part = self.take_while(|c| c != '\n');
                line.push_str(part);
                let continued =
                    !heredoc.quoted && part.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1;
                if !(self.eat("\n") && continued) {
                    break;
                }
                line.pop();
                self.needs_bash = true;
            }
            let line = if heredoc.strip_tabs { line.trim_start_matches('\t') } else { &line };
            match line.strip_prefix(&heredoc.delimiter) {
                Some("") => break,
                // Inside `$(…)`, bash ends the document at `EOF)`.
                Some(rest) if rest.contains(')') && self.depth > 0 => return None,
                _ => text.extend([line, "\n"]),
            }
        }
        let body =
            if heredoc.quoted { vec![Piece::Quoted(text)] } else { self.within(&text, |inner| inner.document())? };
        heredoc.body.set(body).ok()
    }
}

/// Cuts `name=` or `name+=` off the front of a word.
fn take_assigned_name(word: &mut Word) -> Option<String> {
    let Some(Piece::Bare(text)) = word.first_mut() else { return None };
    let (name, value) = text.split_once('=')?;
    let name = name.strip_suffix('+').unwrap_or(name).to_owned();
    is_name(&name).then_some(())?;
    *text = value.to_owned();
    Some(name)
}
