//! Resolving a policy in the background holds its workspace's caches for a moment. Work that asks whether a sandbox
//! uses those caches takes turns with it here, so as not to mistake it for one.

use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::{deadline, limits};

static TURN: RwLock<()> = RwLock::const_new(());

/// For work that asks whether caches are in use. It does not wait long for a filesystem that is hung.
pub async fn exclude_background() -> Option<RwLockReadGuard<'static, ()>> {
    deadline::within(limits::LOOK_DEADLINE, TURN.read()).await
}

/// For the background. `None` if it is not its turn soon.
pub async fn enter_background() -> Option<RwLockWriteGuard<'static, ()>> {
    deadline::within(limits::READY_DELAY, TURN.write()).await
}
