//! Checks that the host paths which a sandbox was given, or is kept from, are still the files that they were.
//!
//! The kernel's caches usually tell. When they do not, another thread looks, and is not waited for past a deadline.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use sandboxd_policy::{GrantedFile, Guard};
use sandboxd_protocol::{Error, Result};

use super::warnings::Warnings;
use crate::{blocking, limits};

/// It holds only what has not been reported yet.
pub struct PathChecks {
    workspace: PathBuf,
    granted: Mutex<Vec<GrantedFile>>,
    guards: Mutex<Vec<Guard>>,
    has_lost_a_grant: AtomicBool,
}

impl PathChecks {
    pub fn new(workspace: PathBuf, granted: Vec<GrantedFile>, guards: Vec<Guard>) -> Self {
        Self { workspace, granted: Mutex::new(granted), guards: Mutex::new(guards), has_lost_a_grant: false.into() }
    }

    /// For new mounts, which take the place of all that was at the paths that are `replaced`.
    pub fn replace(&self, replaced: impl Fn(&Path) -> bool, granted: &[GrantedFile], guards: &[Guard]) {
        let (mut all_granted, mut all_guards) = (self.granted.lock(), self.guards.lock());
        all_granted.retain(|file| !replaced(&file.path));
        all_granted.extend_from_slice(granted);
        all_guards.retain(|guard| !replaced(guard.subject()));
        all_guards.extend_from_slice(guards);
    }

    /// Fails if the workspace is no longer at its path, and warns of any other grant that is not.
    pub async fn check_grants(&self, warnings: &Warnings) -> Result<()> {
        let replaced = failing(&self.granted, GrantedFile::is_surely_in_place, GrantedFile::is_replaced).await;
        if replaced.iter().any(|file| file.path == self.workspace) {
            return Err(Error::conflict(format!(
                "the workspace {} was moved, removed or replaced on the host, and this sandbox still has the old \
                directory; put that back, or create another sandbox",
                self.workspace.display()
            )));
        }
        for file in self.granted.lock().extract_if(.., |file| replaced.contains(file)) {
            self.has_lost_a_grant.store(true, Ordering::Relaxed);
            warnings.add(format!(
                "{} was moved, removed or replaced on the host, and this sandbox still has the old one; \
                create another sandbox",
                file.path.display()
            ));
        }
        Ok(())
    }

    /// Whether every grant is still the file that is at its path.
    pub async fn has_all_grants(&self, warnings: &Warnings) -> bool {
        self.check_grants(warnings).await.is_ok() && !self.has_lost_a_grant.load(Ordering::Relaxed)
    }

    /// A warning for each guard that has lapsed since the last check.
    pub async fn check_guards(&self) -> Vec<String> {
        let lapsed = failing(&self.guards, Guard::surely_holds, Guard::has_lapsed).await;
        self.guards.lock().extract_if(.., |guard| lapsed.contains(guard)).map(|guard| guard.warning()).collect()
    }
}

/// Those of `items` that fail. `surely_passes` never blocks, and `fails` may.
async fn failing<T: Clone + Send + 'static>(
    items: &Mutex<Vec<T>>,
    surely_passes: fn(&T) -> bool,
    fails: fn(&T) -> bool,
) -> Vec<T> {
    let mut in_doubt: Vec<T> = items.lock().iter().filter(|item| !surely_passes(item)).cloned().collect();
    if in_doubt.is_empty() {
        return in_doubt;
    }
    let check = move || {
        in_doubt.retain(fails);
        in_doubt
    };
    blocking::PATH_CHECKS.run_within(limits::LOOK_DEADLINE, check).await.unwrap_or_default()
}
