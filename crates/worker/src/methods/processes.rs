//! The Processes methods.

use std::sync::Arc;
use std::time::Duration;

use sandboxd_approval::Gate;
use sandboxd_protocol::processes::{
    KillProcess, ListProcesses, Output, ProcessInfo, ProcessStats, Processes, Ran, ReadProcessOutput, RunCommand,
    Stats, Status, Stream, WaitForProcess, Waited, WriteProcessInput, Written,
};
use sandboxd_protocol::{Empty, Encoding, Error, Result, Signal, text};
use tokio::task::JoinSet;

use crate::process::{self, Command, KillOnDrop, Process, Registry, Streams};
use crate::sandbox::Scope;
use crate::{blocking, limits};

const DEFAULT_WAIT: Duration = Duration::from_secs(30);

pub async fn run_command(
    scope: &Scope,
    registry: &Arc<Registry>,
    gate: &Arc<Gate>,
    request: RunCommand,
) -> Result<Ran> {
    let (waits, encoding) = (request.wait.unwrap_or(true), request.encoding.unwrap_or_default());
    let command = if waits { Command::waited_for(request) } else { Command::in_background(request) }?;
    let process::Started { process, enforced } = process::run_command(scope, registry, gate, command).await?;
    let ran = Ran { pid: process.pid, sandbox_id: process.sandbox_id.clone(), enforced, ..Ran::default() };
    if !waits {
        let mut outcome = process.outcome();
        outcome.warnings.extend(process.take_warnings());
        return Ok(Ran { outcome, ..ran });
    }
    let owner = KillOnDrop::new(process.clone());
    let outcome = process.wait().await;
    owner.release();
    let Streams::Pipes(pipes) = &process.streams else { return Ok(Ran { outcome, ..ran }) };
    let (stdout, lost_out) = pipes.output(Stream::Stdout).whole(encoding).await?;
    let (stderr, lost_err) = pipes.output(Stream::Stderr).whole(encoding).await?;
    Ok(Ran { outcome, stdout, stderr, truncated: lost_out + lost_err > 0, dropped_bytes: lost_out + lost_err, ..ran })
}

pub async fn list_processes(scope: &Scope, registry: &Registry, request: ListProcesses) -> Result<Processes> {
    let mut listed = registry.list(scope.filter(request.sandbox_id)?.as_deref());
    listed.retain(|process| request.agent.is_none() || process.agent == request.agent);
    listed.retain(|process| request.all || process.outcome().status == Status::Running);
    let describe = |process: Arc<Process>| async move {
        let (measured, outcome) = (process.job.usage().await, process.outcome());
        let usage = measured.unwrap_or_default();
        ProcessInfo {
            pid: process.pid,
            sandbox_id: process.sandbox_id.clone(),
            command: process.command.clone(),
            args: process.args.clone(),
            agent: process.agent.clone(),
            state: outcome.status,
            exit_code: outcome.exit_code,
            cpu_pct: (usage.cpu_ns as f64 / 1e3 / outcome.duration_ms.max(1) as f64).round() / 10.0,
            mem_bytes: usage.memory_bytes,
            unmeasured: measured.is_none(),
        }
    };
    let mut processes = listed.into_iter().map(describe).collect::<JoinSet<_>>().join_all().await;
    processes.sort_by_key(|process| process.pid);
    Ok(Processes { processes })
}

pub async fn process_stats(scope: &Scope, registry: &Registry, request: ProcessStats) -> Result<Stats> {
    let process = registry.find(scope, request.pid)?;
    let silent = || Error::busy("the sandbox did not answer, as when it is at its CPU or memory limit; try again");
    let usage = process.job.usage().await.ok_or_else(silent)?;
    Ok(Stats {
        pid: process.pid,
        sandbox_id: process.sandbox_id.clone(),
        command: process.command.clone(),
        args: process.args.clone(),
        started_at: humantime::format_rfc3339_millis(process.started_at).to_string(),
        status: process.outcome().status,
        cpu_usage_ns: usage.cpu_ns,
        memory_bytes: usage.memory_bytes,
    })
}

pub async fn wait_for_process(scope: &Scope, registry: &Registry, request: WaitForProcess) -> Result<Waited> {
    let process = registry.find(scope, request.pid)?;
    let outcome =
        tokio::time::timeout(request.timeout_ms.map_or(DEFAULT_WAIT, |timeout| timeout.0), process.wait()).await;
    Ok(Waited { pid: process.pid, outcome: outcome.unwrap_or_else(|_| process.outcome()) })
}

pub async fn read_process_output(scope: &Scope, registry: &Registry, request: ReadProcessOutput) -> Result<Output> {
    let process = registry.find(scope, request.pid)?;
    let most = request.max_bytes.unwrap_or(limits::DEFAULT_OUTPUT_BYTES);
    if most == 0 {
        return Err(Error::invalid("`max_bytes` must be at least 1"));
    }
    let output = match &process.streams {
        Streams::Pipes(pipes) => pipes.output(request.stream),
        Streams::Terminal(terminal) => return terminal.read_output(request).await,
    };
    let deadline = tokio::time::Instant::now() + request.wait_ms.unwrap_or_default().0;
    let patience = || Some(deadline.saturating_duration_since(tokio::time::Instant::now()));
    let mut read = output.read(request.offset, most, patience()).await?;
    // A character whose end is still to come is left for the next call, and not turned into U+FFFD.
    while request.encoding == Encoding::Utf8 && !read.eof && text::whole_characters(&read.bytes) < read.bytes.len() {
        let whole = text::whole_characters(&read.bytes);
        let rest = output.read(read.next_offset, 1, if whole == 0 { patience() } else { Some(Duration::ZERO) }).await?;
        if rest.dropped > 0 || (rest.eof && rest.bytes.is_empty()) {
            break;
        } else if whole == 0 && !rest.bytes.is_empty() {
            read.bytes.extend(rest.bytes);
            (read.next_offset, read.eof) = (rest.next_offset, rest.eof);
        } else {
            read.next_offset -= (read.bytes.len() - whole) as u64;
            read.bytes.truncate(whole);
        }
    }
    Ok(Output {
        data: blocking::if_large(read.bytes.len(), move || request.encoding.encode(&read.bytes)).await?,
        next_offset: read.next_offset,
        dropped_bytes: read.dropped,
        eof: read.eof,
    })
}

pub async fn write_process_input(scope: &Scope, registry: &Registry, request: WriteProcessInput) -> Result<Written> {
    let process = registry.find(scope, request.pid)?;
    let bytes = request.encoding.decode("`data`", request.data)?;
    let Streams::Pipes(pipes) = &process.streams else {
        return Err(Error::invalid("that process is a terminal; type into it with `shell_write`"));
    };
    let written = pipes.write(&bytes, Some(limits::WRITE_DEADLINE)).await?;
    if request.eof && written == bytes.len() {
        pipes.close_input().await;
    }
    Ok(Written { written })
}

pub async fn kill_process(scope: &Scope, registry: &Registry, request: KillProcess) -> Result<Empty> {
    let (process, signal) = (registry.find(scope, request.pid)?, request.signal.unwrap_or(Signal::TERM));
    if signal == Signal::KILL {
        process.job.kill_all().await
    } else {
        process.job.signal(signal).await
    }
    Ok(Empty {})
}
