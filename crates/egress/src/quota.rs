//! Counts a sandbox's connections or listeners against their limit.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Quota {
    free: Arc<Semaphore>,
    limit: usize,
}

/// One connection or listener. Dropping it gives it back.
pub type Slot = OwnedSemaphorePermit;

impl Quota {
    pub fn new(limit: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(limit)), limit }
    }

    /// The error is the limit.
    pub fn take(&self) -> Result<Slot, usize> {
        self.free.clone().try_acquire_owned().map_err(|_| self.limit)
    }
}
