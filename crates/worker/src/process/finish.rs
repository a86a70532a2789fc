//! Sees a running process through to its outcome: its time limit, its denials, its sandbox's end and the log.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sandboxd_init::messages::Exit;
use sandboxd_protocol::Error;
use sandboxd_protocol::approval::AuditEntry;
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::processes::{Denial, Outcome, Status};
use tokio::sync::watch;

use super::command::Command;
use super::denials::{self, Ended};
use super::hints::Ending;
use super::observed;
use super::record::{Process, Streams};
use super::registry::Registry;
use super::start::{Admitted, Started};
use crate::instance::UnlistedJob;
use crate::sandbox::disk_meter;

pub(super) struct Run {
    admitted: Admitted,
    pub process: Arc<Process>,
    cwd: PathBuf,
    time_limit: Option<Duration>,
}

/// What went through a process's streams.
pub(super) struct Traffic {
    pub input_bytes: Option<u64>,
    pub output_bytes: u64,
    pub error_bytes: Option<u64>,
    /// The end of its error output.
    pub complaints: Vec<u8>,
}

impl Run {
    /// Enters the process in the registry. The caller must see the run through.
    pub fn register(mut admitted: Admitted, command: &Command, job: UnlistedJob, streams: Streams) -> (Started, Self) {
        let (shown, args) = command.shown();
        admitted.instance().strays.lock().note_command([&shown].into_iter().chain(&args));
        let process = Arc::new(Process {
            pid: admitted.slot.pid,
            sandbox_id: admitted.sandbox.record.id.clone(),
            command: shown,
            args,
            agent: command.agent.clone(),
            started_at: admitted.started.0,
            job: job.into_listed(),
            streams,
            started: admitted.started.1,
            warnings: Mutex::new(std::mem::take(&mut admitted.warnings)),
            outcome: watch::Sender::new(None),
        });
        admitted.registry.insert(process.clone());
        admitted.registry.events.publish(|| Event::ProcessStarted {
            sandbox_id: process.sandbox_id.clone(),
            pid: process.pid,
            command: process.command.clone(),
            args: process.args.clone(),
            agent: process.agent.clone(),
        });
        let enforced = admitted.lease.as_ref().map(|_| admitted.instance().enforced.clone());
        let (cwd, time_limit) = (command.directory(admitted.instance()), command.time_limit);
        (Started { process: process.clone(), enforced }, Self { admitted, process, cwd, time_limit })
    }

    pub fn registry(&self) -> &Arc<Registry> {
        &self.admitted.registry
    }

    /// Waits for the process to end, and kills it at its time limit. `failure` is why it never started.
    pub async fn wait(&self, failure: Option<Error>) -> Outcome {
        let Self { admitted, process, .. } = self;
        let is_late = tokio::time::timeout(self.time_limit.unwrap_or(Duration::MAX), process.job.wait()).await.is_err();
        process.job.kill();
        let exit = process.job.wait().await;
        let network = &admitted.instance().network;
        let mut outcome = Outcome {
            timed_out: is_late && exit.status == libc::SIGKILL,
            duration_ms: process.started.elapsed().as_millis() as u64,
            denials: observed::denials(admitted.instance(), admitted.counts, admitted.instance().counts().await),
            learned: network.rules().is_learning().then(|| network.log().learned().profile),
            ..ending(exit, failure)
        };
        outcome.denials.extend(observed::foreign_call(outcome.exit_code));
        if admitted.lease.is_some() {
            if !exit.left_nothing {
                admitted.instance().init.process.end().await;
            }
            network.drain().await;
        }
        outcome
    }

    /// Completes the outcome, now that the output is in, and tells all who wait for it.
    pub async fn report(self, mut outcome: Outcome, traffic: Traffic) {
        let Self { admitted: Admitted { registry, slot, sandbox, in_use, lease, audited, .. }, process, cwd, .. } =
            self;
        let (pid, admitted) = (slot.pid, &audited.admitted);
        let Traffic { input_bytes, output_bytes, error_bytes, complaints } = traffic;
        let ending = if outcome.exit_code == Some(0) { Ending::Success } else { Ending::Failure };
        let ended = Ended { ending, cwd, complaints, only_as_reader: admitted.only_as_reader };
        denials::add_inferred(&mut outcome.denials, &in_use.instance, ended).await;
        let lasting = (lease.is_none() && !sandbox.is_for_a_build()).then(|| sandbox.record.label());
        denials::complete(&mut outcome.denials, &in_use.instance, lasting);
        outcome.warnings = process.take_warnings();
        let instance = in_use.instance.clone();
        disk_meter::check(&sandbox, &instance).await;
        drop(in_use);
        let is_new = |denial: &&Denial| !process.terminal().is_some_and(|it| it.denials.was_published(denial));
        denials::publish(outcome.denials.iter().filter(is_new), &registry.events, &sandbox.record.id, pid);
        outcome.warnings.extend(match lease {
            Some(_) => instance.close().await,
            None => instance.check_for_warnings().await,
        });
        let (sandbox_id, output_bytes) = (Some(sandbox.record.id.clone()), Some(output_bytes));
        audited.end(AuditEntry {
            sandbox_id,
            input_bytes,
            output_bytes,
            error_bytes,
            ..admitted.exited(pid, &outcome)
        });

        // A plain sandbox is taken down after the answer. Whether a copy is kept is part of the answer.
        let _lease = match (lease, &sandbox.overlay) {
            (Some(lease), Some(_)) => {
                outcome.unapplied_changes = lease.end().await.is_kept;
                None
            }
            (None, Some(overlay)) => {
                overlay.check_after_use().await;
                None
            }
            (lease, None) => lease,
        };
        registry.events.publish(|| Event::ProcessExited {
            sandbox_id: sandbox.record.id.clone(),
            pid,
            outcome: outcome.clone(),
        });
        process.outcome.send_replace(Some(outcome));
        registry.ended(&process);
    }
}

fn ending(exit: Exit, failure: Option<Error>) -> Outcome {
    let (status, code, signal) = match &failure {
        Some(failure) => (Status::Exited, if failure.is_errno("ENOENT") { 127 } else { 126 }, None),
        None if libc::WIFEXITED(exit.status) => (Status::Exited, libc::WEXITSTATUS(exit.status), None),
        None => (Status::Signaled, 128 + libc::WTERMSIG(exit.status), Some(libc::WTERMSIG(exit.status))),
    };
    Outcome {
        status,
        exit_code: Some(code),
        signal,
        errno: failure.and_then(|failure| failure.errno),
        ..Outcome::default()
    }
}
