//! The way from a request to a running process: the gate, the sandbox, the reaper, and the registry.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use sandboxd_approval::{Action, Call};
use sandboxd_init::messages::{Failed, Role, Step, Streams as Wiring};
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::sandboxes::{CreateSandbox, Enforced};
use sandboxd_protocol::{Error, Result};
use tokio::sync::watch;
use tokio::time::Instant;

use super::finish::Run;
use super::registry::Slot;
use super::{Command, Process, Streams, hints, observed};
use crate::client::Client;
use crate::logged::Logged;
use crate::sandbox::{Blueprint, Counts, InUse, Instance, Job, Lease, Sandbox, UnlistedJob};
use crate::{Worker, limits};

pub struct Started {
    pub process: Arc<Process>,
    /// Of a sandbox that was made for it.
    pub enforced: Option<Enforced>,
}

/// A command that the gate has let through, with its sandbox running.
pub(super) struct Cleared {
    pub worker: Arc<Worker>,
    pub slot: Slot,
    pub sandbox: Arc<Sandbox>,
    pub in_use: InUse,
    /// For a fresh sandbox, which ends with the command.
    pub lease: Option<Lease>,
    pub logged: Logged,
    /// From before the command started.
    pub counts: Counts,
    warnings: Vec<String>,
    started: (SystemTime, Instant),
}

/// A command under its reaper. A program that could not be run is one that has ended, with `failure`.
pub(super) struct Spawned {
    pub job: UnlistedJob,
    pub terminal: Option<OwnedFd>,
    pub failure: Option<Error>,
}

/// Passes the gate, and then finds or makes the sandbox: the named one, a fresh one, or the connection's default.
///
/// `action` gets the command back, to say what the gate is to judge.
pub(super) async fn clear(
    client: &Client,
    command: &mut Command,
    action: impl Fn(&Command) -> Action<'_>,
) -> Result<Cleared> {
    let worker = &client.worker;
    let slot = worker.registry.reserve()?;
    let spec = client.spec_alone(command.sandbox_id.as_deref(), command.spec.take())?;
    let command = &*command;
    let call = Call {
        cwd: command.cwd.as_deref(),
        env: Some(&command.env),
        input: Some(command.stdin.as_slice()).filter(|input| !input.is_empty()),
        agent: command.agent.as_deref(),
        ..Call::new(None, "", action(command))
    };
    let (approval_id, mut binding) = (command.approval_id.as_deref(), vec![u8::from(command.open_stdin)]);
    let (logged, found) = match spec {
        None => {
            let sandbox = client.sandbox_or_default(command.sandbox_id.as_deref()).await?;
            let call =
                Call { sandbox_id: Some(&sandbox.id), workspace: &sandbox.rule_scope(), binding: &binding, ..call };
            (worker.admit(&sandbox.approval, &call, approval_id).await?, Ok((sandbox, None)))
        }
        Some(spec) => {
            let blueprint = Blueprint::draw(worker, CreateSandbox::from_spec(spec)).await?;
            let sandbox = &blueprint.sandbox;
            // A call that is repeated with an approval makes another sandbox, so it is bound to the spec and not the id.
            let sandbox_id = Some(sandbox.id.as_str()).filter(|_| sandbox.approval.is_off());
            binding.extend(if sandbox_id.is_none() { blueprint.binding() } else { Vec::new() });
            let call = Call { sandbox_id, workspace: &blueprint.rule_scope(), binding: &binding, ..call };
            let logged = worker.admit(&sandbox.approval, &call, approval_id).await?;
            (logged, blueprint.build(worker).await.map(|lease| (lease.sandbox.clone(), Some(lease))))
        }
    };
    let enter = async {
        let (sandbox, lease) = found?;
        Ok((sandbox.enter(worker).await?, sandbox, lease))
    };
    let (in_use, sandbox, lease) = enter.await.inspect_err(|error| logged.end_with(Some(error)))?;
    let instance = &in_use.instance;
    let (mut warnings, counts) = match lease {
        Some(_) => ([instance.warnings.clone(), instance.take_news()].concat(), Counts::default()),
        None => (instance.check_guards(), instance.counts()),
    };
    warnings.extend(command.warning.map(str::to_owned));
    let started = (SystemTime::now(), Instant::now());
    Ok(Cleared { worker: worker.clone(), slot, sandbox, in_use, lease, logged, counts, warnings, started })
}

