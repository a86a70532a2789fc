//! Parses a command's arguments as its program would, and checks them against that program's entry in
//! `profiles/commands/programs.toml`.

use super::arg::Arg;
use crate::knowledge::{Language, Program, Words};
use crate::pattern::is_flag;

#[derive(Default)]
pub struct Arguments<'a> {
    /// Each flag by itself, with its value.
    pub flags: Vec<(String, Option<Arg>)>,
    pub operands: Vec<&'a Arg>,
    /// For a wrapper or a program with subcommands: the first operand that is not its own, and all that follows.
    pub rest: &'a [Arg],
    /// Some argument may turn out to be a flag.
    pub unsure: bool,
}

impl<'a> Arguments<'a> {
    pub fn read(program: &Program, args: &'a [Arg]) -> Self {
        let stops = program.runs.is_some()
            || has_subcommands(program)
            || matches!(
                program.language,
                Some(Language::Bash | Language::Sh | Language::OtherShell | Language::Interpreter | Language::Xargs)
            );
        let mut read = Self::default();
        let (mut rest, mut flags_ended) = (args, false);
        while let Some((arg, after)) = rest.split_first() {
            let operand = flags_ended || !is_flag(&arg.text);
            if operand && stops && read.operands.len() >= program.skip {
                break;
            }
            rest = after;
            read.unsure |= (arg.may_be_flag && !flags_ended) || (arg.may_split && stops);
            if operand {
                read.flag_after_all(program, arg);
                read.operands.push(arg);
                flags_ended |= program.language == Some(Language::Awk);
            } else if arg.text == "--" {
                flags_ended = true;
            } else if let Some(flag) = read.flag(program, arg) {
                let value = rest.split_first().map(|(value, after)| {
                    rest = after;
                    read.unsure |= value.may_split && (value.may_be_flag || stops || program.operands.is_some());
                    read.flag_after_all(program, value);
                    value.clone()
                });
                read.flags.push((flag, value));
            }
        }
        read.rest = rest;
        read
    }

    /// Where flags are not all listed, an unlisted one may take the `--` or the flag after it as its value. What
    /// seemed an operand or a value is then a flag.
    fn flag_after_all(&mut self, program: &Program, arg: &Arg) {
        if program.only.is_none() && program.writes.iter().next().is_some() && is_flag(&arg.text) {
            let last = self.flag(program, arg);
            self.flags.extend(last.map(|flag| (flag, None)));
        }
    }

    /// Adds the flags in one word. Returns the last instead if the next word is its value.
    fn flag(&mut self, program: &Program, arg: &Arg) -> Option<String> {
        let takes_value = |flag: &str| program.values.has(flag) || program.script.has(flag);
        let value = |text: &str| Some(Arg { text: text.into(), ..*arg });
        let (name, attached) = arg.text.split_once('=').map_or((arg.text.as_str(), None), |(n, v)| (n, Some(v)));
        let lists = [Some(&program.values), Some(&program.writes), program.only.as_ref(), program.needs.as_ref()];
        if name.starts_with("--") || lists.into_iter().flatten().any(|list| name.len() > 2 && list.has(name)) {
            if attached.is_none() && takes_value(name) {
                return Some(name.into());
            }
            self.flags.push((name.into(), attached.and_then(value)));
            return None;
        }
        let mut letters = arg.text.chars();
        letters.next();
        while let Some(letter) = letters.next() {
            let flag = format!("-{letter}");
            if !takes_value(&flag) {
                self.flags.push((flag, None));
            } else if letters.as_str().is_empty() {
                return Some(flag);
            } else {
                self.flags.push((flag, value(letters.as_str())));
                break;
            }
        }
        None
    }

    pub fn has(&self, flags: &Words) -> bool {
        self.flags.iter().any(|(flag, _)| flags.has(flag))
    }

    pub fn values<'b>(&'b self, flags: &'b Words) -> impl Iterator<Item = &'b Arg> {
        self.flags.iter().filter(|(flag, _)| flags.has(flag)).filter_map(|(_, value)| value.as_ref())
    }

    /// Why the program is not known to be read-only with these arguments, or `None` if it is.
    pub fn objection(&self, program: &Program) -> Option<String> {
        let listed = |flag: &str| {
            let lists = [&program.values, &program.script, &program.lists];
            lists.into_iter().chain(&program.only).chain(&program.needs).any(|list| list.has(flag))
        };
        for (flag, _) in &self.flags {
            // A flag's whole name wins over being the start of another's.
            let writes = program.writes.has(flag) || (program.writes.has_flag(flag) && !listed(flag));
            if writes || (program.only.is_some() && !listed(flag)) {
                return Some(format!("may change something with `{flag}`"));
            }
        }
        let limit = program.operands.filter(|_| !self.has(&program.lists));
        let checks_operands = program.words.is_some() || program.writing_words.iter().next().is_some();
        let unfit = |operand: &&Arg| {
            (limit.is_some() && operand.may_split)
                || (checks_operands && operand.guessed)
                || program.writing_words.has(&operand.text)
                || program.words.as_ref().is_some_and(|words| !words.has(&operand.text))
        };
        let checks_flags = program.writes.iter().next().is_some() || program.only.is_some() || program.runs.is_some();
        if self.unsure && (checks_flags || program.language.is_some() || has_subcommands(program)) {
            Some("has an argument that is known only when it runs".into())
        } else if program.needs.as_ref().is_some_and(|needs| !self.has(needs) && !self.has(&program.lists)) {
            Some("may change something".into())
        } else if limit.is_some_and(|limit| self.operands.len() > limit) || self.operands.iter().any(unfit) {
            Some("may change something with these arguments".into())
        } else {
            None
        }
    }
}

pub fn has_subcommands(program: &Program) -> bool {
    program.read.is_some() || !program.sub.is_empty()
}
