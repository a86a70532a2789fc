//! Every bound on what a sandbox can make the engine hold, and the counting of descriptors against them.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

/// Entries of `allow`, `deny` and `hosts` together. Every lookup scans them.
pub const MAX_RULES: usize = 4096;
/// Pairs of address and port in `allow`. Each is a listener that is made before the first command.
pub const MAX_ADDRESS_ENTRIES: usize = 256;
/// Relayed connections and fetches of one sandbox. Twice what a package manager or a load test is likely to open.
pub const MAX_CONNECTIONS: usize = 1024;
/// Listeners inside one sandbox, and so its names too. The name that was used longest ago makes room.
pub const MAX_LISTENERS: usize = 1024;
/// Published ports of one sandbox.
pub const MAX_PUBLISHED: usize = 128;
/// Entries that `learn` remembers: half of what a profile may hold.
pub const MAX_LEARNED: usize = MAX_RULES / 2;
/// Connections to the resolver of one sandbox. Clients use TCP only when told to.
pub const MAX_DNS_CONNECTIONS: usize = 16;
/// Calls of `getaddrinfo` for one sandbox, and for all. Each holds a thread and cannot be cancelled.
pub const MAX_LOOKUPS: usize = 8;
pub const MAX_LOOKUPS_IN_ALL: usize = 128;
/// A ClientHello or the head of a request, which is held back until it is whole. Servers take no more.
pub const MAX_HEAD: usize = 64 * 1024;
/// Different denials of one sandbox in a second. A port scan must not fill the audit log.
pub const MAX_DENIALS_A_SECOND: usize = 64;

/// For the rest of a ClientHello, of a request's head or of a DNS query over TCP.
pub const HEAD_TIME: Duration = Duration::from_secs(30);
/// For the lookup, the proxy and the connection together.
pub const DIAL_TIME: Duration = Duration::from_secs(30);

/// What each sandbox may hold even when the others have used up the pool.
const RESERVE: usize = 16;
/// The size of each pool where descriptors are plentiful: eight sandboxes at their limit.
const MAX_POOL: usize = 8192;

/// A connection holds up to six descriptors, when both directions are stalled on a pipe.
static CONNECTIONS: LazyLock<Pool> = LazyLock::new(|| Pool::one_in(8));
static LISTENERS: LazyLock<Pool> = LazyLock::new(|| Pool::one_in(8));

/// One sandbox's share of a pool.
pub struct Quota {
    used: AtomicUsize,
    limit: usize,
    pool: &'static Pool,
}

/// One connection or listener. Dropping it gives it back.
pub struct Slot(Arc<Quota>);

/// What all the sandboxes of this process hold together.
struct Pool {
    used: AtomicUsize,
    limit: usize,
}

impl Quota {
    pub fn of_connections() -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), limit: MAX_CONNECTIONS, pool: &CONNECTIONS })
    }

    pub fn of_listeners() -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), limit: MAX_LISTENERS, pool: &LISTENERS })
    }

    /// The error says whose limit was reached, as in "the sandbox has 1024".
    pub fn take(self: &Arc<Self>) -> Result<Slot, String> {
        let mine = self.used.fetch_add(1, Ordering::Relaxed);
        let everyones = self.pool.used.fetch_add(1, Ordering::Relaxed);
        let slot = Slot(self.clone());
        if mine >= self.limit {
            Err(format!("the sandbox has {}", self.limit))
        } else if mine >= RESERVE && everyones >= self.pool.limit {
            Err(format!("this user's sandboxes have {}", self.pool.limit))
        } else {
            Ok(slot)
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, Ordering::Relaxed);
        self.0.pool.used.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Pool {
    /// A pool with a slot for every `descriptors` that the process may open.
    fn one_in(descriptors: u64) -> Self {
        let share = getrlimit(Resource::Nofile).current.and_then(|limit| usize::try_from(limit / descriptors).ok());
        Self { used: AtomicUsize::new(0), limit: share.unwrap_or(MAX_POOL).min(MAX_POOL) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_keeps_its_reserve_when_others_have_emptied_the_pool() {
        static POOL: Pool = Pool { used: AtomicUsize::new(0), limit: 150 };
        let fill = || {
            let quota = Arc::new(Quota { used: AtomicUsize::new(0), limit: 100, pool: &POOL });
            std::iter::from_fn(|| quota.take().ok()).collect::<Vec<_>>()
        };
        let held = [fill(), fill(), fill()];
        assert_eq!(held.each_ref().map(Vec::len), [100, 50, RESERVE]);
        drop(held);
        assert_eq!(fill().len(), 100);
    }
}
