//! What the proxy tells the worker unasked: denials, finished connections, and the hosts that were learned.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandboxd_protocol::processes::Denial;

use crate::host::Target;
use crate::limits::MAX_DENIALS_A_SECOND;
use crate::messages::{Connection, FromProxy, WorkerLink};
use crate::refusal::Failure;

pub struct Reporter {
    worker: Arc<WorkerLink>,
    /// The denials of the last second. One lookup is several queries, and programs retry.
    recent: Mutex<Vec<(Instant, Denial)>>,
}

/// Counts a connection's bytes, and reports them however it ends.
pub struct Tally {
    pub sent: AtomicU64,
    pub received: AtomicU64,
    worker: Arc<WorkerLink>,
    target: String,
    started: Instant,
}

impl Reporter {
    pub fn new(worker: Arc<WorkerLink>) -> Self {
        Self { worker, recent: Mutex::default() }
    }

    pub fn deny(&self, denial: Denial) {
        let now = Instant::now();
        let mut recent = self.recent.lock();
        recent.retain(|(at, _)| now - *at < Duration::from_secs(1));
        if recent.len() < MAX_DENIALS_A_SECOND && recent.iter().all(|(_, seen)| *seen != denial) {
            recent.push((now, denial.clone()));
            self.worker.notify(FromProxy::Denied { target: denial.target, hint: denial.hint });
        }
    }

    /// A host that is down is no denial.
    pub fn fail(&self, failure: Failure) {
        if let Failure::Refused(refusal) = failure {
            self.deny(refusal);
        }
    }

    /// Lets the next command hear of a denial that the last one had too.
    pub fn forget_denials(&self) {
        *self.recent.lock() = Vec::new();
    }

    pub fn learn(&self, target: &Target) {
        self.worker.notify(FromProxy::Learned(target.to_string()));
    }
}

impl Tally {
    pub fn start(reporter: &Reporter, target: &Target) -> Self {
        let (worker, target) = (reporter.worker.clone(), target.to_string());
        Self { sent: AtomicU64::new(0), received: AtomicU64::new(0), worker, target, started: Instant::now() }
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.worker.notify(FromProxy::Ended(Connection {
            target: std::mem::take(&mut self.target),
            sent: *self.sent.get_mut(),
            received: *self.received.get_mut(),
            duration: self.started.elapsed(),
        }));
    }
}
