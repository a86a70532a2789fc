//! Sees a running process through to its outcome: its time limit, its denials, its sandbox's end and the log.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sandboxd_init::messages::Exit;
use sandboxd_protocol::Error;
use sandboxd_protocol::approval::AuditEntry;
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::processes::{DenialKind, Outcome, Status};

use super::start::Cleared;
use super::{Process, hints, observed};
use crate::limits;

pub(super) struct Run {
    pub cleared: Cleared,
    pub process: Arc<Process>,
    pub cwd: PathBuf,
    pub time_limit: Option<Duration>,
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
    /// Waits for the process to end, and kills it at its time limit. `failure` is why it never started.
    pub async fn wait(&self, failure: Option<Error>) -> Outcome {
        let Self { cleared, process, .. } = self;
        let is_late = tokio::time::timeout(self.time_limit.unwrap_or(Duration::MAX), process.job.wait()).await.is_err();
        process.job.kill();
        let exit = process.job.wait().await;
        let outcome = Outcome {
            timed_out: is_late && exit.status == libc::SIGKILL,
            duration_ms: process.started.elapsed().as_millis() as u64,
            denials: observed::denials(cleared.instance(), cleared.counts, cleared.instance().counts()),
            learned: cleared.instance().network.learned(),
            ..ending(exit, failure)
        };
        if cleared.lease.is_some() {
            if !exit.left_nothing {
                cleared.instance().init.launch.end().await;
            }
            cleared.instance().network.drain().await;
        }
        outcome
    }

    /// Completes the outcome, now that the output is in, and tells all who wait for it.
    pub async fn report(self, mut outcome: Outcome, traffic: Traffic) {
        let Self { cleared: Cleared { worker, slot, sandbox, in_use, lease, logged, .. }, process, cwd, .. } = self;
        let (pid, admitted) = (slot.pid, &logged.admitted);
        let Traffic { input_bytes, output_bytes, error_bytes, complaints } = traffic;
        if outcome.exit_code != Some(0) && !complaints.is_empty() {
            let as_reader = admitted.only_as_reader.then(|| hints::as_reader(&complaints));
            let inferred = hints::for_command(&in_use.instance, cwd, complaints).await;
            let saw_network = outcome.denials.iter().any(|denial| denial.kind == DenialKind::Network);
            let inferred: Vec<_> =
                inferred.into_iter().filter(|denial| !(saw_network && denial.kind == DenialKind::Network)).collect();
            outcome.denials.extend(as_reader.flatten().filter(|_| inferred.is_empty()).into_iter().chain(inferred));
        }
        outcome.denials.truncate(limits::DENIALS);
        outcome.warnings = process.take_warnings();
        let instance = in_use.instance.clone();
        drop(in_use);
        // Those of the network were published as they happened.
        for denial in outcome.denials.iter().filter(|denial| denial.kind != DenialKind::Network) {
            worker.publish(|| Event::Denial { sandbox_id: sandbox.id.clone(), pid: Some(pid), denial: denial.clone() });
        }
        outcome.warnings.extend(instance.check_guards());
        let (sandbox_id, output_bytes) = (Some(sandbox.id.clone()), Some(output_bytes));
        logged.end(AuditEntry { sandbox_id, input_bytes, output_bytes, error_bytes, ..admitted.exited(pid, &outcome) });

        // A plain sandbox is taken down after the answer. Whether a copy is kept is part of the answer.
        let _lease = match (lease, &sandbox.copy) {
            (Some(lease), Some(_)) => {
                outcome.unapplied_changes = lease.end().await.is_kept;
                None
            }
            (None, Some(copy)) => {
                copy.check().await;
                None
            }
            (lease, None) => lease,
        };
        worker.publish(|| Event::ProcessExited { sandbox_id: sandbox.id.clone(), pid, outcome: outcome.clone() });
        process.outcome.send_replace(Some(outcome));
        worker.registry.ended(&process);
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
