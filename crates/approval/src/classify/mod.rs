//! Splits a call into the things that it would do, and gives each a class. Nothing here does I/O.
//!
//! A part is read-only only if the data says so of its program and of every argument. What is merely guessed, such
//! as a variable's value or what flows down a pipe, can make a part dangerous but never read-only.

mod analysis;
mod arg;
mod danger;
mod expand;
mod find;
mod flags;
mod languages;
mod programs;
mod state;
mod walk;

use sandboxd_protocol::approval::Class;
use sandboxd_protocol::text;

use self::analysis::relative_to;
pub use self::analysis::{Analysis, Part, Role};
pub use self::arg::Arg;
pub use self::state::Classifier;
use self::state::FUEL_PER_WORD;
use crate::action::FileChange;
use crate::limits::MAX_COMMAND_BYTES;

impl Classifier {
    pub fn set_variable(&mut self, name: &str, value: &str) {
        if self.spend(FUEL_PER_WORD) {
            self.export(name, &Arg::exact(text::shorten(value, MAX_COMMAND_BYTES)));
        }
    }

    pub fn set_input(&mut self, input: &[u8]) {
        // One byte more than a line may have, so that a longer script counts as unparsed.
        let head = input.get(..=MAX_COMMAND_BYTES).unwrap_or(input);
        self.input.text = Some(String::from_utf8_lossy(head).into());
    }

    pub fn line(mut self, line: &str) -> Analysis {
        self.run_line(line);
        self.finish()
    }

    pub fn program(mut self, program: &str, args: &[Vec<u8>]) -> Analysis {
        if program.len() + args.iter().map(|arg| arg.len() + 1).sum::<usize>() > MAX_COMMAND_BYTES {
            self.unparsed = true;
        } else {
            let args = args.iter().map(|arg| match String::from_utf8_lossy(arg) {
                text if text.as_bytes() == arg => Arg::exact(text),
                text => Arg { guessed: true, ..Arg::exact(text) },
            });
            self.run(&std::iter::once(Arg::exact(program)).chain(args).collect::<Vec<_>>());
        }
        self.finish()
    }

    /// A file that starts with `#!`, judged as the input of the program that is named there.
    pub fn whole_script(mut self, script: &str) -> Analysis {
        // No words: a rule for that program must not cover whatever script it is given.
        self.note(&[], Class::Mutating, "it runs a script");
        self.set_input(script.as_bytes());
        // The kernel passes all that follows the program as one argument.
        let first = script.lines().next().unwrap_or_default().trim_start_matches("#!").trim();
        match first.split_once([' ', '\t']) {
            Some((program, argument)) => self.program(program, &[argument.trim_start().into()]),
            None => self.program(first, &[]),
        }
    }

    /// A method that changes a file, judged as a command of that name.
    pub fn file_method(mut self, FileChange { method, top, path, from, options }: FileChange) -> Analysis {
        // Rules are held against a path without its `..`, which would lead out of any prefix.
        let spellings = |path: &str| {
            let whole =
                danger::resolve(&if path.starts_with('/') { path.to_owned() } else { format!("./{path}") }, top);
            [
                relative_to(top, &whole).map_or(&*whole, |rest| if rest.is_empty() { "." } else { rest }).to_owned(),
                whole,
            ]
        };
        let (path, from) = (spellings(path), from.map(spellings));
        let own = [method.to_owned(), path[0].clone()]
            .into_iter()
            .chain(from.iter().map(|from| format!("--from={}", from[0])));
        self.changes(&own.chain(options.iter().cloned()).map(Arg::exact).collect::<Vec<_>>(), "changes files");
        // A `deny` rule holds for either end of a move, and however it spells the path.
        self.shadowed = true;
        // What may not be written may not be edited.
        let as_write = path.iter().filter(|_| method == "edit_file").map(|spelling| ("write_file", spelling));
        for (method, spelling) in
            path.iter().skip(1).chain(from.iter().flatten()).map(|it| (method, it)).chain(as_write)
        {
            let words = [method.to_owned(), spelling.clone()].into_iter().chain(options.iter().cloned());
            self.changes(&words.map(Arg::exact).collect::<Vec<_>>(), "changes files");
        }
        self.finish()
    }

    fn finish(mut self) -> Analysis {
        if self.evaluates_text && self.has_subscript {
            self.note(&[], Class::Mutating, "quoted text may be run as an array subscript");
        }
        Analysis { parts: self.parts, parsed: !self.unparsed, runs_keys: false, directory: self.directory }
    }
}
