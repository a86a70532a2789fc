//! What is known of a running sandbox's room on disk, where that has to be measured.

use std::sync::atomic::{AtomicBool, Ordering};

use sandboxd_policy::Policy;

pub struct Meter {
    pub limit: u64,
    pub named_home: Option<String>,
    /// The bytes that were last measured. It is held while they are measured again.
    pub last: tokio::sync::Mutex<Option<u64>>,
    pub is_over: AtomicBool,
}

impl Meter {
    /// `None` without a limit, or if all that the sandbox stores is on a filesystem of that size.
    pub(super) fn of(policy: &Policy) -> Option<Self> {
        let named_home = policy.profile.get(|file| file.filesystem.named_home.clone());
        let has_open_system = policy.plan.system.as_ref().is_some_and(|system| system.disk.is_none());
        let limit = policy.disk.filter(|_| has_open_system || policy.plan.has_copy() || named_home.is_some())?;
        Some(Self { limit, named_home, last: Default::default(), is_over: false.into() })
    }

    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }
}
