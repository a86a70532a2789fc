//! Turns words into arguments, walking their substitutions and keeping track of what cannot be known.

use super::arg::{Arg, UNKNOWN, has_subscript};
use super::state::{Classifier, FUEL_PER_WORD};
use crate::knowledge::KNOWLEDGE;
use crate::shell::{Form, Piece, Script, Word, is_name, is_name_character};

impl Classifier {
    pub(super) fn expand_all(&mut self, words: &[Word]) -> Vec<Arg> {
        let mut args = Vec::new();
        for word in words {
            let arg = self.expand(word);
            if !arg.may_split {
                args.push(arg);
                continue;
            }
            // Spaces in a pattern are quoted. Those in an unquoted expansion split it.
            let splits = word.iter().any(|piece| !matches!(piece, Piece::Bare(_) | Piece::Quoted(_)));
            let mut pending: Vec<String> = match arg.text.split_whitespace().rev().map(String::from) {
                fields if splits && !arg.text.trim().is_empty() => fields.collect(),
                _ => vec![arg.text.clone()],
            };
            while let Some(text) = pending.pop().filter(|text| self.spend(text.len() + FUEL_PER_WORD)) {
                match first_braces(&text) {
                    Some((head, choices, tail)) if self.spend(text.len() * choices.split(',').count()) => {
                        pending.extend(choices.rsplit(',').map(|choice| format!("{head}{choice}{tail}")));
                    }
                    _ => args.push(Arg { may_be_flag: arg.may_be_flag || text.starts_with('-'), text, ..arg }),
                }
            }
        }
        args
    }

    pub(super) fn expand(&mut self, word: &Word) -> Arg {
        let mut arg = Arg::default();
        self.spend(FUEL_PER_WORD);
        let literal = |text: &str| word.iter().any(|piece| matches!(piece, Piece::Bare(bare) if bare.contains(text)));
        let braces = literal("{") && (literal(",") || literal(".."));
        let globs = literal("*") || literal("?") || (literal("[") && literal("]"));
        // Whether the next text could still be part of a flag's name.
        let mut in_name = true;
        for piece in word {
            let (value, quoted) = match piece {
                Piece::Bare(text) => {
                    let home = arg.text.is_empty() && text.starts_with('~');
                    let name = text.split('=').next().unwrap_or_default();
                    let in_flag =
                        in_name && (arg.text.starts_with('-') || (arg.text.is_empty() && name.starts_with('-')));
                    // `[-]i` and `?i` spell a flag on purpose. `*` meets one only in a file's name.
                    let spells = arg.text.is_empty() && name.starts_with(['[', '?']);
                    arg.may_be_flag |= globs && (spells || (in_flag && name.contains(['*', '?', '['])));
                    (Arg { guessed: home, ..Arg::exact(text) }, true)
                }
                Piece::Quoted(text) => (Arg::exact(text), true),
                Piece::Variable { name, modifier, quoted } => {
                    let subscripted = matches!(modifier.first(), Some(Piece::Quoted(text)) if text.starts_with('['));
                    (self.variable(name, modifier), *quoted && name != "@" && !subscripted)
                }
                Piece::Command { script, quoted } => {
                    let output = self.script(script);
                    let may_be_flag = !prints_plain_words(script);
                    let text = output.text.filter(|text| may_be_flag && self.spend(text.len()));
                    let text = text.map_or(UNKNOWN.into(), |text| text.trim_end().into());
                    (Arg { text, guessed: true, may_split: false, may_be_flag, tainted: output.tainted }, *quoted)
                }
                Piece::Process(script) => {
                    let tainted = self.script(script).tainted;
                    (Arg { guessed: true, tainted, ..Arg::exact("/dev/fd/63") }, true)
                }
                Piece::Arithmetic(expression) => {
                    self.arithmetic(expression);
                    (Arg { guessed: true, ..Arg::exact("0") }, true)
                }
            };
            let in_flag = in_name && arg.text.starts_with('-');
            arg.may_be_flag |= (value.may_be_flag && (!quoted || in_name)) || (value.guessed && in_flag);
            // The expansions so far may all be empty.
            arg.may_be_flag |= arg.guessed && in_name && !in_flag && value.text.starts_with('-');
            arg.guessed |= value.guessed;
            arg.may_split |= !quoted;
            arg.tainted |= value.tainted;
            arg.text.push_str(&value.text);
            if !value.guessed && !value.text.is_empty() {
                in_name &= !value.text.contains('=') && arg.text.starts_with('-');
            }
        }
        arg.may_split |= braces || globs;
        arg.guessed |= arg.may_split;
        arg.may_be_flag |= braces && arg.text.starts_with('{') && (arg.text.contains('-') || arg.text.contains(".."));
        self.has_subscript |= has_subscript(&arg.text);
        arg
    }

    fn variable(&mut self, name: &str, modifier: &Word) -> Arg {
        let affordable = self.spend(self.variables.get(name).map_or(0, |value| value.text.len()));
        let mut value = match self.variables.get(name) {
            Some(value) if affordable => value.clone(),
            None if name == "HOME" => Arg::exact("~"),
            None if KNOWLEDGE.variables.plain.has(name) => Arg::exact(UNKNOWN),
            _ => Arg::unknown(),
        };
        if !value.may_be_flag {
            self.relied_on.insert(name.into());
        }
        if !modifier.is_empty() {
            let modifier = self.expand(modifier);
            let operator = modifier.text.trim_start_matches(':');
            if operator.starts_with('=') {
                self.assign(name, &Arg::unknown());
            }
            // A subscript or an offset is arithmetic.
            let offset = modifier.text.starts_with(':') && !operator.starts_with(['-', '=', '?', '+']);
            if offset || modifier.text.trim_start_matches('#').starts_with('[') {
                self.evaluate(&modifier.text);
            }
            value.may_be_flag = true;
            value.tainted |= modifier.tainted;
        }
        Arg { guessed: true, ..value }
    }

    fn arithmetic(&mut self, expression: &Word) {
        let expression = self.expand(expression);
        self.evaluate(&expression.text);
    }

    fn evaluate(&mut self, expression: &str) {
        self.evaluates_text = true;
        if ["=", "++", "--"].iter().any(|operator| expression.contains(operator)) {
            for name in expression.split(|c| !is_name_character(c)).filter(|name| is_name(name)) {
                self.assign(name, &Arg { guessed: true, ..Arg::exact("0") });
            }
        }
    }
}

/// Whether this is one command whose output is paths, numbers or hashes, with no flag of the caller's making.
fn prints_plain_words(script: &Script) -> bool {
    let [pipeline] = script.as_slice() else { return false };
    let [command] = pipeline.commands.as_slice() else { return false };
    let Form::Simple { words, .. } = &command.form else { return false };
    let bare = words.iter().map(|word| match word.as_slice() {
        [Piece::Bare(text)] => Some(text.as_str()),
        _ => None,
    });
    bare.collect::<Option<Vec<_>>>()
        .is_some_and(|words| KNOWLEDGE.general.plain_output.iter().any(|phrase| phrase.is(words.iter().copied())))
}

/// The text before, inside and after the first innermost `{a,b}`.
fn first_braces(text: &str) -> Option<(&str, &str, &str)> {
    let (before, tail) = text.split_once('}')?;
    let (head, choices) = before.rsplit_once('{')?;
    choices.contains(',').then_some((head, choices, tail))
}
