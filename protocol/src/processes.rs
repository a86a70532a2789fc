//! Running commands, and the registry of processes.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::keys::keys;
use crate::method::{Callers, methods};
use crate::sandboxes::Enforced;
use crate::spec::Spec;
use crate::{Empty, Encoding, Millis, Pid, Seconds, Signal};

methods! {
    "run_command": RunCommand => Ran, for All, or |call| Callers::unless_given(&call.sandbox);
    "list_processes": ListProcesses => Processes, for All;
    "process_stats": ProcessStats => Stats, for All;
    "wait_for_process": WaitForProcess => Waited, for All;
    "read_process_output": ReadProcessOutput => Output, for All;
    "write_process_input": WriteProcessInput => Written, for All;
    "kill_process": KillProcess => Empty, for All;
}

/// Runs a command in a sandbox. By default it waits up to 30 seconds and returns the exit code and
/// output. For servers and long jobs set `wait` to false and use the `pid`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunCommand {
    /// A line for bash (or sh); with `args`, even empty, a program.
    pub command: String,
    /// The program's arguments. No shell reads them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub args: Option<Vec<String>>,
    /// The directory to start in, from the workspace. Also accepted as `working_directory`.
    #[serde(default, alias = "working_directory", skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// The client's own directory on the host, free of links. If it is in the workspace, `cwd` is from there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller_dir: Option<String>,
    /// A user of a sandbox that has an image or `system.root`, as NAME, UID or USER:GROUP.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub as_user: Option<String>,
    /// Variables to add for this command.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub env: Option<BTreeMap<String, String>>,
    /// The command's input. Without it, input is at end of file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stdin: Option<String>,
    /// Keep a background command's input open for `write_process_input`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub open_stdin: Option<bool>,
    /// Default: true. With false, return the `pid` at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait: Option<bool>,
    /// When waiting: kill the command and its children after this long. Default: 30.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_secs: Option<Seconds>,
    /// `timeout_secs` in milliseconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_ms: Option<Millis>,
    /// In the background: kill the command and its children after this long. Default: never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kill_after_secs: Option<Seconds>,
    /// How much of each stream to keep. Longer output keeps its head and tail. Default: 1 MiB.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_output_bytes: Option<usize>,
    /// Send error output to `stdout`, in the order it was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub merge_stderr: Option<bool>,
    /// Of `stdin`, `stdout` and `stderr`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoding: Option<Encoding>,
    /// Of each of `args`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub args_encoding: Option<Encoding>,
    /// Limits, niceness and processors for this command. Default: the daemon's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
    /// A label to list processes by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    /// Run in this sandbox: an id or a name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
    /// Run in a fresh sandbox that ends with the command.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<Spec>,
    /// From an `approval_required` error: wait for that answer, then run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval_id: Option<String>,
    /// Only false is accepted: nothing runs outside a sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_on_host: Option<bool>,
    /// Only an empty one is accepted: a daemon serves its own machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_host: Option<String>,
}

keys! {
    /// What `ulimit`, `nice` and `taskset` set. A command gets no more than the daemon has itself.
    pub struct Resources {
        /// At most one for each resource.
        pub limits: Vec<ResourceLimit>,
        /// From -20 to 19.
        pub nice: Option<i32>,
        /// The numbers of the processors to run on.
        pub cpus: Vec<u32>,
    }
}

/// A limit of `setrlimit`, in that call's units.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResourceLimit {
    pub resource: Resource,
    /// Default: unlimited.
    pub soft: Option<u64>,
    /// Default: unlimited.
    pub hard: Option<u64>,
}

/// The name of an `RLIMIT_` constant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    As,
    Core,
    Cpu,
    Data,
    Fsize,
    Locks,
    Memlock,
    Msgqueue,
    Nice,
    Nofile,
    Nproc,
    Rss,
    Rtprio,
    Rttime,
    Sigpending,
    Stack,
}

