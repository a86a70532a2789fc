//! A program on a terminal: starting it, and doing for the terminal engine what only the sandbox can.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sandbox_core::plan::SHARED_DIR;
use sandboxd_approval::Action;
use sandboxd_init::input_wait;
use sandboxd_init::messages::Streams as Wiring;
use sandboxd_policy as policy;
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::processes::ReadProcessOutput;
use sandboxd_protocol::terminals::OpenShell;
use sandboxd_protocol::{Encoding, Error, ErrorKind, Pid, Result};
use sandboxd_terminal::{AttachOptions, Attachment, InputWait, NeedsUser, Options, Request, Terminal};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::finish::{Run, Traffic};
use super::start::{self, Cleared, Spawned, Started};
use super::{Command, Streams, hints};
use crate::blocking;
use crate::client::Client;
use crate::sandbox::Job;

/// A connection that opens a terminal for itself, and is to lose none of its output.
pub struct Owner {
    pub time_limit: Option<Duration>,
    pub answers_queries: bool,
}

pub fn session_id(pid: Pid) -> String {
    format!("t{pid}")
}

pub fn pid_of_session(session_id: &str) -> Option<Pid> {
    session_id.strip_prefix('t')?.parse().ok()
}

pub async fn open(client: &Client, request: OpenShell, owner: Option<Owner>) -> Result<(Started, Option<Attachment>)> {
    if request.record.is_some() {
        client.unrestricted("write a recording on the host")?;
    }
    let default_shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    let launch = sandboxd_terminal::plan(&request, default_shell, SHARED_DIR, uuid::Uuid::new_v4())?;
    let bytes = |args: Vec<String>| Some(args.into_iter().map(String::into_bytes).collect());
    // The gate and the registry see what was asked for, without the shell's hooks.
    let asked = &mut Command {
        text: launch.program.clone(),
        args: bytes(request.args),
        cwd: request.cwd,
        env: request.env,
        agent: request.agent,
        time_limit: owner.as_ref().and_then(|owner| owner.time_limit),
        approval_id: request.approval_id,
        sandbox_id: request.sandbox_id,
        spec: request.sandbox,
        ..Command::default()
    };
    asked.check()?;
    let cleared = start::clear(client, asked, |command| Action::OpenShell {
        program: &command.text,
        args: command.args.as_deref().unwrap_or_default(),
    });
    let cleared = cleared.await?;

    let (requests, inbox) = mpsc::channel(8);
    let begin = async {
        let recording = match request.record {
            Some(path) => Some(open_recording(&cleared, path).await?),
            None => None,
        };
        let hooks = launch.integration.map(|files| files.install(cleared.instance().shared_dir.clone())).transpose()?;
        let command = Command {
            text: launch.program,
            args: bytes(launch.args),
            cwd: asked.cwd.clone(),
            env: launch.env,
            ..Command::default()
        };
        let wiring = Wiring::Terminal { rows: launch.size.rows(), cols: launch.size.cols() };
        let Spawned { job, terminal, failure } = cleared.spawn(&command, wiring, Vec::new()).await?;
        let options = Options { size: launch.size, hooks, recording, requests, on_needs_user: notifier(&cleared) };
        let terminal = match (terminal, failure) {
            (_, Some(failure)) if failure.is_errno("ENOENT") => Err(Error { kind: ErrorKind::NotFound, ..failure }),
            (_, Some(failure)) => Err(Error { kind: ErrorKind::Denied, ..failure }),
            (None, None) => {
                Err(Error::limit("the terminal was lost as it started; the daemon may be out of descriptors"))
            }
            (Some(master), None) => Terminal::start(master, options),
        };
        let attach = |terminal: &Terminal, owner: Owner| {
            terminal.attach(AttachOptions {
                offset: Some(0),
                read_only: false,
                lossless: true,
                answers_queries: owner.answers_queries,
            })
        };
        let attached =
            terminal.and_then(|terminal| Ok((owner.map(|owner| attach(&terminal, owner)).transpose()?, terminal)));
        Ok((attached?, job))
    };
    let ((attachment, terminal), job) = begin.await.map_err(|error| cleared.failed(error))?;
    tokio::spawn(serve(inbox, job.handle()));
    let (started, run) = cleared.register(asked, job, Streams::Terminal(terminal.clone()));
    tokio::spawn(see_through(run, terminal));
    Ok((started, attachment))
}

