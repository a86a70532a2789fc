//! The directory in which a sandbox's own system keeps its changes, from its making to its removal.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use sandbox_core::plan::Plan;
use sandbox_core::system::{Base, InsideIds};
use sandboxd_policy::STATE;
use sandboxd_protocol::Result;
use sandboxd_storage::systems::System;

use crate::supervisor::Supervisor;
use crate::{blocking, images};

/// Dropping it deletes the directory in the background, unless that is [kept](Self::keep).
pub struct SystemDir {
    pub stored: Arc<System>,
    supervisor: Arc<Supervisor>,
    is_kept: AtomicBool,
}

impl SystemDir {
    pub async fn create(supervisor: &Arc<Supervisor>, ids: InsideIds) -> Result<Arc<Self>> {
        let (supervisor, name) = (supervisor.clone(), uuid::Uuid::new_v4().simple().to_string());
        blocking::run(move || Ok(Self::new(&supervisor, System::create(Path::new(STATE), &name, ids.root)?))).await
    }

    pub fn new(supervisor: &Arc<Supervisor>, stored: System) -> Arc<Self> {
        Arc::new(Self { stored: Arc::new(stored), supervisor: supervisor.clone(), is_kept: false.into() })
    }

    /// From now on only [`Self::remove`] deletes it.
    pub fn keep(&self) {
        self.is_kept.store(true, Ordering::Relaxed);
    }

    /// The descriptors of a plan's system.
    pub fn sources(&self, plan: &Plan) -> Result<Vec<Arc<OwnedFd>>> {
        let has_image = plan.system.as_ref().is_some_and(|system| matches!(system.base, Base::Image(_)));
        let layers = has_image.then(|| sandboxd_images::store::layers_dir(Path::new(STATE))).transpose()?;
        Ok(layers.into_iter().chain([self.stored.open()?]).map(Arc::new).collect())
    }

    /// Deletes its changes, and puts it on these saved layers. `root` is its root user.
    pub async fn reset(&self, root: (u32, u32), layers: Vec<String>) -> Result<()> {
        images::remove_tree(&self.supervisor, &self.stored.path).await?;
        let stored = self.stored.clone();
        blocking::run(move || stored.start_over(root, &layers)).await
    }

    pub async fn remove(&self) -> Result<()> {
        self.keep();
        remove(self.stored.clone(), self.supervisor.clone()).await
    }
}

impl Drop for SystemDir {
    fn drop(&mut self) {
        // What is not deleted now is a leftover, which the next worker deletes.
        if let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| !*self.is_kept.get_mut()) {
            runtime.spawn(remove(self.stored.clone(), self.supervisor.clone()));
        }
    }
}

async fn remove(stored: Arc<System>, supervisor: Arc<Supervisor>) -> Result<()> {
    let own = stored.clone();
    blocking::run(move || own.forget()).await?;
    images::remove_tree(&supervisor, &stored.path).await?;
    blocking::run(move || stored.remove()).await
}
