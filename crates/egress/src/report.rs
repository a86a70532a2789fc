//! What the proxy tells the worker unasked: denials, finished connections, and the hosts that were learned.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandboxd_protocol::processes::Denial;

use crate::host::Target;
use crate::limits::MAX_DENIALS_A_SECOND;
use crate::messages::{Connection, FromProxy, WorkerLink};

pub struct Reporter {
    worker: Arc<WorkerLink>,
    /// The denials of the last second. One lookup is several queries, and programs retry.
    recent: Mutex<Vec<(Instant, Denial)>>,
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

    /// Lets the next command hear of a denial that the last one had too.
    pub fn forget_denials(&self) {
        *self.recent.lock() = Vec::new();
    }

    pub fn ended(&self, connection: Connection) {
        self.worker.notify(FromProxy::Ended(connection));
    }

    pub fn learn(&self, target: &Target) {
        self.worker.notify(FromProxy::Learned(target.to_string()));
    }
}
