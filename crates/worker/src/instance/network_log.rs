//! Passes what a sandbox's proxy reports on to results, subscribers and the audit log, within bounds.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sandboxd_approval::Gate;
use sandboxd_egress::messages::Connection;
use sandboxd_egress::{Learned, Target};
use sandboxd_protocol::approval::{AuditEntry, AuditEvent, Decision};
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::network::LearnedHosts;
use sandboxd_protocol::processes::{Denial, DenialKind};
use sandboxd_protocol::{Error, Result, text};
use tokio::time::Instant;

use crate::events::Events;
use crate::{audit, limits};

pub struct NetworkLog {
    sandbox_id: String,
    gate: Arc<Gate>,
    events: Events,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    refusals: u64,
    /// The latest denials that differ, each with the count of refusals at its last time.
    recent: VecDeque<(u64, Denial)>,
    learned: Learned,
    for_connections: Allowance,
    for_signatures: Allowance,
    has_skipped: bool,
}

/// How many entries may still go to the audit log, and as of when.
struct Allowance(f64, Instant);

impl NetworkLog {
    pub fn new(sandbox_id: String, gate: Arc<Gate>, events: Events) -> Self {
        Self { sandbox_id, gate, events, state: Mutex::default() }
    }

    /// How often something has been refused so far.
    pub fn refusals(&self) -> u64 {
        self.state.lock().refusals
    }

    /// What has been refused since `refusals` gave `count`, to any of the sandbox's commands.
    pub fn refused_since(&self, count: u64) -> Vec<Denial> {
        self.state.lock().recent.iter().filter(|(at, _)| *at > count).map(|(_, denial)| denial.clone()).collect()
    }

    pub fn learned(&self) -> LearnedHosts {
        self.state.lock().learned.hosts()
    }

    pub(super) fn learn(&self, target: &str) {
        self.state.lock().learned.add(target);
    }

    pub(super) fn denied(&self, target: &str, hint: &str) {
        let hint = text::shorten(hint, limits::HELPER_TEXT_CHARACTERS).into_owned();
        let denial = Denial { kind: DenialKind::Network, target: bounded_host(target), hint };
        {
            let state = &mut *self.state.lock();
            state.refusals += 1;
            state.recent.retain(|(_, earlier)| *earlier != denial);
            state.recent.drain(..state.recent.len().saturating_sub(limits::DENIALS - 1));
            state.recent.push_back((state.refusals, denial.clone()));
        }
        self.log(AuditEntry {
            target: Some(denial.target.clone()),
            decision: Some(Decision::Deny),
            ..AuditEntry::default()
        });
        self.events.publish(|| Event::Denial { sandbox_id: self.sandbox_id.clone(), pid: None, denial });
    }

    pub(super) fn ended(&self, Connection { target, sent, received, duration }: Connection) {
        self.log(AuditEntry {
            target: Some(bounded_host(&target)),
            decision: Some(Decision::Allow),
            input_bytes: Some(sent),
            output_bytes: Some(received),
            duration_ms: Some(duration.as_millis() as u64),
            ..AuditEntry::default()
        });
    }

    /// Each signature is logged, so on an error it must not be made.
    pub(super) fn signature(&self, fingerprint: String, purpose: &str) -> Result<()> {
        if !self.state.lock().for_signatures.take() {
            return Err(Error::limit("the sandbox has asked for too many signatures at once; wait a moment"));
        }
        self.gate.audit().record(AuditEntry {
            event: AuditEvent::Signature,
            sandbox_id: Some(self.sandbox_id.clone()),
            key: Some(fingerprint),
            target: Some(bounded_host(purpose)),
            ..AuditEntry::default()
        })
    }

    /// Asks a person whether the sandbox may connect to `HOST:PORT`.
    pub(super) async fn ask(&self, workspace: &str, target: &str, wait: Duration) -> Result<()> {
        // A person is shown what was parsed here, whatever the proxy sent.
        let target = Target::parse(target).ok_or_else(|| Error::invalid("that is not a host and a port"))?;
        self.gate.admit_connection(&self.sandbox_id, workspace, &target.to_string(), wait).await
    }

    /// The first entry after some were skipped is marked `truncated`.
    fn log(&self, entry: AuditEntry) {
        let mut state = self.state.lock();
        let has_room = state.for_connections.take();
        let truncated = std::mem::replace(&mut state.has_skipped, !has_room);
        if has_room {
            let sandbox_id = Some(self.sandbox_id.clone());
            audit::log(&self.gate, AuditEntry { event: AuditEvent::Egress, sandbox_id, truncated, ..entry });
        }
    }
}

impl Allowance {
    fn take(&mut self) -> bool {
        let earned = self.1.elapsed().as_secs_f64() * limits::NETWORK_LOG_RATE as f64;
        let left = (self.0 + earned).min(limits::NETWORK_LOG_BURST as f64);
        if left >= 1.0 {
            *self = Self(left - 1.0, Instant::now());
        }
        left >= 1.0
    }
}

impl Default for Allowance {
    fn default() -> Self {
        Self(limits::NETWORK_LOG_BURST as f64, Instant::now())
    }
}

/// A host goes into the audit log, where long ones would push other sandboxes' entries out.
fn bounded_host(host: &str) -> String {
    text::shorten(host, limits::HOST_CHARACTERS).into_owned()
}
