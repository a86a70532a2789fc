//! Command approval, remembered answers and the audit log.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use crate::approval_section::{Approval, Mode};
use crate::keys::{is_default, keys};
use crate::method::{Callers, methods};
use crate::processes::Denial;
use crate::spec::Spec;
use crate::{Empty, Pid};

methods! {
    "check_command": CheckCommand => Checked, for All, or |call| Callers::unless_given(&call.sandbox);
    "list_approvals": ListApprovals => Approvals, for All;
    "resolve_approval": ResolveApproval => Resolved, for Unrestricted("answer an approval");
    "list_rules": ListRules => Rules, for All;
    "remove_rule": RemoveRule => Empty, for Unrestricted("remove a rule");
    "read_audit": ReadAudit => AuditPage, for All;
}

/// Says what a command would do and whether it would be allowed. Nothing runs.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CheckCommand {
    /// A line for bash; with `args`, even empty, a program.
    pub command: String,
    /// The program's arguments.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub args: Option<Vec<String>>,
    /// The directory that it would start in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// Variables that the call would add.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub env: Option<BTreeMap<String, String>>,
    /// The input that the call would give.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stdin: Option<String>,
    /// Decide by this sandbox's rules: an id or a name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
    /// Decide by the rules of this spec.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<Spec>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Checked {
    pub class: Class,
    pub decision: Decision,
    pub reason: Reason,
    /// The part of the command that decided, in a sentence that is safe to print.
    pub detail: String,
    /// The rule that decided.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// The mode that it was decided in.
    pub mode: Mode,
}

/// What a command does, judged from its text. A compound has the class of its worst part.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    /// Known only to read.
    ReadOnly,
    /// May change something, fetches from the network, or is not known.
    Mutating,
    /// May destroy a system, a disk, a database or shared history, or runs downloaded code.
    Dangerous,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    Allow,
    Ask,
    Deny,
}

/// Why a decision fell as it did. These codes are stable.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// Refused: a `deny` rule matches a part.
    DenyRule,
    /// Allowed: the mode is `off`.
    ModeOff,
    /// Asks: a part is dangerous.
    Dangerous,
    /// Asks: the line is too long, too deeply nested or not understood.
    Unparsed,
    /// Allowed: `allow` rules cover every part that is not read-only.
    AllowRule,
    /// Allowed: as `allow_rule`, with at least one remembered answer.
    Remembered,
    /// Allowed: the mode is `auto` and nothing is dangerous.
    ModeAuto,
    /// Allowed only because it reads. `run_command` then runs it without the right to write or to reach out.
    ReadOnly,
    /// Asks: the mode is `ask` and a part may change something.
    Mutating,
    /// Asks: the mode is `ask`, and what is typed into a terminal cannot be classified.
    Terminal,
    /// Allowed: a person said yes.
    Approved,
    /// Refused: a person said no.
    Rejected,
    /// Refused: the approval was not answered and used in time.
    Expired,
    /// Refused: the approval is unknown, used up, or was given for another call.
    InvalidApproval,
    /// Asks: a command is connecting to a host that `network.allow` does not have.
    UnlistedHost,
}

/// The `method` of an approval that is about a connection.
pub const CONNECT_METHOD: &str = "connect";

keys! {
    /// Lists the approvals that wait for an answer, oldest first.
    pub struct ListApprovals {
        /// Only those of this sandbox.
        pub sandbox_id: Option<String>,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Approvals {
    pub approvals: Vec<PendingApproval>,
}

/// A question for a person. Control characters in its text are escaped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PendingApproval {
    pub approval_id: String,
    /// Null for a sandbox that is made for this call.
    pub sandbox_id: Option<String>,
    pub workspace: String,
    /// The method that was called, or `connect` for a connection that is held.
    pub method: String,
    /// The line, the program with its arguments quoted, or the method with its paths.
    pub command: String,
    pub cwd: Option<String>,
    /// The user of the sandbox's own system that the call names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub as_user: Option<String>,
    /// The variables that the call adds, as `NAME=value`.
    pub env: Vec<String>,
    /// The command's input, or the content to write.
    pub input: Option<String>,
    /// Whether `command`, `env` or `input` is too long to be shown whole.
    pub truncated: bool,
    pub class: Class,
    pub reason: Reason,
    pub detail: String,
    /// The rules that the answer `always` would add. If there are none, it allows the call once.
    pub remembers: Vec<String>,
    /// In RFC 3339 form.
    pub expires_at: String,
}

/// Answers an approval. A restricted connection cannot.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResolveApproval {
    pub approval_id: String,
    pub decision: Answer,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// This call, once.
    Allow,
    /// This call, and from now on the approval's `remembers` in its workspace.
    Always,
    Deny,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Resolved {
    /// What `always` remembered.
    pub rules: Vec<Rule>,
}

/// What subscribers are told: once when an approval is wanted, and once when it is answered.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ApprovalNotice {
    #[serde(flatten)]
    pub approval: PendingApproval,
    /// Null while it waits.
    pub answer: Option<Answer>,
}

