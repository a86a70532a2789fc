//! Passes what a sandbox's proxy reports on to results, subscribers and the audit log, within bounds.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use sandboxd_approval::Gate;
use sandboxd_egress::Learned;
use sandboxd_egress::messages::Connection;
use sandboxd_protocol::approval::{AuditEntry, AuditEvent, Decision};
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::network::LearnedHosts;
use sandboxd_protocol::processes::{Denial, DenialKind};
use sandboxd_protocol::text;
use tokio::time::Instant;

use crate::events::Events;
use crate::{audit, limits};

pub struct NetworkLog {
    sandbox_id: String,
    gate: Arc<Gate>,
    events: Events,
    state: Mutex<State>,
}

struct State {
    refusals: u64,
    /// The latest denials that differ, each with the count of refusals at its last time.
    recent: VecDeque<(u64, Denial)>,
    learned: Learned,
    /// How many entries may still go to the audit log, and as of when.
    allowance: (f64, Instant),
    has_skipped: bool,
}

impl NetworkLog {
    pub fn new(sandbox_id: String, gate: Arc<Gate>, events: Events) -> Self {
        let (recent, learned, allowance) =
            (VecDeque::new(), Learned::default(), (limits::NETWORK_LOG_BURST as f64, Instant::now()));
        Self {
            sandbox_id,
            gate,
            events,
            state: Mutex::new(State { refusals: 0, recent, learned, allowance, has_skipped: false }),
        }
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

    /// The first entry after some were skipped is marked `truncated`.
    fn log(&self, entry: AuditEntry) {
        let mut state = self.state.lock();
        let (left, since) = state.allowance;
        let left = (left + since.elapsed().as_secs_f64() * limits::NETWORK_LOG_RATE as f64)
            .min(limits::NETWORK_LOG_BURST as f64);
        let truncated = std::mem::replace(&mut state.has_skipped, left < 1.0);
        if left >= 1.0 {
            state.allowance = (left - 1.0, Instant::now());
            let sandbox_id = Some(self.sandbox_id.clone());
            audit::log(&self.gate, AuditEntry { event: AuditEvent::Egress, sandbox_id, truncated, ..entry });
        }
    }
}

/// A host goes into the audit log, where long ones would push other sandboxes' entries out.
fn bounded_host(host: &str) -> String {
    text::shorten(host, limits::HOST_CHARACTERS).into_owned()
}
