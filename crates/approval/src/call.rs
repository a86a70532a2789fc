//! A call as the gate sees it: how it is classified, fingerprinted, shown and logged.

use std::collections::BTreeMap;

use sandboxd_protocol::approval::{AuditEntry, AuditEvent, CONNECT_METHOD, Class};
use sandboxd_protocol::text;
use sha2::{Digest, Sha256};

use crate::action::{Action, FileChange};
use crate::classify::{Analysis, Arg, Classifier, Part, Role};

const OPEN_SHELL: &str = "open_shell";

#[derive(Debug, Clone, Copy)]
pub struct Call<'a> {
    /// The sandbox's id. For one that is made for this call, `None`, and its spec goes in `binding`.
    pub sandbox_id: Option<&'a str>,
    /// What remembered answers belong to: the workspace's host path, or a name for a private one.
    pub workspace: &'a str,
    pub cwd: Option<&'a str>,
    /// The variables that the call itself adds.
    pub env: Option<&'a BTreeMap<String, String>>,
    /// A command's stdin, or the content to write.
    pub input: Option<&'a [u8]>,
    /// Anything else that must be the same when the call is repeated with an approval. It is only hashed.
    pub binding: &'a [u8],
    /// The call's label, for the log.
    pub agent: Option<&'a str>,
    /// The user of the sandbox's own system that the call names.
    pub user: Option<&'a str>,
    pub action: Action<'a>,
}

impl<'a> Call<'a> {
    /// A call with no directory, variables, input or label.
    pub fn new(sandbox_id: Option<&'a str>, workspace: &'a str, action: Action<'a>) -> Self {
        Self { sandbox_id, workspace, cwd: None, env: None, input: None, binding: &[], agent: None, user: None, action }
    }

    /// The directory that a shell is likely to be in after this call.
    pub fn directory_after(&self) -> String {
        self.analyse().directory
    }

