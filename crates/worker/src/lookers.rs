//! Threads that look at the host's files on a sandbox's account. One that a hung filesystem holds is lost until that
//! answers, so each kind of look has only so many, and the threads for other work never run out.

use sandboxd_protocol::{Error, Result};
use tokio::sync::Semaphore;

use super::blocking;
use crate::limits;

pub static HINTS: Lookers = Lookers::new();
pub static WORKTREES: Lookers = Lookers::new();
pub static GRANTS: Lookers = Lookers::new();

pub struct Lookers(Semaphore);

impl Lookers {
    const fn new() -> Self {
        Self(Semaphore::const_new(limits::LOOKING_THREADS))
    }

    /// Waits for a thread, and runs `look` on it. The caller sets the time limit.
    pub async fn run<T: Send + 'static>(&'static self, look: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let permit = self.0.acquire().await.map_err(|_| Error::not_found("the daemon is stopping"))?;
        blocking(move || Ok((look(), drop(permit)).0)).await
    }
}
