//! What the classifier knows as it walks a call, and the limits on its work. The walk itself is in `walk`, `expand`,
//! `programs` and `find`.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use sandboxd_protocol::approval::Class;

use super::analysis::{Part, Role};
use super::arg::Arg;
use super::danger;
use crate::limits::MAX_COMMAND_BYTES;

/// The deepest nesting of lines, wrappers and substitutions together. It bounds the stack.
const MAX_DEPTH: usize = 48;
/// The work that one call may cost: a unit for each byte that is parsed again or copied, and [`FUEL_PER_WORD`] for each
/// word. It bounds time and memory.
const FUEL: usize = 8 * MAX_COMMAND_BYTES;
pub const FUEL_PER_WORD: usize = 32;

/// What flows through a pipe, as far as that can be guessed.
#[derive(Clone, Default)]
pub struct PipeData {
    pub text: Option<Rc<str>>,
    pub tainted: bool,
    /// Not a guess: it comes straight from `find` or another lister of files, and so holds no flags.
    pub found_paths: bool,
}

impl PipeData {
    pub fn of(text: impl Into<Rc<str>>) -> Self {
        Self { text: Some(text.into()), ..Self::default() }
    }
}

/// Collects the parts of one call.
#[derive(Default)]
pub struct Classifier {
    pub(super) parts: Vec<Part>,
    pub(super) unparsed: bool,
    depth: usize,
    spent: usize,
    /// The standard input of the command that is being classified.
    pub(super) input: PipeData,
    /// The likely directory.
    pub(super) directory: String,
    pub(super) variables: HashMap<String, Arg>,
    /// Variables that were taken to hold no flag. A loop may bring a later assignment round to that use.
    pub(super) relied_on: HashSet<String>,
    /// The names that files downloaded by this call may have.
    pub(super) downloads: HashSet<String>,
    pub(super) elevated_by: Option<String>,
    pub(super) shadowed: bool,
    /// The function being defined.
    pub(super) function: Option<String>,
    /// bash evaluates `a[$(…)]` wherever it takes text as a number or a name: the two must not meet in one line.
    pub(super) evaluates_text: bool,
    pub(super) has_subscript: bool,
}

impl Classifier {
    pub fn new(directory: Option<&str>) -> Self {
        Self { directory: directory.filter(|path| path.len() < 4096).unwrap_or_default().into(), ..Self::default() }
    }

    /// Charges `amount` of work, and returns whether the total is within [`FUEL`]. If not, the call counts as unparsed.
    pub(super) fn spend(&mut self, amount: usize) -> bool {
        self.spent = self.spent.saturating_add(amount);
        self.unparsed |= self.spent > FUEL;
        self.spent <= FUEL
    }

    pub(super) fn nested(&mut self, walk: impl FnOnce(&mut Self) -> PipeData) -> PipeData {
        if self.depth >= MAX_DEPTH || !self.spend(1) {
            self.unparsed = true;
            return PipeData::default();
        }
        self.depth += 1;
        let output = walk(self);
        self.depth -= 1;
        output
    }

    /// Runs `walk`, and gives the parts that it notes the role [`Role::Shadow`].
    pub(super) fn shadow(&mut self, walk: impl FnOnce(&mut Self) -> PipeData) -> PipeData {
        let outer = std::mem::replace(&mut self.shadowed, true);
        let output = walk(self);
        self.shadowed = outer;
        output
    }

    pub(super) fn note(&mut self, words: &[Arg], class: Class, why: impl Into<String>) {
        self.spend(words.iter().map(|word| word.text.len() + 1).sum());
        let role = if self.shadowed { Role::Shadow } else { Role::Own };
        let elevated_by = self.elevated_by.clone().filter(|_| !words.is_empty());
        let (words, why, directory) = (words.to_vec(), why.into(), String::new());
        self.parts.push(Part { words, elevated_by, class, why, role, directory, runs_input: false });
    }

    /// Marks the parts that `judge` notes as running their input.
    pub(super) fn running_input(&mut self, judge: impl FnOnce(&mut Self)) {
        let first = self.parts.len();
        judge(self);
        self.parts[first..].iter_mut().for_each(|part| part.runs_input = true);
    }

    /// Notes a command that is not read-only, as dangerous if the data says so.
    pub(super) fn changes(&mut self, words: &[Arg], why: impl Into<String>) {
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
