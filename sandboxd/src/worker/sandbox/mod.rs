//! The worker's sandboxes: their names, their lifetimes, and the table that finds them.

mod init;
mod instance;
mod job;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::sandboxes::{CreateSandbox, CreatedSandbox};
use sandboxd_protocol::{Error, Result, text};
use tokio::sync::watch;

pub use self::instance::{Counts, Instance};
pub use self::job::Job;
use super::Worker;
use crate::bounds;

pub struct Sandbox {
    pub id: String,
    pub name: Option<String>,
    pub created_at: SystemTime,
    /// Its namespaces and processes, until it ends.
    instance: Mutex<Option<Arc<Instance>>>,
    /// How many commands and calls are using it.
    users: watch::Sender<usize>,
}

/// Ends its sandbox when dropped.
pub struct Lease {
    pub sandbox: Arc<Sandbox>,
    worker: Option<Arc<Worker>>,
}

/// Keeps a sandbox from counting as idle.
pub struct InUse(Arc<Sandbox>);

/// Each sandbox under its id, and again under its name.
#[derive(Default)]
pub struct Sandboxes(Mutex<HashMap<String, Arc<Sandbox>>>);

/// Starts a sandbox. It lasts until the lease is dropped, unless that is released.
pub async fn create(worker: &Arc<Worker>, mut request: CreateSandbox) -> Result<Lease> {
    let (name, idle_timeout) = (request.name.take(), request.idle_timeout_secs.map(|timeout| timeout.0));
    if let Some(name) = &name {
        worker.sandboxes.check_name(name)?;
    }
    if idle_timeout == Some(Duration::ZERO) {
        return Err(Error::invalid("an `idle_timeout_secs` of 0 would end the sandbox at once; leave it out for none"));
    }
    let instance = Arc::new(Instance::launch(worker, request.into_spec()).await?);
    let id = uuid::Uuid::new_v4().simple().to_string()[..12].to_owned();
    let (created_at, users) = (SystemTime::now(), watch::Sender::new(0));
    let sandbox = Arc::new(Sandbox { id, name, created_at, instance: Mutex::new(Some(instance.clone())), users });
    worker.sandboxes.insert(&sandbox)?;
    tokio::spawn(oversee(worker.clone(), sandbox.clone(), instance, idle_timeout));
    Ok(Lease { sandbox, worker: Some(worker.clone()) })
}

/// Ends a sandbox whose init has died, or that has been idle for too long.
async fn oversee(worker: Arc<Worker>, sandbox: Arc<Sandbox>, instance: Arc<Instance>, idle_timeout: Option<Duration>) {
    let idle = async {
        let Some(timeout) = idle_timeout else { return std::future::pending().await };
        let mut users = sandbox.users.subscribe();
        while users.wait_for(|count| *count == 0).await.is_ok()
            && tokio::time::timeout(timeout, users.changed()).await.is_ok()
        {}
    };
    tokio::select! {
        () = instance.init.serve() => {}
        () = idle => {}
    }
    sandbox.end(&worker);
}

impl Sandbox {
    pub fn instance(&self) -> Result<Arc<Instance>> {
        let ended = || Error::not_found(format!("the sandbox {} has ended; create another", self.label()));
        self.instance.lock().clone().ok_or_else(ended)
    }

    pub fn is_running(&self) -> bool {
        self.instance.lock().is_some()
    }

    pub fn describe(&self) -> Result<CreatedSandbox> {
        let instance = self.instance()?;
        Ok(CreatedSandbox {
            sandbox_id: self.id.clone(),
            workspace: instance.view.workspace.to_string_lossy().into_owned(),
            enforced: instance.enforced.clone(),
            ports: Vec::new(),
            warnings: instance.warnings.clone(),
        })
    }

    pub fn use_now(self: &Arc<Self>) -> InUse {
        self.users.send_modify(|count| *count += 1);
        InUse(self.clone())
    }

    /// Kills everything in it. Returns what it was, so that the caller can wait for that to be gone.
    pub fn end(&self, worker: &Worker) -> Option<(Arc<Instance>, Vec<String>)> {
        let instance = self.instance.lock().take()?;
        worker.sandboxes.remove(self);
        instance.init.launch.kill();
        let warnings = instance.check_guards();
        worker.publish(|| Event::SandboxEnded { sandbox_id: self.id.clone(), warnings: warnings.clone() });
        Some((instance, warnings))
    }

    fn label(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.id)
    }
}

impl Lease {
    /// Lets the sandbox last.
    pub fn release(mut self) {
        self.worker = None;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.worker.as_ref().and_then(|worker| self.sandbox.end(worker));
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.users.send_modify(|count| *count -= 1);
    }
}

impl Sandboxes {
    /// By id or name, among those that are `visible`.
    pub fn find(&self, name: &str, visible: impl Fn(&Sandbox) -> bool) -> Result<Arc<Sandbox>> {
        let found = self.0.lock().get(name).cloned();
        found.filter(|sandbox| visible(sandbox)).ok_or_else(|| {
            let others: Vec<_> = self.all().into_iter().filter(|sandbox| visible(sandbox)).collect();
            let advice = text::nearest(name, others.iter().filter_map(|sandbox| sandbox.name.as_deref()))
                .map_or_else(|| "`sbx ls` lists them".to_owned(), |near| format!("did you mean `{near}`?"));
            Error::not_found(format!("no sandbox has the id or name `{}`; {advice}", text::shorten(name, 64)))
        })
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        let table = self.0.lock();
        let mut all: Vec<_> =
            table.iter().filter(|(key, sandbox)| **key == sandbox.id).map(|entry| entry.1.clone()).collect();
        all.sort_by_key(|sandbox| sandbox.created_at);
        all
    }

    pub fn any_running(&self) -> bool {
        self.0.lock().values().any(|sandbox| sandbox.is_running())
    }

    fn check_name(&self, name: &str) -> Result<()> {
        let is_plain = name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character));
        if !is_plain || name.len() > bounds::NAME_BYTES {
            return Err(Error::invalid(format!(
                "`{}` cannot name a sandbox; use at most {} letters, digits, `-`, `_` and `.`, starting with a letter or digit",
                text::shorten(name, 64),
                bounds::NAME_BYTES
            )));
        }
        if self.0.lock().contains_key(name) {
            return Err(Error::conflict(format!(
                "a sandbox is named `{name}` already; remove it or choose another name"
            )));
        }
        Ok(())
    }

    fn insert(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        // Another call may have taken the name during the launch.
        sandbox.name.iter().try_for_each(|name| self.check_name(name))?;
        self.0.lock().extend(sandbox.name.iter().chain([&sandbox.id]).map(|key| (key.clone(), sandbox.clone())));
        Ok(())
    }

    fn remove(&self, sandbox: &Sandbox) {
        let mut table = self.0.lock();
        sandbox.name.iter().chain([&sandbox.id]).for_each(|key| drop(table.remove(key)));
    }
}
