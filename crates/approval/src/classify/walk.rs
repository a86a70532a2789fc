//! Walks a parsed line: every command, redirect and assignment, whichever branch would be taken.

use sandboxd_protocol::approval::Class;

use super::arg::{Arg, UNKNOWN, has_subscript, joined, may_hold_flag};
use super::danger;
use super::state::{Classifier, PipeData};
use crate::knowledge::KNOWLEDGE;
use crate::limits::MAX_COMMAND_BYTES;
use crate::shell::{self, Command, Form, Piece, Redirect, Script, Word};

impl Classifier {
    pub(super) fn run_line(&mut self, line: &str) -> PipeData {
        self.parse(line).map(|parsed| self.script(&parsed.script)).unwrap_or_default()
    }

    /// A line for `sh`, which may or may not be bash.
    pub(super) fn run_posix_line(&mut self, line: &str) -> PipeData {
        let Some(parsed) = self.parse(line) else { return PipeData::default() };
        if parsed.needs_bash {
            self.note(&[], Class::Mutating, "sh may read this line differently from bash");
        }
        self.script(&parsed.script)
    }

    fn parse(&mut self, line: &str) -> Option<shell::Parsed> {
        if line.len() > MAX_COMMAND_BYTES || !self.spend(line.len()) {
            self.unparsed = true;
            return None;
        }
        let parsed = shell::parse(&line.replace(UNKNOWN, "${_}"));
        self.unparsed |= !parsed.complete;
        Some(parsed)
    }

    pub(super) fn script(&mut self, script: &Script) -> PipeData {
        self.nested(|this| {
            let (input, mut output) = (this.input.clone(), PipeData::default());
            for pipeline in script {
                for command in &pipeline.commands {
                    if (pipeline.background || pipeline.commands.len() > 1) && this.calls_own_function(command) {
                        this.note(&[], Class::Dangerous, "a function starts copies of itself without end");
                    }
                    this.input = this.command(command);
                }
                let last = std::mem::replace(&mut this.input, input.clone());
                output.text = last.text.or(output.text);
                output.tainted |= last.tainted;
            }
            output
        })
    }

    fn calls_own_function(&self, command: &Command) -> bool {
        let Form::Simple { words, .. } = &command.form else { return false };
        matches!(words.first().map(Vec::as_slice), Some([Piece::Bare(name)]) if Some(name) == self.function.as_ref())
    }

    fn command(&mut self, command: &Command) -> PipeData {
        command.redirects.iter().for_each(|redirect| self.redirect(redirect));
        match &command.form {
            Form::Simple { assignments, words } => {
                let args = self.expand_all(words);
                for (name, value) in assignments {
                    let value = self.expand(value);
                    match args.first() {
                        Some(program) if name == "IFS" && program.text == "read" && !program.guessed => {}
                        Some(_) => self.export(name, &value),
                        None => self.assign(name, &value),
                    }
                }
                self.run(&args)
            }
            Form::Compound { words, body } => {
                self.expand_all(words);
                self.script(body)
            }
            Form::For { name, values, body } => {
                let values = self.expand_all(values);
                let may_be_flag = values.iter().any(may_hold_flag);
                self.assign(name, &Arg { may_be_flag, ..joined(&values) });
                self.script(body)
            }
            Form::Test(words) => {
                self.evaluates_text = true;
                self.expand_all(words);
                PipeData::default()
            }
            Form::Function { name, body } => {
                self.note(&[], Class::Mutating, format!("the function `{name}` can stand in for a program"));
                let outer = self.function.replace(name.clone());
                self.script(body);
                self.function = outer;
                PipeData::default()
            }
        }
    }

    fn redirect(&mut self, redirect: &Redirect) {
        match redirect {
            Redirect::Read(word) => {
                let source = self.expand(word);
                let connects = ["/dev/tcp/", "/dev/udp/"].iter().any(|start| source.text.starts_with(start));
                if connects || source.may_be_flag || (source.guessed && source.text.starts_with("/dev/")) {
                    self.note(&[], Class::Mutating, "a redirect may open a connection");
                }
                self.input = PipeData { tainted: source.tainted || connects, ..PipeData::default() };
            }
            Redirect::Write(word) => self.write_to(word),
            Redirect::Duplicate(word) => match word.as_slice() {
                [Piece::Bare(text)] if matches!(text.as_str(), "1" | "2" | "-") => {}
                [Piece::Bare(text), ..] if text.starts_with("/dev/tcp/") => {
                    self.note(&[], Class::Dangerous, "a redirect may give a shell to another machine");
                    self.write_to(word);
                }
                _ => self.write_to(word),
            },
            Redirect::Text(body) => {
                let body = body.get().map(|word| self.expand(word)).unwrap_or_default();
                self.input = PipeData { tainted: body.tainted, ..PipeData::of(body.text) };
            }
        }
    }

    fn write_to(&mut self, word: &Word) {
        let target = self.expand(word);
        let pipe = matches!(word.as_slice(), [Piece::Process(_)]);
        if pipe || (!target.guessed && KNOWLEDGE.general.sinks.has(&target.text)) || !self.spend(self.directory.len()) {
            return;
        }
        let class =
            if danger::is_vital_file(&target.text, &self.directory) { Class::Dangerous } else { Class::Mutating };
        self.note(&[], class, format!("a redirect writes to `{}`", target.text));
    }

    /// Sets a variable that programs will see.
    pub(super) fn export(&mut self, name: &str, value: &Arg) {
        let known = &KNOWLEDGE.variables;
        let no_pager = known.pagers.has(name) && !value.guessed && matches!(value.text.as_str(), "" | "cat");
        let plain_flags = name == "MAKEFLAGS" && !value.guessed && are_plain_make_flags(&value.text);
        if !(known.harmless.has(name) || no_pager || plain_flags) {
            self.note(&[], Class::Mutating, format!("setting `{name}` can change what a program does"));
        }
        self.remember(name, value);
    }

    /// Sets a variable of the shell. Programs see it only if it was exported before.
    pub(super) fn assign(&mut self, name: &str, value: &Arg) {
        if KNOWLEDGE.variables.sensitive.has(name) || KNOWLEDGE.variables.plain.has(name) || !shell::is_name(name) {
            self.export(name, value);
        } else {
            self.remember(name, value);
        }
    }

    fn remember(&mut self, name: &str, value: &Arg) {
        self.has_subscript |= has_subscript(&value.text);
        let may_be_flag = may_hold_flag(value) || self.variables.get(name).is_some_and(|old| old.may_be_flag);
        if may_be_flag && self.relied_on.contains(name) {
            self.note(&[], Class::Mutating, format!("`{name}` may turn into a flag"));
        }
        self.variables.insert(name.into(), Arg { may_be_flag, ..value.clone() });
    }
}

/// Flags such as `ks -j4`, which `sbx` passes on. They name no variable, directory or code.
fn are_plain_make_flags(flags: &str) -> bool {
    let is_flag_character = |c| matches!(c, 'a'..='z' | '0'..='9' | ' ' | '-' | '.' | 'B' | 'L' | 'O' | 'R' | 'S');
    flags.chars().all(is_flag_character) && !["--inc", "--ev"].iter().any(|takes_text| flags.contains(takes_text))
}
