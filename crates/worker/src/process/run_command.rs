//! Starts a command on pipes, and sees it through.

use std::sync::Arc;

use sandboxd_approval::{Action, Gate};
use sandboxd_init::messages::Streams as Wiring;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::processes::Stream;
use sandboxd_protocol::{Error, Result, text};
use tokio::net::unix::pipe;

use super::command::Command;
use super::finish::{Run, Traffic};
use super::hints;
use super::pipes::{Ends, Pipes};
use super::record::Streams;
use super::registry::Registry;
use super::start::{self, Spawned, Started};
use crate::sandbox::Scope;

pub async fn run_command(
    scope: &Scope,
    registry: &Arc<Registry>,
    gate: &Arc<Gate>,
    mut command: Command,
) -> Result<Started> {
    let admitted =
        start::admit(scope, registry, gate, &mut command, |command| match (&command.script, &command.args) {
            (Some(script), _) => Action::Script(script),
            (None, Some(args)) => Action::Program { program: &command.text, args },
            (None, None) => Action::Line(&command.text),
        });
    let mut admitted = admitted.await?;
    let spawn = async {
        let (ends, streams) = Ends::open(&command).step("make the command's pipes")?;
        Ok((ends, admitted.spawn(&mut command, Wiring::Given, streams).await?))
    };
    let (ends, Spawned { job, failure, warnings, .. }) = spawn.await.map_err(|error| admitted.failed(error))?;
    admitted.warnings.extend(warnings);
    let pipes = Pipes::new(ends.stdin, job.handle(), command.output_bytes, &admitted.instance().output_budget);
    let (started, run) = Run::register(admitted, &command, job, Streams::Pipes(pipes));
    let is_over = failure.is_some() && command.tap.is_none();
    tokio::spawn(see_through(run, command, ends.stdout, ends.stderr, failure));
    if is_over {
        // A caller that does not wait must not be told that it is running.
        started.process.wait().await;
    }
    Ok(started)
}

async fn see_through(
    run: Run,
    command: Command,
    stdout: pipe::Receiver,
    stderr: Option<pipe::Receiver>,
    failure: Option<Error>,
) {
    let Command { stdin, open_stdin, tap, .. } = { command };
    let process = run.process.clone();
    let Streams::Pipes(pipes) = &process.streams else { return };
    let errors = if stderr.is_some() { Stream::Stderr } else { Stream::Stdout };
    if let Some(failure) = &failure {
        let message = format!("sbx: {}\n", text::escape(&failure.message)).into_bytes();
        pipes.output(errors).record(errors, message, tap.as_ref()).await;
    }
    let collect = async |stream, pipe: Option<pipe::Receiver>| {
        let (registry, pid) = (run.registry().clone(), process.pid);
        pipes.output(stream).collect(pipe?, stream, tap.as_ref(), &process.job, move || registry.grew(pid)).await;
        Some(())
    };
    let job = &process.job;
    let feed = async move {
        // A command need not read its input.
        let _ = pipes.write(&stdin, None).await;
        drop(stdin);
        if open_stdin {
            job.wait().await;
        }
        pipes.close_input().await;
    };
    let (outcome, ..) =
        tokio::join!(run.wait(failure), collect(Stream::Stdout, Some(stdout)), collect(Stream::Stderr, stderr), feed);
    // A client that is attached has had all of the output.
    if tap.is_none() {
        let warning = pipes.output(Stream::Stdout).budget_warning().await;
        warning.or(pipes.output(Stream::Stderr).budget_warning().await).into_iter().for_each(|text| process.warn(text));
    }
    let traffic = Traffic {
        input_bytes: Some(pipes.input_bytes()),
        output_bytes: pipes.output(Stream::Stdout).total(),
        error_bytes: Some(pipes.output(Stream::Stderr).total()),
        complaints: pipes.output(errors).last(hints::EXAMINED_BYTES).await,
    };
    run.report(outcome, traffic).await;
    pipes.output(Stream::Stdout).finish();
    pipes.output(Stream::Stderr).finish();
}
