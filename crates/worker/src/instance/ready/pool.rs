//! Gives a start its policy and a ready sandbox, makes those, and drops what is stale or old.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sandbox_core::control::Settings;
use sandboxd_policy::{Context, Mapping, Policy, host_mounts};
use sandboxd_protocol::Result;
use sandboxd_protocol::spec::{NetworkMode, Spec};
use tokio::io::Interest;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::entries::{Entries, Intent, Key, Known, Ready};
use crate::instance::decided::Decided;
use crate::instance::inotify::Inotify;
use crate::instance::launched::Launched;
use crate::instance::launchers::Launchers;
use crate::instance::system_dir::SystemDir;
use crate::instance::worktrees;
use crate::{blocking, deadline, limits};

pub struct Pool {
    pub(super) launchers: Arc<Launchers>,
    inotify: Arc<Inotify>,
    context: Arc<Context>,
    /// The most entries, and how long one lasts after its last use.
    pub(super) size: usize,
    life: Duration,
    pub(super) entries: Mutex<Entries>,
    /// When a sandbox last started or ended. It is set for as long as [`Self::sweep`] runs.
    last_use: Mutex<Option<Instant>>,
}

/// When a sandbox is launched, from the moment that its policy is known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Launch {
    AtOnce,
    /// As after a person's answer. What is ready now may be stale by then.
    Later,
}

/// What a new sandbox starts from.
pub struct Start {
    /// It may lack its `sources` if the sandbox is `launched`.
    pub policy: Policy,
    /// Set if the policy's inputs are watched.
    pub(in crate::instance) decided: Option<Arc<Decided>>,
    pub(in crate::instance) launched: Option<Launched>,
}

/// What it takes to make a ready sandbox.
pub(super) struct Recipe {
    intent: Intent,
    decided: Option<Arc<Decided>>,
    /// If they are at hand. Otherwise `decided` opens them.
    sources: Option<Vec<Arc<OwnedFd>>>,
}

impl From<Policy> for Start {
    fn from(policy: Policy) -> Self {
        Self { policy, decided: None, launched: None }
    }
}

impl Start {
    /// Whether it comes with a ready sandbox, so that its plan cannot change any more.
    pub fn is_launched(&self) -> bool {
        self.launched.is_some()
    }

    /// Takes the directory that a ready sandbox has for its system.
    pub fn take_system_dir(&mut self) -> Option<Arc<SystemDir>> {
        self.launched.as_mut()?.system_dir.take()
    }
}

impl Recipe {
    /// `None` for a sandbox of a kind that is never made ahead.
    pub fn new(policy: &Policy, decided: Option<Arc<Decided>>) -> Option<Self> {
        let intent = Intent { plan: policy.plan.clone(), fingerprint: policy.fingerprint.clone()? };
        let sources = (decided.is_none() || !policy.sources.is_empty()).then(|| policy.sources.clone());
        Some(Self { intent, decided, sources })
    }
}

impl Pool {
    pub(in crate::instance) fn new(
        settings: &Settings,
        launchers: Arc<Launchers>,
        inotify: Arc<Inotify>,
        context: Arc<Context>,
    ) -> Arc<Self> {
        let (size, life, (entries, last_use)) = (settings.ready_sandboxes, settings.ready_for, Default::default());
        Arc::new(Self { launchers, inotify, context, size, life, entries, last_use })
    }

    /// The policy that a spec has now, and a ready sandbox with that policy if there is one.
    pub(super) async fn start(self: &Arc<Self>, key: Key, spec: &Arc<Spec>, launch: Launch) -> Result<Start> {
        if launch == Launch::Later {
            return Ok(self.resolve(spec.clone()).await?.into());
        }
        let known = self.entries.lock().get(key).map(|entry| entry.policy.clone());
        let decided = if let Some(Known::Decided(decided)) = &known { Some(decided) } else { None };
        if let Some(decided) = decided
            && let Some(start) = self.apply(decided, spec).await
        {
            return Ok(start);
        }
        self.entries.lock().drop_stale(decided);
        if spec.network.mode != Some(NetworkMode::Host) {
            // It gets ready meanwhile.
            self.launchers.order_spare();
        }
        let (policy, decided) = match known {
            // Watching takes time, which a spec that may never come again does not repay.
            None | Some(Known::Unwatchable) => (self.resolve(spec.clone()).await?, None),
            Some(Known::Nothing | Known::Decided(_)) => self.resolve_and_watch(key, spec.clone()).await?,
        };
        Ok(Start { launched: self.take_sandbox(&policy).await, policy, decided })
    }

    /// `None` if the decision no longer holds.
    async fn apply(&self, decided: &Arc<Decided>, spec: &Spec) -> Option<Start> {
        let mut policy = decided.decision.apply(spec, &self.context).filter(|_| decided.holds())?;
        let launched = self.take_sandbox(&policy).await;
        if launched.is_none() {
            policy.sources = decided.decision.open_sources()?;
        }
        Some(Start { policy, decided: Some(decided.clone()), launched })
    }

