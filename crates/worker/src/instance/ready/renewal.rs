//! Decides when the next sandbox of a spec is made: at once while starts follow each other closely, and otherwise when
//! that slows nobody.

use std::sync::Arc;

use sandboxd_policy::host_mounts;
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{Error, Result};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::entries::{Key, Known};
use super::pool::{Launch, Pool, Recipe, Start};
use crate::{cache_users, deadline, limits};

/// Goes with one start. Dropping it says that its command has ended, or that it has none.
pub struct Renewal {
    order: Order,
    /// Set if the next start of this spec is likely to come soon, with how many sandboxes to have for it.
    recipe: Option<(Recipe, usize)>,
    /// Whether the next start of any spec is likely to come at once.
    is_spare_urgent: bool,
    _running: Option<oneshot::Sender<()>>,
}

#[derive(Clone)]
struct Order {
    pool: Arc<Pool>,
    spec: Arc<Spec>,
    /// `None` if such a sandbox is never made ahead.
    key: Option<Key>,
}

impl Renewal {
    /// What a sandbox of this spec starts from.
    pub async fn take(pool: &Arc<Pool>, spec: &Arc<Spec>, launch: Launch) -> Result<(Start, Self)> {
        let key = Key::of(spec).ok_or_else(|| Error::invalid("the spec cannot be written as JSON"))?;
        let is_recent = |at: Instant| at.elapsed() < limits::READY_DELAY;
        let count = pool.entries.lock().get(key).and_then(|entry| match is_recent(entry.used_at) {
            true => Some(limits::READY_IN_A_BURST),
            false => entry.sandboxes.is_empty().then_some(1),
        });
        let (order, is_spare_urgent) =
            (Order { pool: pool.clone(), spec: spec.clone(), key: None }, pool.note_use().is_some_and(is_recent));
        let mut renewal = Self { order, recipe: None, is_spare_urgent, _running: None };
        let start = pool.start(key, spec, launch).await?;
        renewal.order.key = start.policy.fingerprint.is_some().then_some(key);
        renewal.recipe = count
            .filter(|_| launch == Launch::AtOnce)
            .and_then(|count| Some((Recipe::new(&start.policy, start.decided.clone())?, count)));
        Ok((start, renewal))
    }

    /// For a sandbox of which only the launcher is made ahead. Such starts come in bursts.
    pub fn of_a_launcher(pool: &Arc<Pool>, spec: Arc<Spec>) -> Self {
        pool.note_use();
        Self {
            order: Order { pool: pool.clone(), spec, key: None },
            recipe: None,
            is_spare_urgent: true,
            _running: None,
        }
    }

    /// With the values of its secrets.
    pub fn spec(&self) -> &Arc<Spec> {
        &self.order.spec
    }

    /// For a sandbox that could not be launched as its policy said, and so neither could the next.
    pub fn only_a_launcher(&mut self) {
        self.order.key = None;
    }

    /// For a sandbox that has been launched.
    pub fn begin(&mut self) {
        let (order, recipe, is_spare_urgent) = (self.order.clone(), self.recipe.take(), self.is_spare_urgent);
        if order.pool.size == 0 {
            return;
        }
        let (running, mut ended) = oneshot::channel();
        self._running = Some(running);
        order.note_use();
        tokio::spawn(async move {
            match order.key.zip(recipe) {
                Some((key, (recipe, count))) => _ = order.pool.make_sandboxes(key, recipe, count.min(order.pool.size)),
                None if is_spare_urgent => order.pool.launchers.order_spare(),
                None => {}
            }
            if deadline::within(limits::LONG_READY_DELAY, &mut ended).await.is_none() {
                order.fill().await;
                let _ = ended.await;
            }
            // The command may have changed what the policy depends on, as by adding to a cache.
            order.fill_when_quiet().await;
        });
    }
}

impl Drop for Renewal {
    fn drop(&mut self) {
        if self.order.pool.size == 0 {
            self.order.pool.launchers.drop_spare();
        }
    }
}

impl Order {
    fn note_use(&self) {
        self.pool.note_use();
        self.key.into_iter().for_each(|key| self.pool.entries.lock().note_use(key, self.pool.size));
    }

    /// For a sandbox that has ended. While others come and go, each with a spec of its own, one that is made ahead would
    /// only slow them down, and would be pushed out unused.
    async fn fill_when_quiet(&self) {
        self.note_use();
        let used_at = || self.pool.entries.lock().get(self.key?).map(|entry| entry.used_at);
        let (mounts, ended_at) = (host_mounts::changes(), used_at());
        let give_up_at = Instant::now() + limits::LONG_READY_DELAY;
        while let Some(last) = self.pool.last_use().filter(|last| last.elapsed() < limits::READY_DELAY) {
            tokio::time::sleep_until(last + limits::READY_DELAY).await;
            // A later sandbox sees to it, or the entry has gone.
            if used_at() != ended_at || (self.key.is_none() && self.pool.last_use() != Some(last)) {
                return;
            }
            // The spec may hold secrets, and its entry has lasted.
            if Instant::now() > give_up_at {
                break;
            }
        }
        if let Some(key) = self.key {
            self.pool.entries.lock().get(key).into_iter().for_each(|entry| entry.sandboxes.truncate(1));
        }
        // A path that was just unmounted must not be looked up, which could mount it again.
        if mounts == host_mounts::changes() {
            self.fill().await;
        }
    }

    /// Sees that there is a spare launcher, and that the spec's entry has a policy and a sandbox.
    async fn fill(&self) {
        self.pool.launchers.order_spare();
        if let Some(key) = self.key
            && let Some(recipe) = self.recipe(key).await
        {
            self.pool.make_sandboxes(key, recipe, 1);
        }
    }

    /// `None` if nothing is to be made.
    async fn recipe(&self, key: Key) -> Option<Recipe> {
        let look =
            || self.pool.entries.lock().get(key).map(|entry| (entry.policy.clone(), !entry.sandboxes.is_empty()));
        let is_due = |found: &(Known, bool)| matches!(found, (Known::Nothing, _) | (Known::Unwatchable, false));
        self.pool.entries.lock().drop_stale(None);
        self.pool.entries.lock().drop_failed();
        match look()? {
            found if is_due(&found) => {}
            (Known::Decided(decided), false) => return Recipe::new(decided.decision.policy(), Some(decided.clone())),
            _ => return None,
        }
        let _turn = cache_users::enter_background().await?;
        // Another may have had its turn for the same spec.
        look().filter(is_due)?;
        // What could not be watched before may be now.
        match self.pool.resolve_and_watch(key, self.spec.clone()).await {
            Ok((policy, decided)) => Recipe::new(&policy, decided),
            Err(_) => {
                self.pool.entries.lock().remove(key);
                None
            }
        }
    }
}
