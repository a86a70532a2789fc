//! The sandboxes as one connection sees them: its default sandbox, its restriction, and what ends with it.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sandboxd_protocol::method::Callers;
use sandboxd_protocol::sandboxes::CreateSandbox;
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{Error, Result};

use super::entry::{InUse, Sandbox};
use super::lifecycle::{Lease, Lifetime, Sandboxes};
use super::record;
use crate::instance::Launch;

pub struct Scope {
    pub sandboxes: Arc<Sandboxes>,
    choices: Mutex<Choices>,
    /// Held while the default sandbox is being made, so that calls in flight together get the same one.
    making_default: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Choices {
    default: Option<Arc<Sandbox>>,
    restriction: Option<Restriction>,
    /// Ephemeral sandboxes.
    leases: Vec<Lease>,
}

/// What a connection that is bound to its default sandbox may call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Restriction {
    OpenMethods,
    WithSnapshots,
}

impl Scope {
    pub fn new(sandboxes: Arc<Sandboxes>) -> Self {
        Self { sandboxes, choices: Mutex::default(), making_default: tokio::sync::Mutex::default() }
    }

    /// Refuses a call that this connection may not make.
    pub fn authorize(&self, callers: Callers) -> Result<()> {
        match (callers, self.choices.lock().restriction) {
            (Callers::All, _) | (_, None) | (Callers::WithSnapshots(_), Some(Restriction::WithSnapshots)) => Ok(()),
            (Callers::Unrestricted(action) | Callers::WithSnapshots(action), Some(_)) => {
                Err(Error::denied(format!("this connection is restricted to one sandbox and cannot {action}")))
            }
        }
    }

    pub fn can_see(&self, sandbox_id: &str) -> bool {
        self.own_sandbox().is_none_or(|own| own.record.id == sandbox_id)
    }

    /// The one sandbox that a restricted connection sees.
    pub fn own_sandbox(&self) -> Option<Arc<Sandbox>> {
        let choices = self.choices.lock();
        choices.default.clone().filter(|_| choices.restriction.is_some())
    }

    pub fn choose(&self, sandbox: Arc<Sandbox>) {
        self.choices.lock().default = Some(sandbox);
    }

    /// The first restriction stays.
    pub fn restrict(&self, restriction: Restriction) {
        self.choices.lock().restriction.get_or_insert(restriction);
    }

    /// Ends a sandbox with this connection.
    pub fn keep(&self, lease: Lease) {
        let leases = &mut self.choices.lock().leases;
        leases.retain(|lease| !lease.sandbox.has_ended());
        leases.push(lease);
    }

    /// By id or name.
    pub fn sandbox(&self, name: &str) -> Result<Arc<Sandbox>> {
        self.sandboxes.table.find(name, |sandbox| self.can_see(&sandbox.record.id))
    }

    /// As `sandbox`, and it may be a stored one that another worker has let go of.
    pub async fn sandbox_or_stored(&self, name: &str) -> Result<Arc<Sandbox>> {
        if let Ok(sandbox) = self.sandbox(name) {
            return Ok(sandbox);
        }
        self.take_up_stored().await;
        self.sandbox(name).map_err(|missing| match self.unreadable().remove(name) {
            Some(cause) => {
                cause.advise(format!("its files are left as they are, and `sbx rm --discard {name}` drops them"))
            }
            None => missing,
        })
    }

    /// The stored sandboxes of which nothing can be read, by id, each with the reason.
    pub fn unreadable(&self) -> BTreeMap<String, Error> {
        if self.own_sandbox().is_some() { BTreeMap::new() } else { self.sandboxes.unreadable() }
    }

    pub async fn take_up_stored(&self) {
        if self.own_sandbox().is_none() {
            self.sandboxes.reload().await;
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
        let prepared = self.sandboxes.prepare(CreateSandbox::default(), Launch::AtOnce).await?;
        let lease = self.sandboxes.create(prepared, Lifetime::Lease).await?;
        let mut choices = self.choices.lock();
        // `use_sandbox` may have come meanwhile, and its choice stands.
        let default = choices.default.get_or_insert_with(|| lease.sandbox.clone()).clone();
        choices.leases.push(lease);
        Ok(default)
    }

    /// As `sandbox_or_default`, and started if it does not run.
    pub async fn enter(&self, name: Option<&str>) -> Result<InUse> {
        self.sandboxes.enter(&self.sandbox_or_default(name).await?).await
    }

    /// The spec of a method that takes a sandbox's name or a spec, if it was given one.
    pub fn spec_alone(name: Option<&str>, spec: Option<Spec>) -> Result<Option<Spec>> {
        if spec.is_some() && name.is_some() {
            return Err(Error::invalid("give `sandbox_id` or `sandbox`, not both"));
        }
        Ok(spec)
    }

    /// The id of the sandbox with this name or id, for a filter. An ended sandbox is known by its id alone.
    pub fn filter(&self, name: Option<String>) -> Result<Option<String>> {
        match name.map(|name| (self.sandbox(&name), name)) {
            None => Ok(self.own_sandbox().map(|own| own.record.id.clone())),
            Some((Err(_), name)) if record::is_id(&name) && self.can_see(&name) => Ok(Some(name)),
            Some((found, _)) => Ok(Some(found?.record.id.clone())),
        }
    }
}
