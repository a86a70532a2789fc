//! What is kept for each spec, in the order of their last use.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use sandbox_core::claim::Claim;
use sandbox_core::plan::Plan;
use sandboxd_policy::MountFingerprint;
use sandboxd_protocol::spec::Spec;
use sha2::{Digest, Sha256};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::instance::decided::Decided;
use crate::instance::launched::Launched;

/// Stands for a spec, which may hold secrets and so is not kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key([u8; 32]);

/// The one that was used longest ago comes first.
#[derive(Default)]
pub struct Entries(Vec<Entry>);

pub struct Entry {
    key: Key,
    /// When its last sandbox started or ended.
    pub used_at: Instant,
    pub policy: Known,
    /// The oldest comes first. All have the same intent.
    pub sandboxes: VecDeque<Ready>,
}

#[derive(Clone)]
pub enum Known {
    Nothing,
    Decided(Arc<Decided>),
    /// Some input cannot be watched, so each start resolves it.
    Unwatchable,
}

/// Dropping it kills the sandbox, also while that is still being made.
pub struct Ready {
    pub intent: Intent,
    pub made: oneshot::Receiver<(Launched, Claim)>,
    pub maker: JoinHandle<()>,
}

/// All that tells one unused sandbox from another.
#[derive(Clone)]
pub struct Intent {
    pub plan: Arc<Plan>,
    pub fingerprint: MountFingerprint,
}

impl Key {
    pub fn of(spec: &Spec) -> Option<Self> {
        Some(Self(Sha256::digest(serde_json::to_vec(spec).ok()?).into()))
    }
}

impl Intent {
    pub fn is(&self, plan: &Arc<Plan>, fingerprint: &MountFingerprint) -> bool {
        self.fingerprint == *fingerprint && (Arc::ptr_eq(&self.plan, plan) || self.plan == *plan)
    }
}

impl Entries {
    pub fn get(&mut self, key: Key) -> Option<&mut Entry> {
        self.0.iter_mut().find(|entry| entry.key == key)
    }

    /// Adds an entry or moves it to the end, and keeps only the last `most`.
    pub fn note_use(&mut self, key: Key, most: usize) {
        let (known, used_at) = (self.0.extract_if(.., |entry| entry.key == key).next(), Instant::now());
        let entry = known.unwrap_or(Entry { key, used_at, policy: Known::Nothing, sandboxes: VecDeque::new() });
        self.0.push(Entry { used_at, ..entry });
        self.0.drain(..self.0.len().saturating_sub(most));
    }

    pub fn remove(&mut self, key: Key) {
        self.0.retain(|entry| entry.key != key);
    }

    /// It may have been made for another spec, such as one that differs only in a variable that no policy reads.
    pub fn take_sandbox(&mut self, plan: &Arc<Plan>, fingerprint: &MountFingerprint) -> Option<Ready> {
        self.0
            .iter_mut()
            .rev()
            .find_map(|entry| entry.sandboxes.pop_front_if(|ready| ready.intent.is(plan, fingerprint)))
    }

    /// Drops each policy that is `stale` or no longer holds, with its sandboxes.
    pub fn drop_stale(&mut self, stale: Option<&Arc<Decided>>) {
        let has_lapsed =
            |decided: &Arc<Decided>| stale.is_some_and(|stale| Arc::ptr_eq(decided, stale)) || !decided.holds();
        let is_stale = |entry: &&mut Entry| matches!(&entry.policy, Known::Decided(decided) if has_lapsed(decided));
        self.0
            .iter_mut()
            .filter(is_stale)
            .for_each(|entry| (entry.policy, entry.sandboxes) = (Known::Nothing, VecDeque::new()));
    }

    /// Drops the sandboxes that could not be made, as at the ceiling.
    pub fn drop_failed(&mut self) {
        for entry in &mut self.0 {
            entry.sandboxes.retain(|ready| !(ready.maker.is_finished() && ready.made.is_empty()));
        }
    }

    /// Drops the sandboxes from before the last change to the host's mounts.
    pub fn drop_unmounted(&mut self) {
        for entry in &mut self.0 {
            entry.sandboxes.retain(|ready| ready.intent.fingerprint.fits_the_mount_table());
        }
    }

    /// Drops those that have gone unused for `life`, and returns the oldest use of the rest.
    pub fn drop_expired(&mut self, life: Duration) -> Option<Instant> {
        self.0.retain(|entry| entry.used_at.elapsed() < life);
        self.0.first().map(|entry| entry.used_at)
    }
}