keys! {
    /// Lists the answers that `always` remembered, oldest first.
    pub struct ListRules {
        /// Only those of this workspace.
        pub workspace: Option<String>,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Rules {
    pub rules: Vec<Rule>,
}

/// A remembered answer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Rule {
    pub rule_id: String,
    pub workspace: String,
    /// The command's first words, quoted as in a shell and safe to print.
    pub prefix: String,
    /// Whether no further argument may follow.
    pub exact: bool,
    /// In RFC 3339 form.
    pub created_at: String,
}

/// Forgets a remembered answer.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveRule {
    pub rule_id: String,
}

keys! {
    /// Reads the caller's audit log: the latest entries that match, oldest first.
    pub struct ReadAudit {
        /// Only those of this sandbox, by id.
        pub sandbox_id: Option<String>,
        /// Only those of this kind.
        pub event: Option<AuditEvent>,
        /// Only those with this decision.
        pub decision: Option<Decision>,
        /// Only those of this process.
        pub pid: Option<Pid>,
        /// Only those from this time on, in UTC, such as `2026-01-31T09:00:00Z`.
        pub since: Option<String>,
        /// Default: 100. At most 1000.
        pub limit: Option<usize>,
        /// An earlier result's `earlier`, to read the page before it.
        pub before: Option<String>,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct AuditPage {
    pub entries: Vec<AuditEntry>,
    /// Pass it as `before` to go on. Null at the start of the log.
    pub earlier: Option<String>,
    /// Lines passed over because they are torn, or of a later format.
    pub skipped: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AuditEvent {
    /// The decision on a `run_command` or `shell_exec`, written before it starts.
    #[default]
    Command,
    /// The decision on an `open_shell`.
    Terminal,
    /// The decision on a method that writes files.
    File,
    /// The decision on an `apply_changes`.
    Apply,
    /// How an allowed call ended. It has that call's `call_id`.
    Exit,
    /// A person's answer.
    Approval,
    /// A remembered answer was removed.
    RuleRemoved,
    /// A connection out of a sandbox, made or refused.
    Egress,
    /// A sandbox asked the caller's SSH agent for a signature.
    Signature,
    /// A running sandbox was given more paths or hosts.
    Widen,
}

/// Declares the audit entry's keys, each of which is left out where it does not apply.
macro_rules! audit_entry {
    ($($(#[$meta:meta])* $field:ident: $type:ty,)*) => {
        /// One line of the audit log. It holds no environment values, input or file content. Its text is as the
        /// caller sent it: escape it before printing.
        #[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        pub struct AuditEntry {
            /// The format's version: 1.
            pub version: u32,
            /// In RFC 3339 form, in UTC.
            pub time: String,
            /// The caller.
            pub uid: u32,
            pub event: AuditEvent,
            $($(#[$meta])* #[serde(default, skip_serializing_if = "is_default")] pub $field: $type,)*
        }
    };
}

audit_entry! {
    /// Shared by a call's decision and its end.
    call_id: Option<String>,
    sandbox_id: Option<String>,
    workspace: Option<String>,
    method: Option<String>,
    /// The call's label.
    agent: Option<String>,
    pid: Option<Pid>,
    session_id: Option<String>,
    /// The line or program; for a removed rule, its prefix.
    command: Option<String>,
    args: Option<Vec<String>>,
    cwd: Option<String>,
    /// The user of the sandbox's own system that the call named.
    as_user: Option<String>,
    /// The names of the variables that the call added.
    env_names: Vec<String>,
    /// The files written, removed or applied.
    paths: Vec<String>,
    /// For egress: `host:port`. For a signature: what it is for.
    target: Option<String>,
    /// For a signature: the fingerprint of the key.
    key: Option<String>,
    /// Whether text or a list was cut to fit.
    truncated: bool,
    /// Absent where nothing needed it: in mode `off` without `deny` rules.
    class: Option<Class>,
    decision: Option<Decision>,
    reason: Option<Reason>,
    /// The rule that decided, or those that an answer added.
    rules: Vec<String>,
    approval_id: Option<String>,
    answer: Option<Answer>,
    exit_code: Option<i32>,
    signal: Option<i32>,
    timed_out: bool,
    duration_ms: Option<u64>,
    /// The size of the input or content; for egress, what was sent.
    input_bytes: Option<u64>,
    /// What was printed on stdout or the terminal; for egress, what was received.
    output_bytes: Option<u64>,
    /// What was printed on stderr.
    error_bytes: Option<u64>,
    denials: Vec<Denial>,
    /// Why an allowed call failed.
    error: Option<String>,
}
