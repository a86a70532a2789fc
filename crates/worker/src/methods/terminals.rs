//! The Terminals methods. A helper does the work; this finds the terminal, and passes commands through the gate.

use std::sync::Arc;

use sandboxd_approval::{Action, Call, Gate};
use sandboxd_protocol::approval::{AuditEntry, AuditEvent, Decision, Reason};
use sandboxd_protocol::terminals::{
    Batched, Closed, Executed, ListShells, OpenShell, Opened, Reached, ShellBatch, ShellClose, ShellExec, ShellExpect,
    ShellExpectCases, ShellInfo, ShellKeys, ShellRead, ShellResize, ShellScreen, ShellSignal, ShellWait, ShellWrite,
    Shells,
};
use sandboxd_protocol::{Empty, Error, Method, Result};
use sandboxd_terminal::Size;
use sandboxd_terminal::limits::STALL_TIME;
use sandboxd_terminal::messages::EndedCommand;
use serde::Deserialize;
use tokio::time::Instant;

use crate::audit::{self, AuditedCall};
use crate::instance::Instance;
use crate::process::{self, Process, Registry, Terminal};
use crate::sandbox::Scope;

pub async fn open_shell(
    scope: &Scope,
    registry: &Arc<Registry>,
    gate: &Arc<Gate>,
    request: OpenShell,
) -> Result<Opened> {
    let process = process::open_terminal(scope, registry, gate, request, None).await?.0.process;
    let (session_id, shell) = (process::session_id(process.pid), process.command.clone());
    let (sandbox_id, warnings) = (process.sandbox_id.clone(), process.take_warnings());
    Ok(Opened { session_id, pid: process.pid, shell, sandbox_id, warnings })
}

/// Declares handlers that only pass their parameters to the terminal's helper.
macro_rules! pass_on {
    ($($name:ident: $params:ty,)*) => {
        $(pub async fn $name(scope: &Scope, registry: &Registry, request: $params) -> Result<<$params as Method>::Output> {
            registry.find_terminal(scope, &request.session_id)?.1.call(request).await
        })*
    };
}

pass_on! {
    shell_write: ShellWrite,
    shell_keys: ShellKeys,
    shell_read: ShellRead,
    shell_expect: ShellExpect,
    shell_expect_cases: ShellExpectCases,
    shell_signal: ShellSignal,
    shell_screen: ShellScreen,
}

pub async fn shell_wait(scope: &Scope, registry: &Registry, request: ShellWait) -> Result<Reached> {
    let (_, terminal) = registry.find_terminal(scope, &request.session_id)?;
    let (mut reached, undelivered) = terminal.call_provisionally(request).await?;
    terminal.examine_latest().await;
    reached.denials = terminal.denials.take(None);
    undelivered.delivered();
    Ok(reached)
}

pub async fn shell_resize(scope: &Scope, registry: &Registry, request: ShellResize) -> Result<Empty> {
    let (_, terminal) = registry.find_terminal(scope, &request.session_id)?;
    terminal.resize(Size::new(request.rows, request.cols)?).await.map(|()| Empty {})
}

pub async fn shell_close(scope: &Scope, registry: &Registry, request: ShellClose) -> Result<Closed> {
    let (process, terminal) = registry.find_terminal(scope, &request.session_id)?;
    let closed = terminal.close().await?;
    // So that the registry agrees by the time the caller asks it.
    let _ = tokio::time::timeout(STALL_TIME, process.wait()).await;
    Ok(closed)
}

pub async fn shell_exec(
    scope: &Scope,
    registry: &Registry,
    gate: &Arc<Gate>,
    mut request: ShellExec,
) -> Result<Executed> {
    let (process, terminal) = registry.find_terminal(scope, &request.session_id)?;
    let instance = catch_up(scope, &process).await?;
    let admitted = admit(scope, gate, &process, &[&request.command], request.approval_id.take().as_deref()).await?;
    let (started, line, beginning) = (Instant::now(), request.command.clone(), terminal.denials.beginning().await);
    let result = terminal.call_provisionally(request).await;
    if result.is_ok() {
        drop(beginning)
    } else {
        beginning.refused()
    }
    let entry = match &result {
        Ok((executed, _)) => AuditEntry {
            exit_code: executed.exit_code,
            output_bytes: Some(executed.dropped_bytes.saturating_add(executed.output.len() as u64)),
            ..AuditEntry::default()
        },
        Err(error) => AuditEntry { error: Some(error.message.clone()), ..AuditEntry::default() },
    };
    admitted.iter().for_each(|admitted| log_end(&process, admitted, started, entry.clone()));
    let (mut executed, undelivered) = result?;
    examine(&terminal, None, line, &executed).await;
    executed.warnings = match instance {
        Some(instance) => instance.check_for_warnings().await,
        None => Vec::new(),
    };
    executed.denials = terminal.denials.take(None);
    undelivered.delivered();
    Ok(executed)
}

