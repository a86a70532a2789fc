//! Splits a call into the things that it would do, and gives each a class. Nothing here does I/O.
//!
//! A part is read-only only if the data says so of its program and of every argument. What is merely guessed, such
//! as a variable's value or what flows down a pipe, can make a part dangerous but never read-only.

mod danger;
mod expand;
mod find;
mod flags;
mod languages;
mod programs;
mod walk;

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use sandboxd_protocol::approval::Class;
use sandboxd_protocol::text;

use crate::call::FileChange;
use crate::limits::MAX_COMMAND_BYTES;

/// Lines inside lines, wrappers and substitutions, together. It bounds the stack.
const MAX_DEPTH: usize = 48;
/// Text that is parsed again or copied, and a charge for each word. It bounds time and memory.
const FUEL: usize = 8 * MAX_COMMAND_BYTES;
const FUEL_PER_WORD: usize = 32;
/// Stands for text that is known only when the line runs. No real argument contains it.
const UNKNOWN: char = '\0';

pub struct Analysis {
    pub parts: Vec<Part>,
    /// Whether all of the call was understood.
    pub parsed: bool,
    /// The likely directory at its end.
    pub directory: String,
}

/// One thing that a call would do.
pub struct Part {
    /// The command, after any `sudo`. Empty for a redirect or assignment, which no rule covers.
    pub words: Vec<Arg>,
    /// The program that runs it as another user.
    pub elevated_by: Option<String>,
    pub class: Class,
    pub why: String,
    pub role: Role,
    /// Where a mutating command is likely to run.
    pub directory: String,
    /// It takes its code or its statements from its input, so its words say nothing of what it does.
    pub runs_input: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It must pass for the call to pass.
    Own,
    /// It is checked for danger and against `deny` rules, but another part answers for it: a wrapper, or what runs
    /// inside `ssh`.
    Shadow,
}

/// A word after expansion, as far as that can be known.
#[derive(Clone, Default)]
pub struct Arg {
    /// The text, or the best guess at it.
    pub text: String,
    /// The text is only a guess.
    pub guessed: bool,
    /// It may become several words, or none.
    pub many: bool,
    /// It may become a flag that the text does not show.
    pub wild: bool,
    /// It holds, or names a pipe of, downloaded or decoded text.
    pub foreign: bool,
}

impl Arg {
    pub fn exact(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    fn unknown() -> Self {
        Self { text: UNKNOWN.into(), guessed: true, many: true, wild: true, foreign: false }
    }
}

impl Analysis {
    pub fn class(&self) -> Class {
        let least = if self.parsed { Class::ReadOnly } else { Class::Mutating };
        self.parts.iter().map(|part| part.class).fold(least, Class::max)
    }
}

impl Part {
    /// The words that `allow` rules and remembered answers are held against.
    pub fn rule_words(&self) -> impl Iterator<Item = &str> {
        self.elevated_by.as_deref().into_iter().chain(self.words.iter().map(|word| word.text.as_str()))
    }

    /// Its directory, from `workspace` if it is in there. `None` if that is known only when the line runs.
    pub fn place(&self, workspace: &str) -> Option<String> {
        let directory = danger::normalise(&self.directory);
        let place = relative_to(workspace, &directory).unwrap_or(&directory);
        (!place.contains(UNKNOWN)).then(|| place.to_owned())
    }

    /// A sentence that is safe to print.
    pub fn describe(&self) -> String {
        let command = self.rule_words().take(12).collect::<Vec<_>>().join(" ");
        let sentence = match text::shorten(&command, 100) {
            command if command.is_empty() => text::shorten(&self.why, 200).into_owned(),
            command => format!("`{command}` {}", text::shorten(&self.why, 200)),
        };
        text::escape(sentence.replace(UNKNOWN, "…"))
    }
}

fn relative_to<'a>(top: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(top).filter(|_| !top.is_empty())?;
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix('/') }
}

/// What flows through a pipe, as far as that can be guessed.
#[derive(Clone, Default)]
struct Flow {
    text: Option<Rc<str>>,
    foreign: bool,
    /// Not a guess: it comes straight from `find` or another lister of files, and so holds no flags.
    found_paths: bool,
}

