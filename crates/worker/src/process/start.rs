//! The way from a request to a running process: the gate, the sandbox and the reaper.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::SystemTime;

use sandboxd_approval::{Action, Call, Gate};
use sandboxd_init::messages::{Failed, Role, Step, Streams as Wiring};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::sandboxes::{CreateSandbox, Enforced};
use sandboxd_protocol::{Error, Result};
use tokio::time::Instant;

use super::command::Command;
use super::record::Process;
use super::registry::{Registry, Slot};
use super::{hints, observed, resources};
use crate::audit::{self, AuditedCall};
use crate::instance::{Counts, Instance, Job, Launch, UnlistedJob};
use crate::limits;
use crate::sandbox::{InUse, Lease, Lifetime, Prepared, Sandbox, Scope};

pub struct Started {
    pub process: Arc<Process>,
    /// Of a sandbox that was made for it.
    pub enforced: Option<Enforced>,
}

/// A command that the gate has let through, with its sandbox running.
pub(super) struct Admitted {
    pub registry: Arc<Registry>,
    pub slot: Slot,
    pub sandbox: Arc<Sandbox>,
    pub in_use: InUse,
    /// For a fresh sandbox, which ends with the command.
    pub lease: Option<Lease>,
    pub audited: AuditedCall,
    /// From before the command started.
    pub counts: Counts,
    pub warnings: Vec<String>,
    pub started: (SystemTime, Instant),
}

/// A command under its reaper. A program that could not be run is one that has ended, with `failure`.
pub(super) struct Spawned {
    pub job: UnlistedJob,
    /// The master and the slave, if it has one.
    pub terminal: Vec<OwnedFd>,
    pub failure: Option<Error>,
    pub warnings: Vec<String>,
}

enum Place {
    Existing(Arc<Sandbox>),
    Fresh(Box<Prepared>),
}

/// Passes the gate, and then finds or makes the sandbox: the named one, a fresh one, or the connection's default.
///
/// `action` gets the command back, to say what the gate is to judge.
pub(super) async fn admit(
    scope: &Scope,
    registry: &Arc<Registry>,
    gate: &Arc<Gate>,
    command: &mut Command,
    action: impl Fn(&Command) -> Action<'_>,
) -> Result<Admitted> {
    let (slot, sandboxes) = (registry.reserve().await?, &scope.sandboxes);
    let spec = Scope::spec_alone(command.sandbox_id.as_deref(), command.spec.take())?;
    // Only a call that is repeated with an approval waits at the gate.
    let launch = if command.approval_id.is_some() { Launch::Later } else { Launch::AtOnce };
    let place = match spec {
        None => Place::Existing(scope.sandbox_or_default(command.sandbox_id.as_deref()).await?),
        Some(spec) => Place::Fresh(sandboxes.prepare(CreateSandbox::from_spec(spec), launch).await?.into()),
    };
    let masked = match &place {
        Place::Existing(sandbox) => {
            // One that has stopped does not know the values until it starts again.
            if sandbox.running().is_none() && !sandbox.record.spec.secrets.is_empty() {
                sandboxes.enter(sandbox).await?;
            }
            command.mask(&sandbox.secrets.lock())
        }
        Place::Fresh(prepared) => command.mask(&prepared.start.policy.secrets.values),
    };
    let record = match &place {
        Place::Existing(sandbox) => &sandbox.record,
        Place::Fresh(prepared) => &prepared.record,
    };
    command.cwd = record.directory(command.caller_dir.take(), command.cwd.take());
    let command = &*command;
    let call = Call {
        cwd: command.cwd.as_deref(),
        env: Some(&command.env),
        input: Some(command.stdin.as_slice()).filter(|input| !input.is_empty()),
        agent: command.agent.as_deref(),
        user: command.as_user.as_deref(),
        ..Call::new(None, "", action(command))
    };
    let (approval_id, mut binding) = (command.approval_id.as_deref(), vec![u8::from(command.open_stdin)]);
    let (audited, found) = match place {
        Place::Existing(sandbox) => {
            let record = &sandbox.record;
            let call =
                Call { sandbox_id: Some(&record.id), workspace: &record.rule_scope(), binding: &binding, ..call };
            (audit::admit(gate, &record.approval, &call, approval_id).await?, Ok((sandbox, None)))
        }
        Place::Fresh(prepared) => {
            let record = &prepared.record;
            // A call that is repeated with an approval makes another sandbox, so it is bound to the spec and not the id.
            let sandbox_id = Some(record.id.as_str()).filter(|_| record.approval.is_off());
            binding.extend(if sandbox_id.is_none() { prepared.binding() } else { Vec::new() });
            let call = Call { sandbox_id, workspace: &record.fresh_rule_scope(), binding: &binding, ..call };
            let audited = audit::admit(gate, &record.approval, &call, approval_id).await?;
            (
                audited,
                sandboxes.create(*prepared, Lifetime::Lease).await.map(|lease| (lease.sandbox.clone(), Some(lease))),
            )
        }
    };
    let enter = async {
        let (sandbox, lease) = found?;
        Ok((sandboxes.enter(&sandbox).await?, sandbox, lease))
    };
    let (in_use, sandbox, lease) = enter.await.inspect_err(|error| audited.end_with(Some(error)))?;
    let instance = &in_use.instance;
    let (mut warnings, counts) = match lease {
        Some(_) => ([instance.launch_warnings.clone(), instance.take_warnings()].concat(), Counts::default()),
        None => (instance.check_the_host().await, instance.counts().await),
    };
    warnings.extend(command.warning.map(str::to_owned).into_iter().chain(masked));
    let started = (SystemTime::now(), Instant::now());
    Ok(Admitted { registry: registry.clone(), slot, sandbox, in_use, lease, audited, counts, warnings, started })
}

