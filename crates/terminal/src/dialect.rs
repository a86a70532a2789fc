//! The shells that `shell_exec` can drive, and the scripts that each is given. It does no I/O.
//!
//! A command must reach the shell's parser as if it were typed, since `eval` and `.` change `set -e`, PIPESTATUS and
//! the text of errors. Typing it would expose it to completion and to limits on a line's length. So it is put in a
//! file, from which a hook moves it to the line editor's buffer, or to an alias where there is no such editor.

use std::sync::LazyLock;

use regex::Regex;
use rustix::termios::Termios;
use sandbox_core::plan::SHARED_DIR;
use sandboxd_approval::shell;
use sandboxd_init::probe::Reading;
use sandboxd_protocol::text;
use serde::{Deserialize, Serialize};

use crate::pty;

/// A longer command is given to `eval`. A line editor would draw all of it, in time that grows with the square.
const TYPED_BYTES: usize = 64 << 10;

/// A line editor reads a paste byte by byte, so for a longer line a file is quicker.
const PASTED_BYTES: usize = 100;

/// Follows a command, to put back the hooks that it may have removed. It keeps `$?` and `$_`, but not PIPESTATUS.
const REPAIR: &str =
    r#"{ __sbx_hush "$_"; } 2>/dev/null; __sbx_repair; { __sbx_return "$__sbx_word" && : "$_"; } 2>/dev/null"#;

/// A command that reads a file.
static SOURCE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?:^|[;&|({\n]|then|do)\s*(?:source|\.)[ \t]").expect("it is valid"));

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dialect {
    /// bash, or a POSIX sh. The hooks find out which, as `sh` may be either.
    #[default]
    Bourne,
    Zsh,
    Fish,
}

/// How a shell takes a command now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Way {
    /// A key has the hooks load the command into the line editor.
    Key,
    /// One line loads it into an alias, and the next names that.
    #[default]
    Alias,
}

/// A command line that starts a shell which reads its commands from the terminal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Interactive {
    pub dialect: Dialect,
    editor: Editor,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Editor {
    Present,
    /// `sh` may be any of several shells.
    Unknown,
    TurnedOff,
}

impl Interactive {
    /// `arguments` start with the program's name.
    pub fn of<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let mut arguments = arguments.into_iter();
        // A login shell's name starts with a dash.
        let mut names = arguments.by_ref().map(|path| path.rsplit('/').next().unwrap_or(path).trim_start_matches('-'));
        let (dialect, mut editor) = match names.find(|name| *name != "busybox")? {
            "sh" | "dash" | "ash" => (Dialect::Bourne, Editor::Unknown),
            "bash" => (Dialect::Bourne, Editor::Present),
            "zsh" => (Dialect::Zsh, Editor::Present),
            "fish" => (Dialect::Fish, Editor::Present),
            _ => return None,
        };
        while let Some(argument) = arguments.next() {
            match argument {
                "--rcfile" | "--init-file" | "--init-command" | "-o" | "+o" | "-O" | "+O" => drop(arguments.next()),
                "-C" if dialect == Dialect::Fish => drop(arguments.next()),
                "--noediting" => editor = Editor::TurnedOff,
                _ if argument.starts_with("--") && !argument.starts_with("--command") => {}
                _ if argument.starts_with(['-', '+']) && !argument.contains('c') => {}
                _ => return None,
            }
        }
        Some(Self { dialect, editor })
    }

    /// Whether it reads as it does at its prompt, and not as its `read` does. `modes` are the terminal's.
    pub fn is_like_prompt(self, reading: Reading, modes: &Termios) -> bool {
        match (pty::is_canonical(modes), self.editor) {
            (false, _) => true,
            (true, _) if !pty::echoes(modes) => false,
            (true, Editor::Present) => false,
            (true, Editor::Unknown) => reading == Reading::Lines,
            (true, Editor::TurnedOff) => true,
        }
    }
}

impl Dialect {
    /// The script that installs the hooks. `prompts` is the number of the last prompt, and `preamble` runs first.
    pub fn hooks(self, key: &str, prompts: u64, preamble: &str) -> String {
        const COMMON: &str = include_str!("hooks/common.sh");
        let (parts, builtin): (&[&str], _) = match self {
            Self::Bourne => (&[COMMON, include_str!("hooks/sh.sh"), include_str!("hooks/bash.sh")], "command"),
            Self::Zsh => (&[COMMON, include_str!("hooks/zsh.zsh")], "builtin"),
            Self::Fish => (&[include_str!("hooks/fish.fish")], "builtin"),
        };
        let script = parts.join("\n").replace("@KEY@", key).replace("@COUNT@", &prompts.to_string());
        // The preamble holds the user's text, so it comes last.
        script.replace("@DIRECTORY@", SHARED_DIR).replace("@BUILTIN@", builtin).replace("@PREAMBLE@", preamble)
    }