impl Flow {
    fn of(text: impl Into<Rc<str>>) -> Self {
        Self { text: Some(text.into()), ..Self::default() }
    }
}

/// Collects the parts of one call.
#[derive(Default)]
pub struct Classifier {
    parts: Vec<Part>,
    unparsed: bool,
    depth: usize,
    spent: usize,
    /// What the command in hand reads.
    input: Flow,
    /// The likely directory.
    directory: String,
    variables: HashMap<String, Arg>,
    /// Variables that were taken to hold no flag. A loop may bring a later assignment round to that use.
    relied_on: HashSet<String>,
    /// The names that files downloaded by this call may have.
    downloads: HashSet<String>,
    elevated_by: Option<String>,
    shadowed: bool,
    /// The function being defined.
    function: Option<String>,
    /// bash evaluates `a[$(…)]` wherever it takes text as a number or a name: the two must not meet in one line.
    evaluates_text: bool,
    has_subscript: bool,
}

impl Classifier {
    pub fn new(directory: Option<&str>) -> Self {
        Self { directory: directory.filter(|path| path.len() < 4096).unwrap_or_default().into(), ..Self::default() }
    }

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
        for spelling in path.into_iter().skip(1).chain(from.into_iter().flatten()) {
            let words = [method.to_owned(), spelling].into_iter().chain(options.iter().cloned());
            self.changes(&words.map(Arg::exact).collect::<Vec<_>>(), "changes files");
        }
        self.finish()
    }

    fn finish(mut self) -> Analysis {
        if self.evaluates_text && self.has_subscript {
            self.note(&[], Class::Mutating, "quoted text may be run as an array subscript");
        }
        Analysis { parts: self.parts, parsed: !self.unparsed, directory: self.directory }
    }

    /// Whether there was fuel enough. If not, the call is unparsed.
    fn spend(&mut self, amount: usize) -> bool {
        self.spent = self.spent.saturating_add(amount);
        self.unparsed |= self.spent > FUEL;
        self.spent <= FUEL
    }

    fn nested(&mut self, walk: impl FnOnce(&mut Self) -> Flow) -> Flow {
        if self.depth >= MAX_DEPTH || !self.spend(1) {
            self.unparsed = true;
            return Flow::default();
        }
        self.depth += 1;
        let output = walk(self);
        self.depth -= 1;
        output
    }

    /// Walks something that another part answers for.
    fn shadow(&mut self, walk: impl FnOnce(&mut Self) -> Flow) -> Flow {
        let outer = std::mem::replace(&mut self.shadowed, true);
        let output = walk(self);
        self.shadowed = outer;
        output
    }

    fn note(&mut self, words: &[Arg], class: Class, why: impl Into<String>) {
        self.spend(words.iter().map(|word| word.text.len() + 1).sum());
        let role = if self.shadowed { Role::Shadow } else { Role::Own };
        let elevated_by = self.elevated_by.clone().filter(|_| !words.is_empty());
        let (words, why, directory) = (words.to_vec(), why.into(), String::new());
        self.parts.push(Part { words, elevated_by, class, why, role, directory, runs_input: false });
    }

    /// Marks the parts that `judge` notes as running their input.
    fn running_input(&mut self, judge: impl FnOnce(&mut Self)) {
        let first = self.parts.len();
        judge(self);
        self.parts[first..].iter_mut().for_each(|part| part.runs_input = true);
    }

    /// Notes a command that is not read-only, as dangerous if the data says so.
    fn changes(&mut self, words: &[Arg], why: impl Into<String>) {
        let affordable = self.spend(words.len() * self.directory.len());
        match affordable.then(|| danger::of_command(words, &self.directory)).flatten() {
            Some(harm) => self.note(words, Class::Dangerous, harm),
            None => self.note(words, Class::Mutating, why),
        }
        if let Some(part) = self.parts.last_mut().filter(|_| affordable) {
            part.directory.clone_from(&self.directory);
        }
    }
}
