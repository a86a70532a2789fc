//! Terminals: interactive programs on a PTY, driven by patterns, keys and the screen.

mod batch;
mod steps;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::batch::{Batched, ShellBatch, Step, StepResult};
pub use self::steps::{
    Case, CasesStep, ExecStep, ExpectStep, KeysStep, SendStep, ShellExec, ShellExpect, ShellExpectCases, ShellKeys,
    ShellSignal, ShellWrite, SignalStep, Tag,
};
use crate::keys::keys;
use crate::method::{Callers, methods};
use crate::processes::{Denial, Resources, Status, Written};
use crate::spec::Spec;
use crate::{Empty, Encoding, Millis, Pid, Seconds};

methods! {
    "open_shell": OpenShell => Opened, for All, or |call| match call.record {
        Some(_) => Callers::Unrestricted("write a recording on the host"),
        None => Callers::unless_given(&call.sandbox),
    };
    "shell_exec": ShellExec => Executed, for All;
    "shell_write": ShellWrite => Written, for All;
    "shell_keys": ShellKeys => Empty, for All;
    "shell_read": ShellRead => Unread, for All;
    "shell_expect": ShellExpect => Expected, for All;
    "shell_expect_cases": ShellExpectCases => Expected, for All;
    "shell_wait": ShellWait => Reached, for All;
    "shell_batch": ShellBatch => Batched, for All;
    "shell_signal": ShellSignal => Empty, for All;
    "shell_screen": ShellScreen => Screen, for All;
    "shell_resize": ShellResize => Empty, for All;
    "shell_close": ShellClose => Closed, for All;
    "list_shells": ListShells => Shells, for All;
}

/// The most rows. With the most columns, a screen takes 24 MB.
pub const MOST_ROWS: u16 = 500;
/// The most columns.
pub const MOST_COLS: u16 = 1000;

