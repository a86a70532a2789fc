//! Which methods are tools, in which set, and what a model is told of them beside the method's own description.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::Effect::{Adds, Changes, Fetches, Reads, Runs};

/// A group of tools that is offered or left out as one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ToolSet {
    /// `run_command`, and the tools for what it has started.
    Commands,
    /// `open_shell` and the `shell_` tools.
    Terminals,
    /// Reading, searching and changing files.
    Files,
    /// `fetch_url`.
    Network,
    /// Saving and restoring the sandbox's files. Give `use_sandbox` its `snapshots` too.
    Snapshots,
}

pub struct Tool {
    pub name: &'static str,
    pub title: &'static str,
    pub effect: Effect,
    /// Added to the method's description.
    pub advice: &'static str,
    /// In place of the descriptions of these parameters, and for the key `""` of the method.
    pub brief: &'static [(&'static str, &'static str)],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// Changes nothing in the sandbox.
    Reads,
    /// Only adds, and a second time adds nothing.
    Adds,
    /// May overwrite, remove or end something in the sandbox.
    Changes,
    /// Runs or drives a program, which may do all that the sandbox allows.
    Runs,
    /// Reads from the network.
    Fetches,
}

/// A harness cuts results to a size of its own, so the method's default would mislead.
const SIZE: &str = "To get more or less than usual.";

/// Every request to a model pays for these words, so they leave out what only a program needs to know.
pub const SETS: [(ToolSet, &[Tool]); 5] = [
    (ToolSet::Commands, COMMANDS),
    (ToolSet::Terminals, TERMINALS),
    (ToolSet::Files, FILES),
    (ToolSet::Network, &[tool("fetch_url", "Fetch a URL", Fetches).brief(&[("max_bytes", SIZE)])]),
    (ToolSet::Snapshots, SNAPSHOTS),
];

const COMMANDS: &[Tool] = &[
    tool("run_command", "Run a command", Runs)
        .advice("For a program that asks questions use `open_shell`. `denials` lists what the sandbox's rules refused.")
        .brief(&[
            (
                "",
                "Runs a command in the sandbox, in a new shell with no terminal, and returns its exit code and output.",
            ),
            ("cwd", "Where to start, from the workspace."),
            ("env", "Variables to add."),
            ("kill_after_secs", "With `wait: false`, kill it after this long."),
            ("max_output_bytes", SIZE),
            ("merge_stderr", "Send error output to `stdout`."),
            ("stdin", "Its input. Default: none."),
            ("timeout_secs", "When waiting, kill it after this long. Default: 30."),
            ("wait", "False returns the `pid` at once, for servers and long jobs."),
        ]),
    tool("wait_for_process", "Wait for a command", Reads).advice("Get its output with `read_process_output`."),
    tool("read_process_output", "Read a command's output", Reads).brief(&[
        ("max_bytes", SIZE),
        ("offset", "In bytes."),
        ("wait_ms", "How long to wait if nothing is new."),
    ]),
    tool("kill_process", "Signal a command", Changes).advice("`pid` is from `run_command`, not from `ps`."),
    tool("list_processes", "List commands", Reads),
    tool("process_stats", "Measure a command", Reads),
];

const TERMINALS: &[Tool] = &[
    tool("open_shell", "Open a terminal", Runs).advice("The `shell_` tools take its `session_id`."),
    tool("shell_exec", "Run a command in a terminal", Runs),
    tool("shell_write", "Type into a terminal", Runs),
    tool("shell_keys", "Press keys in a terminal", Runs),
    tool("shell_read", "Read a terminal", Reads),
    tool("shell_expect", "Wait for a pattern", Reads),
    tool("shell_expect_cases", "Wait for patterns and answer", Runs)
        .advice("Tag a prompt `needs_user` if only the person can answer it, such as a password."),
    tool("shell_wait", "Wait for a terminal", Reads),
    tool("shell_batch", "Run a dialogue in a terminal", Runs),
    tool("shell_signal", "Signal a terminal's job", Changes),
    tool("shell_screen", "See a terminal's screen", Reads),
    tool("shell_close", "Close a terminal", Changes),
];

const FILES: &[Tool] = &[
    tool("read_file", "Read a file", Reads).brief(&[
        ("", "Reads a file in the sandbox, a page at a time."),
        ("max_bytes", SIZE),
        ("offset", "The byte to start at."),
    ]),
    tool("write_file", "Write a file", Changes).advice("To change a part, use `edit_file`.").brief(&[
        ("", "Writes a whole file in the sandbox, making its parent directories."),
        ("append", "Add to the end instead."),
        ("backup", "Keep the old file as NAME.bak."),
        ("content", ""),
        ("mode", "In octal, such as 0755. Default: unchanged."),
    ]),
    tool("edit_file", "Edit a file", Changes),
    tool("search_files", "Search files", Reads).brief(&[("max_matches", "")]),
    tool("list_dir", "List a directory", Reads)
        .brief(&[("cursor", "The `next` of the page before."), ("max_entries", "")]),
    tool("stat_path", "Describe a path", Reads).brief(&[("follow", "Describe what a symbolic link leads to.")]),
    tool("make_dir", "Make a directory", Adds).brief(&[("mode", "In octal, such as 0700.")]),
    tool("remove_path", "Remove a path", Changes).brief(&[("recursive", "Remove a directory with all in it.")]),
];

const SNAPSHOTS: &[Tool] = &[
    tool("snapshot_sandbox", "Take a snapshot", Changes).brief(&[(
        "",
        "Saves the sandbox's files, to go back to with `restore_sandbox`. A restore does not undo what `left_out` \
         lists, which can be the workspace. Snapshots end with the sandbox.",
    )]),
    tool("restore_sandbox", "Restore a snapshot", Changes).brief(&[(
        "",
        "Ends all commands and terminals, and puts back the files of a snapshot. What was written since is lost.",
    )]),
    tool("list_snapshots", "List snapshots", Reads).brief(&[("", "Lists this sandbox's snapshots, oldest first.")]),
    tool("remove_snapshot", "Remove a snapshot", Changes)
        .brief(&[("", "Removes a snapshot, to make room for another.")]),
];

const fn tool(name: &'static str, title: &'static str, effect: Effect) -> Tool {
    Tool { name, title, effect, advice: "", brief: &[] }
}

impl Tool {
    const fn advice(self, advice: &'static str) -> Self {
        Self { advice, ..self }
    }

    const fn brief(self, brief: &'static [(&'static str, &'static str)]) -> Self {
        Self { brief, ..self }
    }
}