pub async fn shell_batch(scope: &Scope, registry: &Registry, gate: &Arc<Gate>, request: ShellBatch) -> Result<Batched> {
    let (process, terminal) = registry.find_terminal(scope, &request.session_id)?;
    if request.commands().next().is_some() {
        catch_up(scope, &process).await?;
    }
    let admitted =
        admit(scope, gate, &process, &request.commands().collect::<Vec<_>>(), request.approval_id.as_deref()).await?;
    let started = Instant::now();
    let lines: Vec<String> = request.commands().map(str::to_owned).collect();
    let result = terminal.call_provisionally(request).await;
    let mut ran = result.iter().flat_map(|(batched, _)| &batched.steps).filter(|step| step.step_type == "exec");
    for admitted in &admitted {
        let entry = match ran.next() {
            Some(step) => {
                let exit_code = step.result.get("exit_code").and_then(|code| code.as_i64()?.try_into().ok());
                AuditEntry { exit_code, error: step.error.clone(), ..AuditEntry::default() }
            }
            None => {
                AuditEntry { error: Some("the batch stopped before this step".to_owned()), ..AuditEntry::default() }
            }
        };
        log_end(&process, admitted, started, entry);
    }
    let (mut batched, undelivered) = result?;
    for (step, line) in batched.steps.iter_mut().filter(|step| step.step_type == "exec").zip(lines) {
        let Ok(executed) = Executed::deserialize(&step.result) else { continue };
        examine(&terminal, Some(step.index), line, &executed).await;
        match terminal.denials.take(Some(step.index)) {
            denials if denials.is_empty() => step.result.remove("denials"),
            denials => step.result.insert("denials".to_owned(), serde_json::json!(denials)),
        };
    }
    terminal.denials.end_batch();
    undelivered.delivered();
    Ok(batched)
}

/// Looks for the denials of a command of `shell_exec`, or of a `step` of a batch.
async fn examine(terminal: &Terminal, step: Option<usize>, line: String, executed: &Executed) {
    let ended = executed.exit_code.map(|exit_code| EndedCommand {
        line: Some(line),
        cwd: Some(executed.cwd.clone()),
        exit_code,
        output: String::from_utf8_lossy(process::hints::examined(executed.output.as_bytes())).into_owned(),
    });
    terminal.denials.examine(step, ended).await;
}

pub async fn list_shells(scope: &Scope, registry: &Registry, request: ListShells) -> Result<Shells> {
    let only = scope.filter(request.sandbox_id)?;
    let describe = |process: &Arc<Process>| {
        let summary = Some(process.terminal()?.summary()).filter(|summary| !summary.closed)?;
        only.as_ref().is_none_or(|only| *only == process.sandbox_id).then(|| ShellInfo {
            session_id: process::session_id(process.pid),
            pid: process.pid,
            sandbox_id: process.sandbox_id.clone(),
            shell: process.command.clone(),
            agent: process.agent.clone(),
            state: process.outcome().status,
            exit_code: summary.exit_code,
            rows: summary.size.rows(),
            cols: summary.size.cols(),
            attached: summary.attached,
            needs_user: summary.needs_user,
        })
    };
    Ok(Shells { shells: registry.list(None).iter().filter_map(describe).collect() })
}

/// Readies a terminal's sandbox for a command, as starting a process does. `None` if the sandbox has ended.
async fn catch_up(scope: &Scope, process: &Process) -> Result<Option<Arc<Instance>>> {
    let Some(instance) = scope.sandbox(&process.sandbox_id).ok().and_then(|sandbox| sandbox.running()) else {
        return Ok(None);
    };
    instance.catch_up().await.map(|()| Some(instance))
}