impl Admitted {
    pub fn instance(&self) -> &Arc<Instance> {
        &self.in_use.instance
    }

    /// Notes in the audit log that the command did not start after all.
    pub fn failed(&self, error: Error) -> Error {
        let error = self.in_use.blame_end(error);
        self.audited.end_with(Some(&error));
        error
    }

    /// Takes the command's further descriptors from it, since each must be open in the command alone.
    pub async fn spawn(&self, command: &mut Command, wiring: Wiring, mut streams: Vec<OwnedFd>) -> Result<Spawned> {
        let instance = self.instance();
        let role = if self.audited.admitted.only_as_reader { Role::ReadOnlyReaper } else { Role::Reaper };
        if role == Role::ReadOnlyReaper && instance.enforced.landlock.is_none() {
            return Err(Error::unsupported(
                "without Landlock a command cannot be held to reading; allow it with an `approval.allow` rule",
            ));
        }
        let spawn = command.spawn(instance, wiring, role)?;
        streams.extend(std::mem::take(&mut command.inherited.descriptors).into_values());
        let start = Job::start(&instance.init, role, spawn, streams);
        let late = |_| Error::busy("the command did not start in time; a granted filesystem may be hung");
        let (job, start) =
            tokio::time::timeout(limits::START_DEADLINE, start).await.map_err(late)?.step("start the command")?;
        Ok(match start {
            Ok(started) => {
                let warnings = resources::warnings(&command.resources, &started.cuts, &instance.enforced);
                Spawned { job, terminal: started.terminal, failure: None, warnings }
            }
            Err(failed) => {
                let lasting = self.lease.is_none().then(|| self.sandbox.record.label());
                let failure = Some(explain_failure(failed, command, instance, lasting).await?);
                Spawned { job, terminal: Vec::new(), failure, warnings: Vec::new() }
            }
        })
    }
}

/// A program that cannot run is a result, which this returns the cause of. Any other failure is an error.
/// `lasting` is the name of a sandbox that lives on.
async fn explain_failure(
    failed: Failed,
    command: &Command,
    instance: &Instance,
    lasting: Option<&str>,
) -> Result<Error> {
    let cause = io::Error::from_raw_os_error(failed.errno);
    match failed.step {
        _ if failed.errno == libc::EAGAIN => {
            Err(Error::limit(format!("no command can start: {}", observed::pids(instance).hint)))
        }
        Step::Prepare if failed.errno == libc::ENOSPC => {
            Err(Error::limit("the sandbox or the machine has no terminal left; close some, or raise kernel.pty.max"))
        }
        Step::Prepare => Err(Error::io("start the command", cause)),
        Step::BecomeUser => Err(sandboxd_init::users::explain(
            &instance.user(command.as_user.as_deref())?.unwrap_or_default(),
            failed.errno,
        )),
        Step::EnterDirectory => {
            let cwd = command.directory(instance);
            let error = Error::io(format!("enter the directory {}", cwd.display()), cause);
            Err(hints::for_directory(instance, lasting, cwd, error).await)
        }
        Step::Execute if failed.errno == libc::E2BIG => Ok(Error::io("start the command", cause).advise(format!(
            "Linux passes an argument or variable of less than {} KiB, and all together in a quarter of the stack's \
             limit; send large data as `stdin`, or a long script as `command` with no `args`",
            limits::ARGUMENT_BYTES >> 10
        ))),
        Step::Execute if command.args.is_none() && failed.errno == libc::ENOENT => {
            Ok(Error::io("sh", cause).advise("the sandbox has no shell; give a program and its `args`"))
        }
        Step::Execute if command.args.is_none() => Ok(Error::io("bash", cause)),
        Step::Execute if failed.errno == libc::ENOENT && !command.text.contains('/') => {
            Ok(Error { message: format!("{}: command not found", command.text), ..Error::io("", cause) })
        }
        Step::Execute => Ok(Error::io(&command.text, cause)),
    }
}
