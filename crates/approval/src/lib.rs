//! The command classifier, the approval gate and the audit log.
//!
//! A [`Gate`] decides each [`Call`] by its sandbox's [`Policy`], asks a person where it must, and records the outcome.
//! It runs nothing, and knows nothing of connections: its caller keeps restricted ones from answering, and makes the
//! kernel enforce [`Admitted::only_as_reader`]. Approval is a seat belt; the sandbox is the boundary.

mod audit;
mod call;
mod classify;
mod gate;
mod knowledge;
pub mod limits;
mod pattern;
mod pending;
mod policy;
mod rules;
mod shell;

use std::time::SystemTime;

pub use audit::AuditLog;
pub use call::{Action, Call, FileChange};
pub use gate::{Admitted, Gate};
pub use policy::Policy;
use sandboxd_protocol::{Error, Result};

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

/// Runs file work that may be slow away from the runtime's one thread.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|cause| Error::io("finish file work", std::io::Error::other(cause)))?
}

/// Every value behind these locks is whole between statements, so a panic elsewhere spoils none.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

fn make_private_directory(path: &std::path::Path) -> std::io::Result<()> {
    std::os::unix::fs::DirBuilderExt::mode(std::fs::DirBuilder::new().recursive(true), 0o700).create(path)
}
