//! What one connection has chosen and may see: its default sandbox, its restriction, and what ends with it.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sandboxd_protocol::sandboxes::CreateSandbox;
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{Error, Pid, Result};

use super::Worker;
use super::process::Process;
use super::sandbox::{Blueprint, Lease, Sandbox};

pub struct Client {
    pub worker: Arc<Worker>,
    choices: Mutex<Choices>,
    /// Held while the default sandbox is being made, so that calls in flight together get the same one.
    making_default: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Choices {
    default: Option<Arc<Sandbox>>,
    is_restricted: bool,
    /// Ephemeral sandboxes.
    leases: Vec<Lease>,
}

impl Client {
    pub fn new(worker: Arc<Worker>) -> Self {
        Self { worker, choices: Mutex::default(), making_default: tokio::sync::Mutex::default() }
    }

    pub fn can_see(&self, sandbox_id: &str) -> bool {
        self.own_sandbox().is_none_or(|own| own.id == sandbox_id)
    }

    /// The one sandbox that a restricted connection sees.
    pub fn own_sandbox(&self) -> Option<Arc<Sandbox>> {
        let choices = self.choices.lock();
        choices.default.clone().filter(|_| choices.is_restricted)
    }

    /// Refuses a restricted connection. `action` completes "cannot …".
    pub fn unrestricted(&self, action: &str) -> Result<()> {
        if self.choices.lock().is_restricted {
            return Err(Error::denied(format!("this connection is restricted to one sandbox and cannot {action}")));
        }
        Ok(())
    }

    pub fn choose(&self, sandbox: Arc<Sandbox>) {
        self.choices.lock().default = Some(sandbox);
    }

    pub fn restrict(&self) {
        self.choices.lock().is_restricted = true;
    }

    /// Ends a sandbox with this connection.
    pub fn keep(&self, lease: Lease) {
        let leases = &mut self.choices.lock().leases;
        leases.retain(|lease| !lease.sandbox.has_ended());
        leases.push(lease);
    }

    /// By id or name.
    pub fn sandbox(&self, name: &str) -> Result<Arc<Sandbox>> {
        self.worker.sandboxes.find(name, |sandbox| self.can_see(&sandbox.id))
    }

    /// As `sandbox`, and it may be a stored one that another worker has let go of.
    pub async fn sandbox_or_stored(&self, name: &str) -> Result<Arc<Sandbox>> {
        if let Ok(sandbox) = self.sandbox(name) {
            return Ok(sandbox);
        }
        self.take_up_stored().await;
        self.sandbox(name).map_err(|missing| match self.unreadable_copies().remove(name) {
            Some(cause) => {
                cause.advise(format!("its files are left as they are, and `sbx rm --discard {name}` drops them"))
            }
            None => missing,
        })
    }

    /// The stored sandboxes of which nothing can be read, by id, each with the reason.
    pub fn unreadable_copies(&self) -> BTreeMap<String, Error> {
        if self.own_sandbox().is_some() { BTreeMap::new() } else { self.worker.copies.unreadable() }
    }

    pub async fn take_up_stored(&self) {
        if self.own_sandbox().is_none() {
            super::sandbox::restore(&self.worker).await;
        }
    }

    /// The named sandbox, or else the connection's default, which is made on first use.
    pub async fn sandbox_or_default(&self, name: Option<&str>) -> Result<Arc<Sandbox>> {
        if let Some(name) = name {
            return self.sandbox_or_stored(name).await;
        }
        let _making = self.making_default.lock().await;
        if let Some(default) = &self.choices.lock().default {
            return Ok(default.clone());
        }
        let lease = Blueprint::draw(&self.worker, CreateSandbox::default()).await?.build(&self.worker).await?;
        let mut choices = self.choices.lock();
        // `use_sandbox` may have come meanwhile, and its choice stands.
        let default = choices.default.get_or_insert_with(|| lease.sandbox.clone()).clone();
        choices.leases.push(lease);
        Ok(default)
    }

    /// The spec of a method that takes a sandbox's name or a spec, if it was given one and may be.
    pub fn spec_alone(&self, name: Option<&str>, spec: Option<Spec>) -> Result<Option<Spec>> {
        if spec.is_some() {
            self.unrestricted("give a spec")?;
            if name.is_some() {
                return Err(Error::invalid("give `sandbox_id` or `sandbox`, not both"));
            }
        }
        Ok(spec)
    }

    /// The id of the sandbox with this name or id, for a filter. An ended sandbox is known by its id alone.
    pub fn filter(&self, name: Option<String>) -> Result<Option<String>> {
        let is_id =
            |name: &str| name.len() == super::sandbox::ID_DIGITS && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        match name.map(|name| (self.sandbox(&name), name)) {
            None => Ok(self.own_sandbox().map(|own| own.id.clone())),
            Some((Err(_), name)) if is_id(&name) && self.can_see(&name) => Ok(Some(name)),
            Some((found, _)) => Ok(Some(found?.id.clone())),
        }
    }

    pub fn process(&self, pid: Pid) -> Result<Arc<Process>> {
        let process = self.worker.registry.get(pid).filter(|process| self.can_see(&process.sandbox_id));
        process.ok_or_else(|| Error::not_found(format!("no process has the pid {pid}; `sbx ps -a` lists them")))
    }
}