    /// The line that has a shell read its hooks. A space answers a start-up question with "no", and the next one keeps
    /// the line out of the history. Its status is that of the last command, which must not end a shell under `set -e`.
    pub fn line_for_hooks(self, path: &str) -> String {
        if self == Self::Fish { format!("  source {path}\n") } else { format!("  . {path} && :\n") }
    }

    /// What to type for a short line that needs nothing of bash's hooks. It takes about a third less time than a script.
    pub fn paste(self, command: &str, way: Way) -> Option<String> {
        let is_special = |key: char| key.is_control() || "!^".contains(key);
        // The hooks take their mark out of PS1 as they load a script.
        let is_plain = command.len() <= PASTED_BYTES && !command.contains(is_special) && !command.contains("PS1");
        ((self, way) == (Self::Bourne, Way::Key) && is_plain && !may_remove_hooks(command) && is_plainly_whole(command))
            .then(|| format!("\x1b[200~{command}\x1b[201~\r"))
    }

    /// The script through which the hooks take a command.
    pub fn script(self, command: &str, way: Way) -> String {
        let command = command.trim_start_matches('\n');
        let command = command.strip_suffix('\n').filter(|rest| !rest.ends_with('\\')).unwrap_or(command);
        if self == Self::Fish {
            let how = if command.len() > TYPED_BYTES { "eval" } else { "check" };
            return format!("__sbx_choose {how} '{}'\n", command.replace('\\', r"\\").replace('\'', r"\'"));
        }
        let how = match command.rsplit_once('\n') {
            _ if command.len() > TYPED_BYTES => "eval",
            // The lines are parsed together, so one of them could not use an alias that another has defined.
            Some((earlier, _)) if self == Self::Bourne && (earlier.contains("alias ") || SOURCE.is_match(earlier)) => {
                "eval"
            }
            _ if is_plainly_whole(command) => "type",
            _ => "check",
        };
        // Braces make one command of several lines, so that an interrupt ends them all.
        let (before, after) = match way {
            Way::Alias => ("", format!("\n{REPAIR}")),
            Way::Key if may_remove_hooks(command) => ("{ ", format!("\n{REPAIR}; }}")),
            Way::Key if !command.contains('\n') => ("", String::new()),
            Way::Key => ("{ ", "\n}".to_owned()),
        };
        let choice = format!("__sbx_choose {how} {} {} {}", quote(command), quote(before), quote(&after));
        match way {
            Way::Key => choice + "\n",
            Way::Alias => {
                let shown = quote(&text::escape(&*text::shorten(command, 200)));
                format!("{{ __sbx_hush \"$_\"; }} 2>/dev/null; {choice}; __sbx_alias {shown}\n")
            }
        }
    }
}

impl Way {
    /// What to type for a command whose script is at `path`.
    pub fn keys(self, path: &str) -> String {
        match self {
            Self::Key => "\x1e\r".to_owned(),
            Self::Alias => format!(" . {path}\n __sbx\n"),
        }
    }
}

/// Whether a text has only blank lines and comments. A shell shows no sign of having taken those.
pub fn is_blank(command: &str) -> bool {
    command.split('\n').map(|line| line.trim_start_matches([' ', '\t'])).all(|it| it.is_empty() || it.starts_with('#'))
}

/// Saves the shell the process with which it would find that out. Only lines of simple commands count: our parser is
/// lenient about compound ones, and after an error in one line the shell would run the next.
fn is_plainly_whole(command: &str) -> bool {
    command.split('\n').all(|line| {
        let parsed = shell::parse(line);
        let mut forms = parsed.script.iter().flat_map(|pipeline| &pipeline.commands).map(|command| &command.form);
        let is_simple = parsed.complete && forms.all(|form| matches!(form, shell::Form::Simple { .. }));
        is_simple && !parsed.needs_bash && !line.contains("<<") && !line.ends_with('\\')
    })
}

/// A file that is read may replace a prompt's hooks. With a pipeline beside it, PIPESTATUS is more likely to matter.
fn may_remove_hooks(command: &str) -> bool {
    ["PROMPT_COMMAND", "precmd_functions"].iter().any(|name| command.contains(name))
        || (SOURCE.is_match(command) && !command.contains('|'))
}

/// Always with quotes, as zsh expands some words that other shells do not.
fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_shell_that_reads_the_terminal_is_interactive() {
        for (line, dialect) in [
            ("/bin/bash", Some(Dialect::Bourne)),
            ("-bash --rcfile my.rc -O extglob -i", Some(Dialect::Bourne)),
            ("/bin/busybox ash -l", Some(Dialect::Bourne)),
            ("zsh -f --no-rcs", Some(Dialect::Zsh)),
            ("fish --no-config -C greet", Some(Dialect::Fish)),
            ("bash script", None),
            ("bash -lc read", None),
            ("fish --command=read", None),
            ("busybox vi sh", None),
            ("python3", None),
            ("", None),
        ] {
            assert_eq!(Interactive::of(line.split(' ')).map(|shell| shell.dialect), dialect, "{line}");
        }
    }
}