keys! {
    /// Opens a terminal in a sandbox, running a shell or any interactive program. Use it when state must last
    /// between commands or a program asks questions; otherwise `run_command` is simpler.
    pub struct OpenShell {
        /// Any program. Default: bash, else sh.
        pub shell: Option<String>,
        /// The program's arguments. No shell reads them.
        pub args: Vec<String>,
        /// The directory to start in, from the workspace.
        pub cwd: Option<String>,
        /// The client's own directory on the host, free of links. If it is in the workspace, `cwd` is from there.
        pub caller_dir: Option<String>,
        /// A user of a sandbox that has an image or `system.root`, as NAME, UID or USER:GROUP.
        pub as_user: Option<String>,
        /// Variables to add.
        pub env: BTreeMap<String, String>,
        /// Default: 24.
        pub rows: Option<u16>,
        /// Default: 80.
        pub cols: Option<u16>,
        /// Record the output in this file, as asciicast v2. Input is never recorded.
        pub record: Option<String>,
        /// For a person: leave pagers on.
        pub pagers: bool,
        /// Start a shell exactly as given, without the hooks that `shell_exec` needs.
        pub no_hooks: bool,
        /// Limits, niceness and processors for the program. Default: the daemon's.
        pub resources: Option<Resources>,
        /// A label to list processes by.
        pub agent: Option<String>,
        /// Open it in this sandbox: an id or a name.
        pub sandbox_id: Option<String>,
        /// Open it in a fresh sandbox that ends with the program.
        pub sandbox: Option<Spec>,
        /// From an `approval_required` error: wait for that answer, then open.
        pub approval_id: Option<String>,
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Opened {
    pub session_id: String,
    pub pid: Pid,
    /// The program that was started.
    pub shell: String,
    pub sandbox_id: String,
    /// What a person should know, such as a guard that has stopped guarding.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Executed {
    pub status: ExecStatus,
    /// Null until it has exited.
    pub exit_code: Option<i32>,
    /// Of a line that was redrawn, only the last version. Long output keeps its head and tail.
    pub output: String,
    /// The shell's directory at its last prompt.
    pub cwd: String,
    /// How many bytes were left out of the middle of `output`.
    pub dropped_bytes: u64,
    /// The terminal is taking a line without showing it.
    pub password_prompt: bool,
    /// The shell itself has ended.
    pub eof: bool,
    /// What the sandbox refused the command, and no earlier result has told.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub denials: Vec<Denial>,
    /// It cannot be known whether the command needs input, as behind `ssh`. `status` then goes by its output.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub uncertain: bool,
    /// What a person should know, such as a guard that has stopped guarding.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ExecStatus {
    Exited,
    #[default]
    Running,
    WaitingForInput,
}

/// Returns a terminal's unread output. To wait for something in particular use `shell_expect` or `shell_wait`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ShellRead {
    pub session_id: String,
    /// If there is nothing new, wait this long for it. Default: 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait_ms: Option<Millis>,
    /// Keep escape sequences and carriage returns.
    #[serde(default)]
    pub raw: bool,
    /// Of `output`.
    #[serde(default)]
    pub encoding: Encoding,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Unread {
    pub output: String,
    /// Unread bytes before `output` that are no longer kept.
    pub dropped_bytes: u64,
    /// The program has ended and this is the last of its output.
    pub eof: bool,
    /// Null until the program has ended.
    pub exit_code: Option<i32>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Expected {
    pub matched: bool,
    /// The pattern that matched, or the only one that was given.
    pub pattern: Option<String>,
    /// The output through the match; after a miss, all of it.
    pub output: String,
    /// The whole match, then each group. One that did not take part is empty.
    pub captures: Vec<String>,
    /// Why nothing matched.
    pub reason: Option<Miss>,
    /// Null until the terminal's program has ended.
    pub exit_code: Option<i32>,
    /// Bytes before `output` that are no longer kept.
    pub dropped_bytes: u64,
    /// The index of the case that matched, from 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub matched_case: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tag: Option<Tag>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Miss {
    Timeout,
    /// The program ended.
    Eof,
}

/// Waits for a terminal to reach a state, and returns the output until then. Use `input` when you do not know what
/// the prompt will say.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ShellWait {
    pub session_id: String,
    pub until: Until,
    /// Default: 30.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_secs: Option<Seconds>,
    /// For `idle`: how long the silence must be. Default: 500.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_ms: Option<Millis>,
    /// Keep escape sequences and carriage returns.
    #[serde(default)]
    pub raw: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Until {
    /// The program can go on only with input.
    #[default]
    Input,
    /// Output has paused.
    Idle,
    /// The shell is back at its prompt.
    Command,
    /// The terminal's program has ended.
    Exit,
    /// A person has attached and then detached.
    Handback,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Reached {
    pub reached: bool,
    /// Consumed only if the state was reached.
    pub output: String,
    /// The program's, once it has ended; else for `command`, the command's.
    pub exit_code: Option<i32>,
    /// The terminal is taking a line without showing it.
    pub password_prompt: bool,
    /// Why the state was not reached.
    pub reason: Option<Miss>,
    /// It cannot be known whether the program needs input, as behind `ssh`. `reached` then goes by its output.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub uncertain: bool,
    /// Bytes before `output` that are no longer kept.
    pub dropped_bytes: u64,
    /// What the sandbox refused the latest command, and no earlier result has told.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub denials: Vec<Denial>,
}

/// Shows a terminal's screen as a person would see it. Use it for editors, pagers and menus. It consumes nothing.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ShellScreen {
    pub session_id: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Screen {
    /// One for each row, without trailing spaces.
    pub lines: Vec<String>,
    pub cursor: Cursor,
    /// A full-screen program has switched to the alternate screen.
    pub alternate: bool,
    /// Text that stands out from the plain text around it, such as a menu's selection. In reading order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub highlights: Vec<Highlight>,
    /// How many more there are. Those that are kept are the likeliest to mark a selection.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub omitted_highlights: Option<usize>,
}

/// A run of text in one row.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Highlight {
    /// From 0.
    pub row: usize,
    /// From 0. A wide character takes two columns.
    pub col: usize,
    pub text: String,
    /// Such as `reverse`, `bold green` or `white on #0178d4`.
    pub style: String,
}

/// Counted from 0.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Cursor {
    pub row: usize,
    pub col: usize,
}

/// Changes a terminal's size, and tells the program.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ShellResize {
    pub session_id: String,
    pub rows: u16,
    pub cols: u16,
}

/// Hangs up a terminal and ends everything that was started in it.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ShellClose {
    pub session_id: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Closed {
    /// Null if the program could not be ended in time.
    pub exit_code: Option<i32>,
}

keys! {
    /// Lists the terminals that have not been closed, oldest first.
    pub struct ListShells {
        /// Only those in this sandbox.
        pub sandbox_id: Option<String>,
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Shells {
    pub shells: Vec<ShellInfo>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ShellInfo {
    pub session_id: String,
    pub pid: Pid,
    pub sandbox_id: String,
    pub shell: String,
    pub agent: Option<String>,
    pub state: Status,
    pub exit_code: Option<i32>,
    pub rows: u16,
    pub cols: u16,
    /// How many people are attached, watchers included.
    pub attached: usize,
    /// A person was asked for, and none has handed the terminal back yet.
    pub needs_user: bool,
}
