//! How long the supervisor waits. What callers can make it hold is in `sandbox_core::limits`.

use std::time::Duration;

/// How soon to try again to remove a cgroup, accept a connection or take a lock.
pub const RETRY: Duration = Duration::from_millis(10);
