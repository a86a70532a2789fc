//! What a gated call asks to do: run a command, open a terminal, change a file, apply changes or connect.

#[derive(Debug, Clone, Copy)]
pub enum Action<'a> {
    /// `run_command` without `args`.
    Line(&'a str),
    /// `run_command` with `args`.
    Program {
        program: &'a str,
        args: &'a [Vec<u8>],
    },
    /// The text of a file that starts with `#!`, and is run by the program named there.
    Script(&'a str),
    /// One command that a client runs on a terminal of its own, as `sbx run` does.
    ProgramOnTerminal {
        program: &'a str,
        args: &'a [Vec<u8>],
    },
    ShellExec {
        session_id: &'a str,
        line: &'a str,
    },
    OpenShell {
        program: &'a str,
        args: &'a [Vec<u8>],
    },
    File(FileChange<'a>),
    /// `apply_changes`. It is dangerous if `sensitive`, those of `paths` that the host later executes, has any.
    Apply {
        paths: &'a [String],
        sensitive: &'a [String],
    },
    /// A connection to `HOST:PORT` that is held under `network.ask`.
    Connect(&'a str),
}

/// A method that changes files.
#[derive(Debug, Clone, Copy, Default)]
pub struct FileChange<'a> {
    pub method: &'a str,
    /// The workspace as the sandbox sees it, which relative paths are from.
    pub top: &'a str,
    pub path: &'a str,
    /// What a move takes away.
    pub from: Option<&'a str>,
    /// The rest of the request, written as flags such as `--recursive`.
    pub options: &'a [String],
}
