//! A time limit that does not run out while the worker itself is stalled.

use std::time::Duration;

const TICK: Duration = Duration::from_millis(10);

/// Waits for `work`, or returns `None` after `limit`.
///
/// The time is counted in short sleeps, so a stall of the whole worker costs one tick. With a plain timeout, work that
/// had no chance to run would be given up as hung.
pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let run_out = async {
        for _ in 0..limit.as_nanos().div_ceil(TICK.as_nanos()) {
            tokio::time::sleep(TICK).await;
        }
    };
    tokio::select! {
        biased;
        done = work => Some(done),
        () = run_out => None,
    }
}
