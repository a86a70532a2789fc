//! Keeps work that can block, or take long, off the one thread that serves every client.

use std::time::Duration;

use sandboxd_protocol::{Error, Result};
use tokio::sync::Semaphore;

use crate::{deadline, limits};

/// For paths that a command's error output names.
pub static HINTS: Pool = Pool::new();
/// For the search for git worktrees.
pub static WORKTREES: Pool = Pool::new();
/// For git's configurations and logs.
pub static REPOSITORIES: Pool = Pool::new();
/// For checks that granted and guarded paths are still in place.
pub static PATH_CHECKS: Pool = Pool::new();
/// For whether a large copy has changes, when someone asks before it has been checked.
pub static PEEKS: Pool = Pool::new();
/// For the system's resolver and certificates.
pub static LOOKUPS: Pool = Pool::new();
/// For the caller's SSH agent, which may be waiting for a person.
pub static SIGNATURES: Pool = Pool::new();

/// Threads for one kind of work that a sandbox can cause. A hung filesystem holds a thread until it answers, so each
/// kind has only so many, and those for other work never run out.
pub struct Pool(Semaphore);

impl Pool {
    const fn new() -> Self {
        Self(Semaphore::const_new(limits::LOOKING_THREADS))
    }

    /// Waits for a thread, and runs `work` on it. The caller sets the time limit.
    pub async fn run<T: Send + 'static>(&'static self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let permit = self.0.acquire().await.map_err(|_| Error::not_found("the daemon is stopping"))?;
        run(move || Ok((work(), drop(permit)).0)).await
    }

    /// As [`Self::run`], but gives `None` if there is no result within `limit`.
    pub async fn run_within<T: Send + 'static>(
        &'static self,
        limit: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        deadline::within(limit, self.run(work)).await?.ok()
    }
}

/// Runs `work` on another thread.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(interrupted)?
}

/// As [`run`], for work that opens a sandbox's paths. It fails if that takes too long.
pub async fn open_paths<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let late = |_| Error::busy("the sandbox's paths did not open in time; a granted filesystem may be hung");
    tokio::time::timeout(limits::START_DEADLINE, run(work)).await.map_err(late)?
}

/// Runs work that only copies or encodes about `bytes` of memory: here if that is little, else on another thread.
pub async fn if_large<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    if bytes <= limits::STEP_BYTES { Ok(work()) } else { run(|| Ok(work())).await }
}

/// Runs `work` to its end, even if the request that waits for it is cancelled.
pub async fn uncancelled<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work).await.map_err(interrupted)?
}

fn interrupted(cause: tokio::task::JoinError) -> Error {
    Error::io("finish the work", std::io::Error::from(cause))
}
