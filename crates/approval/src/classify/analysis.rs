//! The classifier's result: each thing that a call would do, with its class.

use sandboxd_protocol::approval::Class;
use sandboxd_protocol::text;

use super::arg::{Arg, UNKNOWN};
use super::danger;
use crate::knowledge::{KNOWLEDGE, Language};
use crate::pattern::{base_name, gives_flag};

pub struct Analysis {
    pub parts: Vec<Part>,
    /// Whether all of the call was understood.
    pub parsed: bool,
    /// Whether it is judged as an open terminal, where anything can be typed, and not by its command.
    pub runs_keys: bool,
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
    /// It is checked for danger and against `deny` rules, but needs no `allow` rule, because another part decides: it
    /// is a wrapper such as `env`, or what runs inside `ssh`.
    Shadow,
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

    /// Whether, on a terminal, it would run what is typed: as `bash` does, or `python3 -i script.py` after its script.
    pub fn is_interactive(&self) -> bool {
        let Some((program, args)) = self.words.split_first() else { return self.runs_input };
        let name = base_name(&program.text).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        let has_prompt = matches!(
            KNOWLEDGE.programs.get(name).and_then(|program| program.language),
            Some(Language::Bash | Language::Sh | Language::OtherShell | Language::Interpreter)
        );
        let asks_for_it = |arg: &Arg| gives_flag(&arg.text, "-i") || gives_flag(&arg.text, "--interactive");
        self.runs_input || (has_prompt && args.iter().any(asks_for_it))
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

pub fn relative_to<'a>(top: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(top).filter(|_| !top.is_empty())?;
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix('/') }
}
