//! Holds a running sandbox's caches and named home, and adds what it wrote to the caches when it ends.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

use sandboxd_policy::{CacheWrites, Policy};
use sandboxd_protocol::Result;
use sandboxd_storage::caches::Caches;
use sandboxd_storage::homes::Home;

use super::handles::Handles;
use super::init::Init;
use crate::{blocking, cache_users, deadline, limits};

/// The lock is held while the caches are added to, so that whoever ends the sandbox next waits for that.
pub struct Stored(tokio::sync::Mutex<Option<Held>>);

struct Held {
    caches: Option<Arc<Caches>>,
    writes: Option<Arc<CacheWrites>>,
    _home: Option<Home>,
}

impl Stored {
    /// Opens the named home, and adds its descriptor to the policy's.
    pub async fn open(policy: &mut Policy) -> Result<Self> {
        let mut held = Held { caches: policy.caches.take(), writes: policy.cache_writes.take(), _home: None };
        if let Some(named) = policy.named_home.clone() {
            let plan = policy.plan.clone();
            let (home, index, source) = blocking::run(move || named.open(&plan)).await?;
            policy.sources.insert(index, source.into());
            held._home = Some(home);
        }
        Ok(Self(tokio::sync::Mutex::new(Some(held))))
    }

    /// Keeps mount points and links that were made after the start out of the caches.
    pub async fn skip(&self, paths: &[PathBuf]) {
        if let Some(Held { writes: Some(writes), .. }) = &mut *self.0.lock().await {
            paths.iter().for_each(|path| Arc::make_mut(writes).skip(path));
        }
    }

    /// Whether what it writes to its caches will be kept.
    pub async fn keeps_caches(&self) -> bool {
        self.0.lock().await.as_ref().is_some_and(|held| held.writes.is_some())
    }

    pub async fn keep_no_caches(&self) {
        self.0.lock().await.iter_mut().for_each(|held| held.writes = None);
    }

    /// For a sandbox that is ending. The error says why its caches were not kept.
    pub async fn close(&self, init: &Init, handles: &Handles) -> Result<()> {
        let mut held = self.0.lock().await;
        let Some((Held { caches, writes: Some(writes), .. }, mounts)) = held.take().zip(handles.get()) else {
            return Ok(());
        };
        if writes.is_empty(mounts.scratch.as_fd()) {
            return Ok(());
        }
        // Old caches make way for new ones only if no sandbox has them.
        deadline::within(limits::ANSWER_DEADLINE, init.process.end()).await;
        drop(caches);
        let _alone = cache_users::exclude_background().await;
        blocking::run(move || writes.keep(mounts.scratch.as_fd())).await
    }
}