/// `path` is the host's: absolute, or from the workspace.
async fn open_recording(cleared: &Cleared, path: String) -> Result<OwnedFd> {
    let instance = cleared.instance().clone();
    blocking(move || {
        let view = &instance.view;
        let path = instance
            .caller_env
            .expand(&path, &view.workspace)
            .filter(|_| view.is_from_host(&view.workspace) || path.starts_with(['/', '~']));
        let path = path.ok_or_else(|| {
            Error::invalid("`record` must be an absolute path on the host, as the workspace is private")
        })?;
        policy::open_for_output(view, &path).map(OwnedFd::from)
    })
    .await
}

fn notifier(cleared: &Cleared) -> Box<dyn Fn(NeedsUser) + Send + Sync> {
    let (worker, sandbox_id, pid) = (Arc::downgrade(&cleared.worker), cleared.sandbox.id.clone(), cleared.slot.pid);
    Box::new(move |NeedsUser { label, prompt }| {
        if let Some(worker) = worker.upgrade() {
            worker.publish(|| Event::NeedsUser {
                sandbox_id: sandbox_id.clone(),
                session_id: session_id(pid),
                label,
                prompt,
            });
        }
    })
}

/// Serves the engine for as long as the terminal exists. A slow probe does not hold up a signal.
async fn serve(mut inbox: mpsc::Receiver<Request>, job: Job) {
    let mut tasks = JoinSet::new();
    while let Some(request) = inbox.recv().await {
        while tasks.try_join_next().is_some() {}
        let job = job.clone();
        tasks.spawn(async move {
            match request {
                Request::Signal(signal, mut reply) => {
                    job.signal_foreground(signal).await;
                    // The reaper answers in order, so after this the signal has been sent.
                    let answered = async {
                        while job.probe_input().await.is_none() {
                            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
                        }
                    };
                    tokio::select! { () = answered => {}, _ = job.wait() => {}, () = reply.closed() => {} }
                    _ = reply.send(Ok(()));
                }
                Request::Probe(reply) => {
                    _ = reply.send(match job.probe_input().await {
                        Some(input_wait::InputWait::Reading) => InputWait::Reading,
                        Some(input_wait::InputWait::Unknown) => InputWait::Unknown,
                        Some(input_wait::InputWait::NotReading) => InputWait::NotReading,
                        Some(input_wait::InputWait::Busy(time)) => InputWait::Busy(time),
                        None => InputWait::Unanswered,
                    });
                }
                Request::KillTree(reply) => {
                    job.kill_all().await;
                    _ = reply.send(());
                }
            }
        });
    }
}

async fn see_through(run: Run, terminal: Terminal) {
    let outcome = run.wait(None).await;
    terminal.exited(outcome.exit_code.unwrap_or_default());
    terminal.finished().await;
    run.process.warnings.lock().extend(terminal.warnings());
    let request = ReadProcessOutput { encoding: Encoding::Base64, ..ReadProcessOutput::default() };
    let output = terminal.read_output(request).await.ok();
    let output_bytes = output.as_ref().map_or(0, |output| output.next_offset);
    let mut kept = output.and_then(|output| Encoding::Base64.decode("output", output.data).ok()).unwrap_or_default();
    let complaints = kept.split_off(kept.len().saturating_sub(hints::EXAMINED_BYTES));
    run.report(outcome, Traffic { input_bytes: None, output_bytes, error_bytes: None, complaints }).await;
}
