//! Runs slow work on a thread of its own, so that it does not hold up the sandbox's other terminals.

use std::sync::{Arc, Mutex};

use tokio::sync::{Semaphore, oneshot};

use crate::limits;

static ROOM: Semaphore = Semaphore::const_new(limits::THREADS);

/// `None` if `work` panics. A thread counts against the sandbox's limit on processes, so at that limit the work runs
/// here instead. No thread is kept, since an idle terminal is to cost nothing.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (permit, (sender, result)) = (ROOM.acquire().await.ok()?, oneshot::channel());
    let job = Arc::new(Mutex::new(Some(move || drop((sender.send(work()), permit)))));
    let run_once = move || job.lock().ok().and_then(|mut job| job.take()).into_iter().for_each(|job| job());
    if std::thread::Builder::new().spawn(run_once.clone()).is_err() {
        run_once();
    } else {
        drop(run_once);
    }
    result.await.ok()
}
