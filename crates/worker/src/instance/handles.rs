//! The descriptors through which the worker reaches into a sandbox's mounts.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::task::JoinHandle;

/// They keep the sandbox's private files in memory, so they are let go when it ends.
pub struct Handles(Mutex<Option<Arc<Mounts>>>);

pub struct Mounts {
    /// [`sandbox_core::plan::Handle::Scratch`].
    pub scratch: OwnedFd,
    /// [`sandbox_core::plan::Handle::MountNamespace`].
    pub namespace: Option<OwnedFd>,
    /// [`sandbox_core::plan::Handle::Disk`].
    pub disk: Option<OwnedFd>,
}

impl Handles {
    pub fn new(mounts: Mounts) -> Self {
        Self(Mutex::new(Some(Arc::new(mounts))))
    }

    pub fn get(&self) -> Option<Arc<Mounts>> {
        self.0.lock().clone()
    }

    /// Closing the last descriptor of a tmpfs frees all of its files, which can take seconds.
    pub fn release(&self) -> Option<JoinHandle<()>> {
        let (mounts, runtime) = self.0.lock().take().zip(tokio::runtime::Handle::try_current().ok())?;
        Some(runtime.spawn_blocking(move || drop(mounts)))
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        self.release();
    }
}