/// Passes each line through the gate by itself, since a quote that one line opens could hide the next.
///
/// One approval covers them all: it is asked for the worst, and shows the whole list as that call's input.
async fn admit(
    scope: &Scope,
    gate: &Arc<Gate>,
    process: &Process,
    lines: &[&str],
    approval_id: Option<&str>,
) -> Result<Vec<Option<AuditedCall>>> {
    if lines.is_empty() {
        return Ok(Vec::new());
    }
    let sandbox = scope.sandbox(&process.sandbox_id);
    let sandbox =
        sandbox.map_err(|_| Error::conflict("the terminal's sandbox has ended; start another with open_shell"))?;
    if let Some(name) =
        lines.iter().find_map(|line| sandbox.secrets.lock().found_in(line.as_bytes()).map(str::to_owned))
    {
        return Err(Error::invalid(format!(
            "the line holds the value of the secret {name}; write ${name} in its place"
        )));
    }
    let (rule_scope, session_id) = (sandbox.record.rule_scope(), &process::session_id(process.pid));
    let mut directory = match process.terminal().filter(|_| !sandbox.record.approval.is_off()) {
        Some(terminal) => terminal.directory().await,
        None => None,
    };
    let mut directories = Vec::new();
    for (index, line) in lines.iter().enumerate() {
        directories.push(directory.clone());
        let step =
            Call { cwd: directory.as_deref(), ..Call::new(None, &rule_scope, Action::ShellExec { session_id, line }) };
        directory = (step.cwd.is_some() && index + 1 < lines.len()).then(|| step.directory_after());
    }
    let call = |index: usize| Call {
        agent: process.agent.as_deref(),
        cwd: directories[index].as_deref(),
        ..Call::new(Some(&sandbox.record.id), &rule_scope, Action::ShellExec { session_id, line: lines[index] })
    };
    if lines.len() == 1 {
        return Ok(vec![Some(audit::admit(gate, &sandbox.record.approval, &call(0), approval_id).await?)]);
    }
    let checks =
        (0..lines.len()).map(|index| gate.check(&sandbox.record.approval, &call(index))).collect::<Result<Vec<_>>>()?;
    let rank = |index: &usize| {
        (checks[*index].decision == Decision::Deny, checks[*index].decision == Decision::Ask, checks[*index].class)
    };
    let worst = (0..lines.len()).rev().max_by_key(rank).unwrap_or_default();
    let (shown, binding) = (lines.join("\n"), serde_json::to_vec(lines).unwrap_or_default());
    let leading = Call {
        input: Some(shown.as_bytes()).filter(|_| checks[worst].decision == Decision::Ask),
        binding: &binding,
        ..call(worst)
    };
    let mut leading = Some(audit::admit(gate, &sandbox.record.approval, &leading, approval_id).await?);
    let mut admitted = Vec::new();
    for (index, (line, checked)) in lines.iter().zip(checks).enumerate() {
        admitted.push(match checked.decision {
            _ if index == worst => leading.take(),
            Decision::Ask if approval_id.is_some() => {
                gate.audit().record(AuditEntry {
                    event: AuditEvent::Command,
                    sandbox_id: Some(sandbox.record.id.clone()),
                    session_id: Some(session_id.clone()),
                    command: Some((*line).to_owned()),
                    class: Some(checked.class),
                    decision: Some(Decision::Allow),
                    reason: Some(Reason::Approved),
                    approval_id: approval_id.map(str::to_owned),
                    ..AuditEntry::default()
                })?;
                None
            }
            _ => Some(audit::admit(gate, &sandbox.record.approval, &call(index), None).await?),
        });
    }
    Ok(admitted)
}

fn log_end(process: &Process, audited: &Option<AuditedCall>, started: Instant, entry: AuditEntry) {
    let Some(audited) = audited else { return };
    let AuditEntry { event, call_id, sandbox_id, .. } = audited.admitted.ended();
    let (session_id, duration_ms) =
        (Some(process::session_id(process.pid)), Some(started.elapsed().as_millis() as u64));
    audited.end(AuditEntry { event, call_id, sandbox_id, pid: Some(process.pid), session_id, duration_ms, ..entry });
}