/// Refuses the two parameters with which other products' tools leave the sandbox or the machine.
pub fn refuse_other_host(run_on_host: Option<bool>, target_host: Option<&str>) -> crate::Result<()> {
    if run_on_host == Some(true) || target_host.is_some_and(|host| !host.is_empty()) {
        return Err(crate::Error::unsupported(
            "`run_on_host` and `target_host` are not supported: all runs in a sandbox on the daemon's machine; \
            for another machine's daemon, use `sbx --host ssh://HOST`",
        ));
    }
    Ok(())
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ran {
    pub pid: Pid,
    pub sandbox_id: String,
    #[serde(flatten)]
    pub outcome: Outcome,
    #[serde(default)]
    pub stdout: String,
    #[serde(default)]
    pub stderr: String,
    /// Whether the middle of either stream was left out.
    #[serde(default)]
    pub truncated: bool,
    /// How many bytes were left out.
    #[serde(default)]
    pub dropped_bytes: u64,
    /// What holds in the sandbox, when `sandbox` made one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enforced: Option<Enforced>,
}

/// Where a process stands, and how it ended.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Outcome {
    pub status: Status,
    /// 128+n after signal n, 127 for a missing program, 126 for one that cannot run. Null while running.
    pub exit_code: Option<i32>,
    /// The number of the signal that ended it.
    pub signal: Option<i32>,
    /// With 126 and 127: why the program did not start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub errno: Option<String>,
    /// Whether it was killed for running out of time.
    pub timed_out: bool,
    pub duration_ms: u64,
    /// What the sandbox refused it.
    pub denials: Vec<Denial>,
    /// What a person should know, such as a protected file that the host replaced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// With `network.learn`: the profile lines that allow what the sandbox has reached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub learned: Option<String>,
    /// Present when the command ended its fresh sandbox, and that is kept for its unapplied changes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unapplied_changes: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Running,
    Exited,
    Signaled,
}

/// Something that the sandbox refused.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Denial {
    pub kind: DenialKind,
    /// The path, host, limit or action.
    pub target: String,
    /// The rule, and the flag that lifts it.
    pub hint: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DenialKind {
    /// Inferred, by holding the paths in a failed command's error output against the rules.
    File,
    Network,
    Memory,
    Pids,
    /// Inferred from a failed command's error output or exit code: a system call that no sandbox may make.
    Syscall,
}

keys! {
    /// Lists running commands with their CPU and memory use, oldest first.
    pub struct ListProcesses {
        /// Only those in this sandbox.
        pub sandbox_id: Option<String>,
        /// Only those with this label.
        pub agent: Option<String>,
        /// Also those that have ended.
        pub all: bool,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Processes {
    pub processes: Vec<ProcessInfo>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ProcessInfo {
    pub pid: Pid,
    pub sandbox_id: String,
    pub command: String,
    pub args: Vec<String>,
    pub agent: Option<String>,
    pub state: Status,
    pub exit_code: Option<i32>,
    /// CPU time over running time, where 100 is one core.
    pub cpu_pct: f64,
    pub mem_bytes: u64,
    /// Present when its sandbox did not answer in time. Both figures are then 0.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unmeasured: bool,
}

/// Gives the CPU time and memory of a command and all its children.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProcessStats {
    pub pid: Pid,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Stats {
    pub pid: Pid,
    pub sandbox_id: String,
    pub command: String,
    pub args: Vec<String>,
    /// In RFC 3339 form.
    pub started_at: String,
    pub status: Status,
    pub cpu_usage_ns: u64,
    /// Resident memory now; once it has ended, the peak of its largest process.
    pub memory_bytes: u64,
}

/// Waits for a background command to end. If time runs out, it keeps running.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WaitForProcess {
    pub pid: Pid,
    /// Default: 30000.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_ms: Option<Millis>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Waited {
    pub pid: Pid,
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// Reads a command's output from an offset. Pass `next_offset` back to read only what is new.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadProcessOutput {
    pub pid: Pid,
    /// Default: `stdout`.
    #[serde(default)]
    pub stream: Stream,
    /// In bytes from the start of the stream. Default: 0.
    #[serde(default)]
    pub offset: u64,
    /// Default: 1 MiB.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_bytes: Option<usize>,
    /// If there is nothing new, wait this long for it. Default: 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait_ms: Option<Millis>,
    #[serde(default)]
    pub encoding: Encoding,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    #[default]
    Stdout,
    Stderr,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Output {
    pub data: String,
    pub next_offset: u64,
    /// Bytes between `offset` and `data` that are no longer kept.
    pub dropped_bytes: u64,
    /// The command has ended and this is the last of its output.
    pub eof: bool,
}

/// Writes to a background command that was started with `open_stdin`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteProcessInput {
    pub pid: Pid,
    #[serde(default)]
    pub data: String,
    /// Close the input once all of `data` is written.
    #[serde(default)]
    pub eof: bool,
    #[serde(default)]
    pub encoding: Encoding,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Written {
    /// In bytes. Fewer than were given if the program stopped reading.
    pub written: usize,
}

/// Signals a command's process group. `SIGKILL` ends its whole tree.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KillProcess {
    pub pid: Pid,
    /// A name or a number. Default: `SIGTERM`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signal: Option<Signal>,
}
