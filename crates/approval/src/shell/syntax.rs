//! The syntax tree of a command line, and the characters that make up names and words.

use std::cell::OnceCell;
use std::rc::Rc;

pub type Script = Vec<Pipeline>;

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

pub fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit()) && text.chars().all(is_name_character)
}

pub fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

pub fn ends_word(character: char) -> bool {
    matches!(character, ' ' | '\t' | '\n' | ';' | '&' | '|' | '(' | ')' | '<' | '>')
}
