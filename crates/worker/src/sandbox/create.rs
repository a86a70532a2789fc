//! Makes a new sandbox: its stored changes, which may start as a snapshot's, and its first instance.

use std::path::Path;
use std::sync::Arc;

use sandboxd_policy::{Mapping, Policy, STATE};
use sandboxd_protocol::sandboxes::CreateSandbox;
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{Error, Result};
use sandboxd_snapshots::store::{Held, Store};

use super::entry::Sandbox;
use super::lifecycle::{Lease, Lifetime, Sandboxes};
use super::lineage::{Borrowed, Due, Lineage};
use super::origin::Outline;
use super::overlay::Overlay;
use super::prepared::{self, Prepared};
use super::record::Record;
use super::restoring;
use super::state::State;
use crate::blocking;
use crate::instance::{Launch, SystemDir};

impl Sandboxes {
    /// As [`Prepared::new`], for a sandbox that is about to be created.
    pub async fn prepare(&self, request: CreateSandbox, launch: Launch) -> Result<Prepared> {
        request.name.iter().try_for_each(|name| self.table.check_name(name))?;
        Prepared::new(&self.launcher, &self.puller, request, launch).await?.if_complete()
    }

    /// Starts a sandbox for one step of a build. The directory of its system's changes outlasts it, until that is dropped.
    pub async fn create_for_a_step(self: &Arc<Self>, spec: Spec) -> Result<(Lease, Arc<SystemDir>)> {
        let lease = self.create(Prepared::unique(&self.launcher, &self.context, spec).await?, Lifetime::Lease).await?;
        let system = lease.sandbox.system().ok_or_else(|| lease.sandbox.has_ended_error())?;
        Ok((lease, system.dir.clone()))
    }

    /// Starts a new sandbox. It lasts until the lease is dropped, unless that is released.
    pub async fn create(self: &Arc<Self>, prepared: Prepared, lifetime: Lifetime) -> Result<Lease> {
        let Prepared { mut record, mut start, mut renewal, origin, .. } = match prepared.launch {
            Launch::AtOnce => prepared,
            Launch::Later => prepared.refresh(&self.launcher).await?.if_complete()?,
        };
        record.pin(&start.policy);
        if let Some(origin) = &origin {
            let Policy { profile, plan, view, .. } = &start.policy;
            let fit =
                Outline::new(&record.spec, (profile, plan, view), &self.context)?.check_fit(&origin.record.content);
            fit.map_err(|error| origin.blame(error))?;
            record.sensitive.extend(origin.record.content.copy.iter().flat_map(|copy| copy.sensitive.clone()));
        }
        let lasting = start.policy.system.clone().filter(|_| lifetime == Lifetime::Lasting);
        let saved = origin.as_ref().map(|origin| &origin.record.content);
        // A copy and a lasting system are stored one after the other, so they start empty, and are then restored as one.
        let is_in_two_steps = lasting.is_some() && saved.is_some_and(|saved| saved.copy.is_some());
        let overlay =
            self.create_overlay(&record, &start.policy, origin.as_deref().filter(|_| !is_in_two_steps)).await?;
        let sandbox = Sandbox::new(record, overlay, None, State::Starting);
        if let Some(origin) = &origin {
            sandbox.temporary_snapshots.origin.lock().extend(origin.record.content.layers().cloned());
            let (snapshot, copy) = (origin.name.clone(), origin.record.content.copy.as_ref());
            *sandbox.lineage.lock() = Lineage {
                last: Some(origin.clone()),
                due: Some(if is_in_two_steps { Due::All(origin.clone()) } else { Due::AtStart(origin.clone()) }),
                borrowed: copy.map(|copy| Borrowed { layers: copy.layers.clone(), snapshot, is_passing: true }),
                ..Lineage::default()
            };
        }
        // Whoever finds it in the table meanwhile waits for this.
        let transition = sandbox.transition.lock().await;
        if let Err(error) = self.table.insert(&sandbox) {
            if let Some(overlay) = &sandbox.overlay {
                overlay.remove().await?;
            }
            return Err(error);
        }
        let saved_system = saved.and_then(|saved| saved.system.as_ref());
        // A ready sandbox's system is never synced, and stands on no snapshot.
        let needs_own_launch = lasting.is_some() || saved_system.is_some();
        if needs_own_launch {
            renewal.only_a_launcher();
        }
        let mut lease = Lease::new(self, &sandbox, renewal);
        let started = async {
            let mut _until_stored = None;
            if let Some(origin) = origin.clone().filter(|_| is_in_two_steps) {
                let id = sandbox.record.id.clone();
                let begin =
                    move || Store::open(Path::new(STATE)).and_then(|it| it.begin_restore(&id, &origin).map(|()| it));
                _until_stored = Some(blocking::run(begin).await?);
            }
            if let Some(chosen) = lasting {
                let stored = (&sandbox.record, sandbox.record.store(&start.policy)?.0);
                *sandbox.system.lock() = Some(self.systems.create_lasting(&chosen, stored, saved_system).await?);
            }
            drop(_until_stored);
            restoring::finish(&sandbox).await?;
            if needs_own_launch && start.is_launched() {
                *sandbox.secrets.lock() = start.policy.secrets.values.clone();
                start = prepared::resolve_again(&self.context, &sandbox, Mapping::Try).await?.into();
            }
            self.start(&sandbox, start).await
        };
        let started = started.await;
        drop(transition);
        match started {
            Ok(instance) if !sandbox.has_ended() => {
                if instance.enforced.uid == 0 {
                    lease.renewal.only_a_launcher();
                }
                lease.renewal.begin();
                Ok(lease)
            }
            other => {
                if origin.is_some() && other.is_err() {
                    // Its changes are all a snapshot's, and may be only half in place.
                    let _ = self.destroy(&sandbox, true).await;
                }
                lease.end().await;
                Err(other.err().unwrap_or_else(|| Error::not_found("the sandbox was destroyed as it started")))
            }
        }
    }

    async fn create_overlay(
        &self,
        record: &Record,
        policy: &Policy,
        origin: Option<&Held>,
    ) -> Result<Option<Arc<Overlay>>> {
        if !policy.plan.has_copy() {
            return Ok(None);
        }
        let (metadata, protect) = record.store(policy)?;
        let saved = origin.and_then(|origin| origin.record.content.copy.clone());
        self.overlays.create(metadata, protect, saved).await.map(Some)
    }
}
