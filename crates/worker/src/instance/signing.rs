//! Tells a user who signs commits, once for each sandbox, that those made inside are not signed.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use sandboxd_policy::git::CommitLog;

use crate::{blocking, limits};

/// It is empty if there is nothing to say, or it has been said.
pub struct Signing(Arc<Mutex<Option<CommitLog>>>);

impl Signing {
    /// `layers` holds a copy's changes.
    pub async fn new(log: Option<CommitLog>, workspace: PathBuf, layers: Option<Arc<OwnedFd>>) -> Self {
        let log = match (log, layers) {
            (Some(log), Some(layers)) => {
                blocking::REPOSITORIES.run_within(limits::LOOK_DEADLINE, move || log.in_copy(&workspace, layers)).await
            }
            (log, _) => log,
        };
        Self(Arc::new(Mutex::new(log)))
    }

    pub async fn check(&self) -> Option<String> {
        let (mut log, slot) = (self.0.lock().take()?, self.0.clone());
        let check = move || {
            let warning = log.check();
            *slot.lock() = warning.is_none().then_some(log);
            warning
        };
        blocking::REPOSITORIES.run_within(limits::LOOK_DEADLINE, check).await?
    }
}
