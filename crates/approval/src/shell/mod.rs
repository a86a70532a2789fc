//! A parser for bash command lines. It builds a tree, and never expands or runs anything.
//!
//! It runs inside the worker, so no input may crash or stall it. The published bash parsers have crashed or run out
//! of memory on a few bytes, and a helper process around one would put two context switches, a restart policy and a
//! second failure mode into every decision. This one is safe by construction instead:
//!
//! - It is safe Rust, and reads the text only through a cursor that moves forward. Nothing is tried twice, and every
//!   loop consumes a character or ends.
//! - Only backquotes and here-documents are read again, once for each level that encloses them.
//! - Every cycle of calls passes through [`Parser::nested`], so `MAX_DEPTH` bounds the stack and the tree.
//!
//! Time and memory are therefore linear in the text. It need not accept all of bash, because what it refuses is never
//! read-only: where bash's reading is ambiguous or depends on its version, it gives up.

mod grammar;
mod parser;
mod syntax;
mod words;

use self::parser::Parser;
pub use self::syntax::{Command, Form, Piece, Redirect, Script, Word, is_name, is_name_character};

pub struct Parsed {
    /// If the text is not `complete`, the commands before the fault, which a shell may still run.
    pub script: Script,
    pub complete: bool,
    /// It uses syntax that a POSIX shell reads differently, such as `&>` or `[[ a > b ]]`.
    pub needs_bash: bool,
}

pub fn parse(text: &str) -> Parsed {
    let mut parser = Parser::new(text, 0);
    let mut script = Vec::new();
    let complete = !text.contains('\0') && parser.whole(&mut script).is_some();
    Parsed { script, complete, needs_bash: parser.needs_bash }
}
