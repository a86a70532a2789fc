//! `run_command` for a model. The command starts in the background and is then waited for, so that a call which must
//! return can give its `pid`, and all of the output stays readable.

use sandboxd_client::Result;
use sandboxd_output::HeadTail;
use sandboxd_protocol::method::parse_params;
use sandboxd_protocol::processes::{
    KillProcess, Ran, ReadProcessOutput, RunCommand, Status, Stream, WaitForProcess, Waited,
};
use sandboxd_protocol::{Encoding, Error, Method, Millis, Pid, Seconds, Signal};
use serde_json::{Map, Value, json};

use super::compact::{self, for_model};
use super::link::Link;
use super::wait::{DEFAULT_WAIT, Limits, cancelled};
use crate::output;

/// `budget` is the size of the result.
pub async fn run(link: &Link, params: &Map<String, Value>, budget: usize, limits: &Limits) -> Result<Value> {
    let mut request: RunCommand = parse_params(&serde_json::to_string(params)?)?;
    let most = request.max_output_bytes.take().unwrap_or(budget).min(budget);
    let waits = request.wait.replace(false).unwrap_or(true);
    let timeout = request.timeout_secs.map(|timeout| timeout.0).or(request.timeout_ms.map(|timeout| timeout.0));
    let timeout = timeout.unwrap_or(DEFAULT_WAIT);
    if waits && request.kill_after_secs.replace(Seconds(timeout)).is_some() {
        return Err(Error::invalid("`kill_after_secs` is for `wait: false`; use `timeout_secs`").into());
    } else if waits {
        (request.timeout_secs, request.timeout_ms) = (None, None);
    }
    let started = link.call_until(RunCommand::NAME, &request, limits.cancel.cancelled()).await?;
    let Ran { pid, outcome: at_start, .. } = serde_json::from_value(started.clone())?;
    if !waits && !limits.cancel.is_cancelled() {
        return Ok(for_model(started));
    }

    // The command's own timeout ends it well before the longer wait is over.
    let longest_wait = timeout + DEFAULT_WAIT;
    let wait = WaitForProcess { pid, timeout_ms: Some(Millis(limits.shortens(longest_wait).unwrap_or(longest_wait))) };
    let waited = link.call_until(WaitForProcess::NAME, &wait, limits.cancel.cancelled()).await;
    if limits.cancel.is_cancelled() {
        link.call(&KillProcess { pid, signal: Some(Signal::KILL) }).await?;
        return Err(cancelled());
    }
    let Waited { mut outcome, .. } = serde_json::from_value(waited?)?;
    outcome
        .warnings
        .extend(at_start.warnings.into_iter().filter(|new| !outcome.warnings.contains(new)).collect::<Vec<_>>());
    let stdout = read_stream(link, pid, Stream::Stdout).await?;
    let stderr = read_stream(link, pid, Stream::Stderr).await?;

    let mut result = for_model(serde_json::to_value(Waited { pid, outcome: outcome.clone() })?);
    if outcome.status == Status::Running {
        let note = format!(
            "It is still running, until it ends or its timeout is up. Follow it with wait_for_process and \
             read_process_output (stdout from offset {}, stderr from {}), or end it with kill_process.",
            stdout.end(),
            stderr.end()
        );
        compact::add_note(&mut result, &note);
    } else if outcome.timed_out {
        compact::add_note(&mut result, "It was killed at its timeout. Give a longer timeout_secs, or wait: false.");
    }
    Ok(compact::largest(most, budget, |most| {
        let mut result = result.clone();
        for (stream, buffer) in [(Stream::Stdout, &stdout), (Stream::Stderr, &stderr)] {
            let name = output::name(&stream);
            let advice =
                |offset| format!("read_process_output {}", json!({ "pid": pid, "stream": name, "offset": offset }));
            result[&name] = request.encoding.unwrap_or_default().encode(&buffer.excerpt(most, advice)).into();
        }
        result["truncated"] = (!stdout.fits(most) || !stderr.fits(most)).into();
        result
    }))
}

/// What the daemon holds of one stream. It keeps a head and a tail, and one read gives at most one of them.
async fn read_stream(link: &Link, pid: Pid, stream: Stream) -> Result<HeadTail> {
    let mut buffer = HeadTail::unbounded();
    for _ in ["head", "tail"] {
        let (offset, encoding) = (buffer.end(), Encoding::Base64);
        let read = link.call(&ReadProcessOutput { pid, stream, offset, encoding, ..Default::default() }).await?;
        buffer.skip(read.dropped_bytes);
        buffer.push(&encoding.decode("output", read.data)?);
        if read.eof {
            break;
        }
    }
    Ok(buffer)
}