impl Cleared {
    pub fn instance(&self) -> &Arc<Instance> {
        &self.in_use.instance
    }

    /// Notes in the audit log that the command did not start after all.
    pub fn failed(&self, error: Error) -> Error {
        let error = self.in_use.blame_end(error);
        self.logged.end_with(Some(&error));
        error
    }

    pub async fn spawn(&self, command: &Command, wiring: Wiring, streams: Vec<OwnedFd>) -> Result<Spawned> {
        let instance = self.instance();
        let role = if self.logged.admitted.only_as_reader { Role::ReadOnlyReaper } else { Role::Reaper };
        if role == Role::ReadOnlyReaper && instance.enforced.landlock.is_none() {
            return Err(Error::unsupported(
                "without Landlock a command cannot be held to reading; allow it with an `approval.allow` rule",
            ));
        }
        let start = Job::start(instance, role, command.spawn(instance, wiring, role)?, streams);
        let late = |_| Error::busy("the command did not start in time; a granted filesystem may be hung");
        let (job, start) =
            tokio::time::timeout(limits::START_DEADLINE, start).await.map_err(late)?.step("start the command")?;
        Ok(match start {
            Ok((_, terminal)) => Spawned { job, terminal, failure: None },
            Err(failed) => {
                Spawned { job, terminal: None, failure: Some(explain_failure(failed, command, instance).await?) }
            }
        })
    }

    /// Enters the process in the registry. The caller must see the run through.
    pub fn register(mut self, command: &Command, job: UnlistedJob, streams: Streams) -> (Started, Run) {
        let (shown, args) = command.shown();
        let process = Arc::new(Process {
            pid: self.slot.pid,
            sandbox_id: self.sandbox.id.clone(),
            command: shown,
            args,
            agent: command.agent.clone(),
            started_at: self.started.0,
            job: job.into_listed(),
            streams,
            started: self.started.1,
            warnings: Mutex::new(std::mem::take(&mut self.warnings)),
            outcome: watch::Sender::new(None),
        });
        self.worker.registry.insert(process.clone());
        self.worker.publish(|| Event::ProcessStarted {
            sandbox_id: process.sandbox_id.clone(),
            pid: process.pid,
            command: process.command.clone(),
            args: process.args.clone(),
            agent: process.agent.clone(),
        });
        let enforced = self.lease.as_ref().map(|_| self.instance().enforced.clone());
        let (cwd, time_limit) = (command.directory(self.instance()), command.time_limit);
        (Started { process: process.clone(), enforced }, Run { cleared: self, process, cwd, time_limit })
    }
}

/// A program that cannot run is a result, which this returns the cause of. Any other failure is an error.
async fn explain_failure(failed: Failed, command: &Command, instance: &Instance) -> Result<Error> {
    let cause = io::Error::from_raw_os_error(failed.errno);
    match failed.step {
        _ if failed.errno == libc::EAGAIN => {
            Err(Error::limit(format!("no command can start: {}", observed::pids(instance).hint)))
        }
        Step::Prepare if failed.errno == libc::ENOSPC => {
            Err(Error::limit("the sandbox or the machine has no terminal left; close some, or raise kernel.pty.max"))
        }
        Step::Prepare => Err(Error::io("start the command", cause)),
        Step::EnterDirectory => {
            let cwd = command.directory(instance);
            let error = Error::io(format!("enter the directory {}", cwd.display()), cause);
            Err(hints::for_directory(instance, cwd, error).await)
        }
        Step::Execute if command.args.is_none() => Ok(Error::io("bash", cause)),
        Step::Execute if failed.errno == libc::ENOENT && !command.text.contains('/') => {
            Ok(Error { message: format!("{}: command not found", command.text), ..Error::io("", cause) })
        }
        Step::Execute => Ok(Error::io(&command.text, cause)),
    }
}