    async fn take_sandbox(&self, policy: &Policy) -> Option<Launched> {
        let ready = self.entries.lock().take_sandbox(&policy.plan, policy.fingerprint.as_ref()?)?;
        // If it has failed, either the cause has passed or a new launcher will name it.
        let (launched, claim) = deadline::within(limits::LOOK_DEADLINE, ready.made).await?.ok()?;
        (claim.win() && !launched.init.is_ending()).then_some(launched)
    }

    async fn resolve(&self, spec: Arc<Spec>) -> Result<Policy> {
        let context = self.context.clone();
        blocking::open_paths(move || Policy::new(&spec, BTreeSet::new(), &context, Mapping::Try)).await
    }

    /// The entry keeps the policy, if all its inputs can be watched.
    pub(super) async fn resolve_and_watch(
        self: &Arc<Self>,
        key: Key,
        spec: Arc<Spec>,
    ) -> Result<(Policy, Option<Arc<Decided>>)> {
        let (context, inotify) = (self.context.clone(), self.inotify.clone());
        let (policy, decided) = blocking::open_paths(move || Decided::resolve(&spec, &context, &inotify)).await?;
        if let Some(entry) = self.entries.lock().get(key) {
            entry.policy = decided.clone().map_or(Known::Unwatchable, Known::Decided);
        }
        if let Some(decided) = &decided {
            // Its sandbox would otherwise keep what was deleted on the disk.
            let (pool, changed) = (self.clone(), decided.changed());
            tokio::spawn(async move {
                changed.await;
                pool.entries.lock().drop_stale(None);
            });
        }
        Ok((policy, decided))
    }

    /// Begins as many sandboxes as it takes for an entry to have `count`.
    pub(super) fn make_sandboxes(&self, key: Key, recipe: Recipe, count: usize) -> Option<()> {
        let Recipe { intent, decided, sources } = recipe;
        let entries = &mut *self.entries.lock();
        let sandboxes = &mut entries.get(key)?.sandboxes;
        sandboxes.retain(|ready| ready.intent.is(&intent.plan, &intent.fingerprint));
        // The sweep may have seen a change of mounts while the policy was being resolved.
        (sandboxes.len() < count && intent.fingerprint.fits_the_mount_table()).then_some(())?;
        let sources = sources.or_else(|| decided.as_ref()?.decision.open_sources())?;
        let worktrees = decided.map(|it| it.decision.worktrees.unseen.clone()).unwrap_or_default();
        sandboxes.resize_with(count, || {
            let (launchers, plan, (mut sender, made)) =
                (self.launchers.clone(), intent.plan.clone(), oneshot::channel());
            let (mut sources, worktrees, ids) = (sources.clone(), worktrees.clone(), self.context.ids.clone());
            let make = async move {
                let mut system_dir = None;
                if plan.system.is_some() {
                    let dir = system_dir.insert(SystemDir::create(&launchers.supervisor, ids.ok()?).await.ok()?);
                    sources.extend(dir.sources(&plan).ok()?);
                }
                let (launching, claim) = launchers.launch_ahead(&plan, sources).await?;
                let mut launched = Launched { system_dir, ..launching.finish().await.ok()? };
                launched.placed = worktrees::place(&launched.init, &launched.root, worktrees).await;
                Some((launched, claim))
            };
            let maker = tokio::spawn(async move {
                let made = tokio::select! {
                    made = make => made,
                    () = sender.closed() => None,
                };
                if let Some(made) = made {
                    drop(sender.send(made));
                }
            });
            Ready { intent: intent.clone(), made, maker }
        });
        Some(())
    }

    /// When a sandbox last started or ended.
    pub(super) fn last_use(&self) -> Option<Instant> {
        *self.last_use.lock()
    }

    /// Notes that a sandbox starts or ends, and returns when one last did.
    pub(super) fn note_use(self: &Arc<Self>) -> Option<Instant> {
        let last = self.last_use.lock().replace(Instant::now());
        if last.is_none() {
            tokio::spawn(self.clone().sweep());
        }
        self.launchers.want_spare();
        last
    }

    /// Drops what has gone unused for too long, and ends when nothing is left. At a change of mounts it drops every
    /// sandbox, since each keeps the filesystems of its grants in use.
    async fn sweep(self: Arc<Self>) {
        let table = std::fs::File::open(host_mounts::TABLE);
        let table = table.and_then(|table| sandboxd_ipc::watch(table, Interest::PRIORITY));
        while let Some(until) = self.drop_expired() {
            match &table {
                Ok(table) => {
                    let changed = tokio::time::timeout_at(until, table.ready(Interest::PRIORITY)).await;
                    changed.into_iter().flatten().for_each(|mut changed| changed.clear_ready());
                }
                Err(_) => tokio::time::sleep(limits::READY_DELAY).await,
            }
            self.entries.lock().drop_unmounted();
        }
    }

    /// Returns when the next thing expires, if anything is left.
    fn drop_expired(&self) -> Option<Instant> {
        let (oldest, mut last_use) = (self.entries.lock().drop_expired(self.life), self.last_use.lock());
        if oldest.is_none() && last_use.take_if(|at| at.elapsed() >= self.life).is_some() {
            self.launchers.drop_spare();
        }
        oldest.or(*last_use).map(|at| at + self.life)
    }
}