    pub(crate) fn method(&self) -> &'a str {
        match self.action {
            Action::Line(_) | Action::Script(_) | Action::Program { .. } | Action::ProgramOnTerminal { .. } => {
                "run_command"
            }
            Action::ShellExec { .. } => "shell_exec",
            Action::OpenShell { .. } => OPEN_SHELL,
            Action::File(change) => change.method,
            Action::Apply { .. } => "apply_changes",
            Action::Connect(_) => CONNECT_METHOD,
        }
    }

    pub(crate) fn variables(&self) -> impl Iterator<Item = (&'a String, &'a String)> {
        self.env.into_iter().flatten()
    }

    pub(crate) fn analyse(&self) -> Analysis {
        let mut classifier = Classifier::new(self.cwd);
        self.variables().for_each(|(name, value)| classifier.set_variable(name, value));
        self.input.into_iter().for_each(|input| classifier.set_input(input));
        let method_part = |method: &str, class, why: String| Part {
            words: vec![Arg::exact(method)],
            elevated_by: None,
            class,
            why,
            role: Role::Own,
            directory: String::new(),
            runs_input: false,
        };
        match self.action {
            Action::Line(line) | Action::ShellExec { line, .. } => classifier.line(line),
            Action::Program { program, args } => classifier.program(program, args),
            Action::Script(script) => classifier.whole_script(script),
            Action::File(change) => classifier.file_method(change),
            Action::OpenShell { program, args } | Action::ProgramOnTerminal { program, args } => {
                let mut analysis = classifier.program(program, args);
                let terminal = method_part(OPEN_SHELL, Class::Mutating, "takes keys that cannot be classified".into());
                analysis.runs_keys =
                    matches!(self.action, Action::OpenShell { .. }) || analysis.parts.iter().any(Part::is_interactive);
                if analysis.runs_keys {
                    analysis.parts.iter_mut().for_each(|part| part.role = Role::Shadow);
                    analysis.parts.insert(0, terminal);
                } else {
                    // A `deny` rule for `open_shell` holds for every terminal.
                    analysis.parts.push(Part { class: Class::ReadOnly, role: Role::Shadow, ..terminal });
                }
                analysis
            }
            Action::Apply { sensitive, .. } => {
                let part = match sensitive.first() {
                    Some(path) => method_part(
                        self.method(),
                        Class::Dangerous,
                        format!("changes `{path}`, which the host may execute"),
                    ),
                    None => method_part(self.method(), Class::Mutating, "changes the host's files".into()),
                };
                Analysis { parts: vec![part], parsed: true, runs_keys: false, directory: String::new() }
            }
            Action::Connect(_) => {
                let part = method_part(self.method(), Class::Mutating, "can send what the sandbox reads".into());
                Analysis { parts: vec![part], parsed: true, runs_keys: false, directory: String::new() }
            }
        }
    }

    /// The command as a person would type it. It is not yet escaped.
    pub(crate) fn command_text(&self) -> String {
        let words: Vec<std::borrow::Cow<str>> = match self.action {
            Action::Line(line) | Action::Script(line) | Action::ShellExec { line, .. } => return line.into(),
            Action::Connect(target) => return target.into(),
            Action::Program { program, args }
            | Action::ProgramOnTerminal { program, args }
            | Action::OpenShell { program, args } => {
                [program.into()].into_iter().chain(args.iter().map(|arg| String::from_utf8_lossy(arg))).collect()
            }
            Action::File(FileChange { method, path, from, options, .. }) => {
                let from = from.map(|from| format!("--from={from}").into());
                [method.into(), path.into()].into_iter().chain(from).chain(options.iter().map(Into::into)).collect()
            }
            Action::Apply { paths, .. } => {
                [self.method().into()].into_iter().chain(paths.iter().map(Into::into)).collect()
            }
        };
        words.iter().map(|word| text::quote(word)).collect::<Vec<_>>().join(" ")
    }

    /// A hash of all that an approval is bound to. Every list and field carries its length.
    pub(crate) fn fingerprint(&self) -> [u8; 32] {
        let mut hash = Sha256::new();
        let mut add = |fields: &mut dyn Iterator<Item = &[u8]>| {
            for field in fields {
                hash.update((field.len() as u64).to_le_bytes());
                hash.update(field);
            }
            hash.update(u64::MAX.to_le_bytes());
        };
        add(&mut [self.method().as_bytes(), self.workspace.as_bytes(), self.binding].into_iter());
        add(&mut self.sandbox_id.into_iter().map(str::as_bytes));
        add(&mut self.user.into_iter().map(str::as_bytes));
        add(&mut self.cwd.into_iter().map(str::as_bytes));
        add(&mut self.variables().flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]));
        add(&mut self.input.into_iter());
        add(&mut matches!(self.action, Action::ProgramOnTerminal { .. }).then_some(OPEN_SHELL.as_bytes()).into_iter());
        match self.action {
            Action::Line(_) | Action::File(_) | Action::Connect(_) => {
                add(&mut [self.command_text().as_bytes()].into_iter())
            }
            Action::Script(script) => add(&mut ["#!", script].into_iter().map(str::as_bytes)),
            Action::ShellExec { session_id, line } => add(&mut [session_id, line].into_iter().map(str::as_bytes)),
            Action::Program { program, args }
            | Action::ProgramOnTerminal { program, args }
            | Action::OpenShell { program, args } => {
                add(&mut [program.as_bytes()].into_iter());
                add(&mut args.iter().map(Vec::as_slice));
            }
            Action::Apply { paths, .. } => add(&mut paths.iter().map(String::as_bytes)),
        }
        hash.finalize().into()
    }

    /// What the log says of this call: the names of its variables, and the size of its input.
    pub(crate) fn audit_entry(&self) -> AuditEntry {
        let mut entry = AuditEntry {
            sandbox_id: self.sandbox_id.map(Into::into),
            workspace: Some(self.workspace.into()),
            method: Some(self.method().into()),
            agent: self.agent.map(Into::into),
            as_user: self.user.map(Into::into),
            cwd: self.cwd.map(Into::into),
            env_names: self.variables().map(|(name, _)| name.clone()).collect(),
            input_bytes: self.input.map(|input| input.len() as u64),
            ..AuditEntry::default()
        };
        match self.action {
            Action::Line(line) | Action::Script(line) => entry.command = Some(line.into()),
            Action::ShellExec { session_id, line } => {
                (entry.session_id, entry.command) = (Some(session_id.into()), Some(line.into()));
            }
            Action::Program { program, args }
            | Action::ProgramOnTerminal { program, args }
            | Action::OpenShell { program, args } => {
                entry.command = Some(program.into());
                entry.args = Some(args.iter().map(|arg| String::from_utf8_lossy(arg).into()).collect());
            }
            Action::File(FileChange { path, from, .. }) => {
                entry.paths = from.into_iter().chain([path]).map(Into::into).collect()
            }
            Action::Apply { paths, .. } => entry.paths = paths.into(),
            Action::Connect(target) => entry.target = Some(target.into()),
        }
        entry.event = match self.action {
            Action::Line(_) | Action::Script(_) | Action::Program { .. } | Action::ShellExec { .. } => {
                AuditEvent::Command
            }
            Action::OpenShell { .. } | Action::ProgramOnTerminal { .. } => AuditEvent::Terminal,
            Action::File(_) => AuditEvent::File,
            Action::Apply { .. } => AuditEvent::Apply,
            Action::Connect(_) => AuditEvent::Egress,
        };
        entry
    }
}

/// Whether a command line is known only to read.
pub fn only_reads(line: &str) -> bool {
    Classifier::new(None).line(line).class() == Class::ReadOnly
}
