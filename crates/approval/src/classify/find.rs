//! `find`, `fd` and `xargs`, which build commands out of paths and of their input.

use sandboxd_protocol::approval::Class;

use super::arg::{Arg, UNKNOWN};
use super::danger;
use super::flags::Arguments;
use super::state::{Classifier, PipeData};
use crate::knowledge::Program;
use crate::pattern::{base_name, is_flag};

impl Classifier {
    pub(super) fn xargs(
        &mut self,
        program: &Program,
        words: &[Arg],
        arguments: &Arguments,
        objection: Option<String>,
    ) -> PipeData {
        let input = std::mem::take(&mut self.input);
        let text = input.text.filter(|text| self.spend(text.len() * 8));
        let from_file = arguments.flags.iter().any(|(flag, _)| flag == "-a" || flag == "--arg-file");
        let may_be_flag = !input.found_paths || from_file;
        let item = |text: &str| Arg { text: text.into(), tainted: input.tainted, may_be_flag, ..Arg::unknown() };
        let mut items: Vec<Arg> = text.iter().flat_map(|text| text.split_whitespace()).map(item).collect();
        items.push(item("\0"));
        let mut inner = arguments.rest.to_vec();
        match arguments.values(&program.script).last().filter(|placeholder| !placeholder.text.is_empty()) {
            Some(placeholder) => {
                let guess = items.first().cloned().unwrap_or_default();
                let objection = objection.or_else(|| placeholder.guessed.then(|| "replaces unknown text".into()));
                self.replace(&mut inner, &placeholder.text, &Arg { may_split: false, ..guess });
                self.wraps(words, objection, |this| this.run(&inner))
            }
            None if inner.is_empty() => self.wraps(words, objection, |_| PipeData::default()),
            None => {
                inner.extend(items);
                self.wraps(words, objection, |this| this.run(&inner))
            }
        }
    }

    fn replace(&mut self, words: &mut [Arg], placeholder: &str, item: &Arg) {
        for word in words.iter_mut().filter(|word| word.text.contains(placeholder)) {
            if self.spend(word.text.matches(placeholder).count() * item.text.len()) {
                let may_be_flag = word.may_be_flag
                    || word.text.starts_with('-')
                    || (item.may_be_flag && word.text.starts_with(placeholder));
                let (may_split, tainted) = (word.may_split || item.may_split, word.tainted || item.tainted);
                *word = Arg {
                    text: word.text.replace(placeholder, &item.text),
                    guessed: true,
                    may_split,
                    may_be_flag,
                    tainted,
                };
            }
        }
    }

    /// Its command runs from a flag in `writes`, written as a word of its own, to a `;` or the end.
    pub(super) fn fd(&mut self, program: &Program, words: &[Arg], args: &[Arg]) -> PipeData {
        const PLACEHOLDERS: [&str; 5] = ["{}", "{/}", "{//}", "{.}", "{/.}"];
        let (mut own, mut commands) = (Vec::new(), Vec::new());
        for stretch in args.split(|arg| arg.text == ";") {
            let mut halves = stretch.splitn(2, |arg| program.writes.has(&arg.text));
            own.extend_from_slice(halves.next().unwrap_or_default());
            commands.extend(halves.next().map(<[Arg]>::to_vec));
        }
        let arguments = Arguments::read(program, &own);
        let may_end = |word: &Arg| word.may_be_flag || (word.guessed && word.text.starts_with([UNKNOWN, ';']));
        let unsure = commands.iter().flatten().any(may_end);
        let objection = arguments.objection(program);
        self.conclude(
            words,
            objection.or_else(|| unsure.then(|| "has an argument that is known only when it runs".into())),
        );

        let is_all = |pattern: &&Arg| matches!(pattern.text.as_str(), "" | "." | ".*");
        let picks = arguments.has(&program.lists) || !arguments.operands.first().is_none_or(is_all);
        let root = arguments.operands.get(1).map_or(".", |root| &root.text);
        let text = if picks { format!("./{UNKNOWN}/{UNKNOWN}") } else { root.into() };
        let found = Arg { guessed: true, may_split: true, ..Arg::exact(text) };
        for mut command in commands {
            if !command.iter().any(|word| PLACEHOLDERS.iter().any(|placeholder| word.text.contains(placeholder))) {
                command.push(found.clone());
            }
            PLACEHOLDERS.iter().for_each(|placeholder| self.replace(&mut command, placeholder, &found));
            self.run(&command);
        }
        PipeData::of(found.text)
    }

    pub(super) fn find(&mut self, program: &Program, words: &[Arg], args: &[Arg]) -> PipeData {
        let mut roots = args.iter().filter(|arg| !matches!(arg.text.as_str(), "-H" | "-L" | "-P"));
        let root = roots.next().filter(|root| !is_flag(&root.text)).map_or(".", |root| &root.text);
        // With a test that picks files out, what is found is something below the root, not all of it.
        let picks = args.iter().any(|arg| program.lists.has(&arg.text)) && root != "/";
        let found =
            Arg { guessed: true, ..Arg::exact(if picks { format!("./{UNKNOWN}/{UNKNOWN}") } else { root.into() }) };
        let (mut rest, mut objection, mut commands) = (args, None, Vec::new());
        while let Some((arg, after)) = rest.split_first() {
            rest = after;
            if arg.may_be_flag || program.writes.has(&arg.text) {
                objection = Some(format!("may change something with `{}`", arg.text));
            } else if program.values.has(&arg.text)
                && rest.first().is_some_and(|value| !(value.may_split && value.may_be_flag))
            {
                rest = rest.get(1..).unwrap_or_default();
            } else if program.script.has(&arg.text) {
                let mut command: Vec<Arg> = Vec::new();
                while let Some((word, after)) = rest.split_first() {
                    rest = after;
                    if word.text == ";" || (word.text == "+" && command.last().is_some_and(|last| last.text == "{}")) {
                        command.iter_mut().rev().take(1).for_each(|last| last.may_split |= word.text == "+");
                        break;
                    }
                    if word.may_be_flag || (word.guessed && word.text.starts_with([UNKNOWN, ';'])) {
                        objection = Some("has an argument that is known only when it runs".into());
                    }
                    command.push(word.clone());
                }
                self.replace(&mut command, "{}", &found);
                commands.push(command);
            }
        }
        let deletes = args.iter().any(|arg| arg.text == "-delete")
            || commands.iter().any(|command| command.first().is_some_and(|name| base_name(&name.text) == "rm"));
        if deletes && danger::is_vital_tree(&found.text, &self.directory) {
            self.note(words, Class::Dangerous, "deletes a system or home directory");
        } else {
            self.conclude(words, objection);
        }
        commands.iter().for_each(|command| drop(self.run(command)));
        let found_paths = commands.is_empty()
            && !args.iter().any(|arg| matches!(arg.text.as_str(), "-printf" | "-ls" | "-D" | "--help" | "-help"));
        PipeData { found_paths, ..PipeData::of(found.text) }
    }
}
