//! What the engine tells its owner: denials, finished connections, and the hosts that were learned.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandboxd_protocol::network::LearnedHosts;
use sandboxd_protocol::processes::{Denial, DenialKind};

use crate::host::Target;
use crate::limits::{MAX_DENIALS_A_SECOND, MAX_LEARNED};

/// A connection out of the sandbox that has ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Connection {
    /// `HOST:PORT`.
    pub target: String,
    /// Bytes that left the sandbox. A fetch counts its path here, and the body that it kept as received.
    pub sent: u64,
    pub received: u64,
    pub duration: Duration,
}

pub struct Reporter {
    on_denial: Box<dyn Fn(Denial) + Send + Sync>,
    on_connection: Box<dyn Fn(Connection) + Send + Sync>,
    /// The denials of the last second. One lookup is several queries, and programs retry.
    recent: Mutex<Vec<(Instant, Denial)>>,
    learned: Mutex<BTreeSet<String>>,
}

pub fn denial(target: impl Display, hint: String) -> Denial {
    Denial { kind: DenialKind::Network, target: target.to_string(), hint }
}

impl Reporter {
    pub fn new(
        on_denial: Box<dyn Fn(Denial) + Send + Sync>,
        on_connection: Box<dyn Fn(Connection) + Send + Sync>,
    ) -> Self {
        Self { on_denial, on_connection, recent: Mutex::default(), learned: Mutex::default() }
    }

    pub fn deny(&self, denial: Denial) {
        let now = Instant::now();
        let mut recent = self.recent.lock();
        recent.retain(|(at, _)| now - *at < Duration::from_secs(1));
        if recent.len() < MAX_DENIALS_A_SECOND && recent.iter().all(|(_, seen)| *seen != denial) {
            recent.push((now, denial.clone()));
            drop(recent);
            (self.on_denial)(denial);
        }
    }

    /// Lets the next command hear of a denial that the last one had too.
    pub fn forget_denials(&self) {
        *self.recent.lock() = Vec::new();
    }

    pub fn ended(&self, connection: Connection) {
        (self.on_connection)(connection);
    }

    pub fn learn(&self, target: &Target) {
        let mut learned = self.learned.lock();
        if learned.len() < MAX_LEARNED {
            learned.insert(target.entry());
        }
    }

    pub fn learned(&self) -> LearnedHosts {
        let allow: Vec<String> = self.learned.lock().iter().cloned().collect();
        // An entry has no character that TOML would need escaped.
        let lines: String = allow.iter().map(|entry| format!("  \"{entry}\",\n")).collect();
        let profile = if allow.is_empty() { String::new() } else { format!("[network]\nallow = [\n{lines}]\n") };
        LearnedHosts { allow, profile }
    }
}
