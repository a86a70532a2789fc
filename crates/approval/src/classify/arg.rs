//! A command's argument after expansion, with what is unknown about it until the line runs.

/// Stands for text that is known only when the line runs. No real argument contains it.
pub const UNKNOWN: char = '\0';

/// A word after expansion, as far as that can be known.
#[derive(Clone, Default)]
pub struct Arg {
    /// The text, or the best guess at it.
    pub text: String,
    /// The text is only a guess.
    pub guessed: bool,
    /// It may become several words, or none.
    pub may_split: bool,
    /// It may become a flag that the text does not show.
    pub may_be_flag: bool,
    /// It holds, or names a pipe of, downloaded or decoded text.
    pub tainted: bool,
}

impl Arg {
    pub fn exact(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub fn unknown() -> Self {
        Self { text: UNKNOWN.into(), guessed: true, may_split: true, may_be_flag: true, tainted: false }
    }
}

/// Whether a value, used as an argument, may be a flag or split into one.
pub fn may_hold_flag(value: &Arg) -> bool {
    let partly_unknown = value.text.contains(UNKNOWN) && !value.text.starts_with(UNKNOWN);
    value.may_be_flag || partly_unknown || value.text.split_whitespace().any(|field| field.starts_with(['-', '[', '?']))
}

pub fn has_subscript(text: &str) -> bool {
    text.split_once('[').is_some_and(|(_, rest)| rest.contains("$(") || rest.contains('`'))
}

/// The arguments as one, with spaces between them.
pub fn joined(args: &[Arg]) -> Arg {
    Arg {
        text: args.iter().map(|arg| arg.text.as_str()).collect::<Vec<_>>().join(" "),
        guessed: args.iter().any(|arg| arg.guessed),
        may_split: false,
        may_be_flag: args.iter().any(|arg| arg.may_be_flag),
        tainted: args.iter().any(|arg| arg.tainted),
    }
}
