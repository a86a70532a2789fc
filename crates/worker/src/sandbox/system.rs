//! A sandbox's own system between its runs: the directory of its changes, and for a lasting sandbox the stored record.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use sandbox_core::system::{Durability, InsideIds};
use sandboxd_images::store::Held;
use sandboxd_layers::Metadata;
use sandboxd_policy::system::{OwnSystem, host};
use sandboxd_policy::{Policy, STATE};
use sandboxd_protocol::{Error, Result};
use sandboxd_snapshots::System as Saved;
use sandboxd_storage::systems::{self, Lasting};

use super::record::Record;
use crate::blocking;
use crate::instance::SystemDir;
use crate::supervisor::Supervisor;

pub(super) const PACKAGES_CHANGED: &str = "the host's packages have changed beneath this sandbox's copy of the system, so \
    its files and its package database may disagree; make a new sandbox, or use `--image`";

/// What all of a worker's systems share.
pub struct Systems {
    supervisor: Arc<Supervisor>,
    /// Stored sandboxes that cannot be taken up, each with the reason.
    unreadable: Mutex<BTreeMap<String, (Arc<SystemDir>, Error)>>,
}

pub struct System {
    pub dir: Arc<SystemDir>,
    lasting: Option<Mutex<Lasting>>,
    /// Keeps its image while it is stopped. A stored record does that too.
    image: Option<Arc<Held>>,
}

impl Systems {
    pub fn new(supervisor: Arc<Supervisor>) -> Self {
        Self { supervisor, unreadable: Mutex::default() }
    }

    /// One that ends with its sandbox. `dir` is that of a ready sandbox, and `saved` what it starts with.
    pub async fn create(
        &self,
        chosen: &OwnSystem,
        dir: Option<Arc<SystemDir>>,
        saved: Option<&Saved>,
    ) -> Result<Arc<System>> {
        let dir = match dir {
            Some(dir) => dir,
            None => self.create_dir(chosen, saved).await?,
        };
        Ok(Arc::new(System { dir, lasting: None, image: chosen.image.clone() }))
    }

    /// One that outlasts the daemon. `sandbox` is what [`Record::store`] has made of `record`.
    pub async fn create_lasting(
        &self,
        chosen: &OwnSystem,
        (record, sandbox): (&Record, Metadata),
        saved: Option<&Saved>,
    ) -> Result<Arc<System>> {
        let (dir, is_copy) = (self.create_dir(chosen, saved).await?, chosen.image.is_none());
        let lasting = Lasting {
            sandbox,
            image: chosen.image.as_ref().map(|image| image.id.clone()),
            packages_changed: blocking::run(move || Ok(is_copy.then(host::packages_changed).flatten())).await?,
            ids: (chosen.ids.root, chosen.ids.range),
            idle_timeout_ms: record.idle_timeout.map(|timeout| timeout.as_millis().try_into().unwrap_or(u64::MAX)),
        };
        let system = System { dir, lasting: Some(Mutex::new(lasting)), image: chosen.image.clone() };
        system.save().await?;
        Ok(Arc::new(system))
    }

    async fn create_dir(&self, chosen: &OwnSystem, saved: Option<&Saved>) -> Result<Arc<SystemDir>> {
        let dir = SystemDir::create(&self.supervisor, chosen.ids).await?;
        saved.iter().try_for_each(|saved| dir.stored.set_base(&saved.layers)).map(|()| dir)
    }

    /// The stored systems that no worker has, each with its record. Leftovers are deleted in the background.
    pub async fn load_all(&self) -> Vec<(Arc<System>, Lasting)> {
        let taken = blocking::run(|| systems::System::take_all(Path::new(STATE))).await;
        let mut loaded = Vec::new();
        for (stored, record) in taken.inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default() {
            let dir = SystemDir::new(&self.supervisor, stored);
            let Some(record) = record.transpose() else { continue };
            dir.keep();
            match record {
                Ok(it) => {
                    loaded.push((Arc::new(System { dir, lasting: Some(Mutex::new(it.clone())), image: None }), it))
                }
                Err(error) => self.set_aside(dir.stored.name(), dir, error),
            }
        }
        loaded
    }

    pub fn set_aside(&self, id: String, dir: Arc<SystemDir>, reason: Error) {
        self.unreadable.lock().insert(id, (dir, reason));
    }

    pub fn unreadable(&self) -> BTreeMap<String, Error> {
        self.unreadable.lock().iter().map(|(id, (_, reason))| (id.clone(), reason.clone())).collect()
    }

    /// Deletes one of [`Self::unreadable`]. `None` if there is none with this id.
    pub async fn remove_unreadable(&self, id: &str) -> Option<Result<()>> {
        let (dir, _) = self.unreadable.lock().remove(id)?;
        Some(dir.remove().await)
    }
}

impl System {
    pub fn is_lasting(&self) -> bool {
        self.lasting.is_some()
    }

    pub fn is_for_a_build(&self) -> bool {
        self.image.as_ref().is_some_and(|image| image.is_draft)
    }

    pub fn has_disk(&self) -> bool {
        self.dir.stored.has_disk()
    }

    /// For a copy of the host's system: the last change of the host's packages that it knows of.
    pub fn packages_changed(&self) -> Option<u64> {
        self.lasting.as_ref().map_or_else(host::packages_changed, |lasting| lasting.lock().packages_changed)
    }

    /// Makes a policy fit for one of its runs.
    pub fn adapt(&self, policy: &mut Policy) -> Result<()> {
        let base = self.dir.stored.base()?;
        if !base.is_empty() {
            Arc::make_mut(&mut policy.plan).saved.system = base;
        }
        let Some(lasting) = &self.lasting else { return Ok(()) };
        let (root, range) = lasting.lock().ids;
        if policy.system.as_ref().map(|system| system.ids) != Some(InsideIds { root, range }) {
            return Err(Error::conflict(
                "this sandbox's files belong to other ids than you have now; go back to the group and the ranges in \
                /etc/subuid and /etc/subgid that it was made with",
            ));
        }
        Arc::make_mut(&mut policy.plan).system.iter_mut().for_each(|system| system.durability = Durability::Synced);
        Ok(())
    }

    /// A warning if the host's packages have changed beneath it. Each change is reported once by each worker.
    pub async fn check_packages(&self) -> Option<String> {
        let known = self.lasting.as_ref()?.lock().packages_changed?;
        let now = blocking::run(|| Ok(host::packages_changed())).await.ok()?.filter(|now| *now != known)?;
        self.lasting.as_ref()?.lock().packages_changed = Some(now);
        Some(PACKAGES_CHANGED.to_owned())
    }

    /// Stores what the sandbox has been given since it was made.
    pub async fn store_added(&self, record: &Record) -> Result<()> {
        if let Some(lasting) = &self.lasting {
            let sandbox = &mut lasting.lock().sandbox;
            sandbox.spec = record.store_added(sandbox)?;
        }
        self.save().await
    }

    async fn save(&self) -> Result<()> {
        let Some(lasting) = self.lasting.as_ref().map(|lasting| lasting.lock().clone()) else { return Ok(()) };
        let stored = self.dir.stored.clone();
        blocking::run(move || stored.save(&lasting)).await.map(|()| self.dir.keep())
    }
}
