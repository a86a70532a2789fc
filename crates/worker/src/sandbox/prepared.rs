//! Turns a request into a sandbox's record and policy. It opens the host's paths, and starts and stores nothing.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sandboxd_policy::{Context, Mapping, Policy};
use sandboxd_protocol::sandboxes::CreateSandbox;
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{Error, Result};

use super::entry::Sandbox;
use super::record::Record;
use crate::instance::network_rules;
use crate::{blocking, limits};

/// A sandbox that is decided and not yet started.
pub struct Prepared {
    pub record: Record,
    pub policy: Policy,
}

impl Prepared {
    pub(super) async fn new(context: &Arc<Context>, mut request: CreateSandbox) -> Result<Self> {
        let (name, idle_timeout) = (request.name.take(), request.idle_timeout_secs.map(|timeout| timeout.0));
        if idle_timeout == Some(Duration::ZERO) {
            return Err(Error::invalid(
                "an `idle_timeout_secs` of 0 would end the sandbox at once; leave it out for none",
            ));
        }
        let (spec, context) = (request.into_spec(), context.clone());
        let resolve = move || Ok((Policy::new(&spec, BTreeSet::new(), &context, Mapping::Try)?, spec));
        let (policy, spec) = in_time(resolve).await?;
        network_rules(&policy)?;
        Ok(Self { record: Record::new(name, idle_timeout, spec, &policy)?, policy })
    }

    /// What remembered answers belong to. A private workspace that is made for one call is as empty as the last.
    pub fn rule_scope(&self) -> String {
        if self.record.spec.workspace.is_some() { self.record.rule_scope() } else { "sandbox:fresh".to_owned() }
    }

    /// The spec, as bytes that an approval can be bound to.
    pub fn binding(&self) -> Vec<u8> {
        serde_json::to_vec(&(&*self.record.spec, self.policy.profile.merged())).unwrap_or_default()
    }
}

/// What a spec would give, for a call that only asks about it.
pub async fn resolve(context: &Arc<Context>, spec: Spec) -> Result<Prepared> {
    Prepared::new(context, CreateSandbox::from_spec(spec)).await
}

/// The policy of a sandbox that exists. A link that led to its workspace is used only if it still does.
pub(super) async fn resolve_again(context: &Arc<Context>, sandbox: &Sandbox, mapping: Mapping) -> Result<Policy> {
    let (real, context) = (sandbox.record.workspace.clone(), context.clone());
    let mut spec = Spec { secret_values: sandbox.secrets.lock().0.clone(), ..(*sandbox.record.spec).clone() };
    sandbox.record.added.lock().apply(&mut spec);
    let added = sandbox.record.added.lock().grants.clone();
    let resolve = move || {
        if let Some(named) = &mut spec.workspace
            && !Path::new(named).canonicalize().is_ok_and(|now| now == Path::new(&real))
        {
            named.clone_from(&real);
        }
        let policy = Policy::new(&spec, added, &context, mapping)?;
        if policy.view.workspace != Path::new(&real) {
            return Err(Error::conflict(format!("the workspace {real} now leads elsewhere; put it back")));
        }
        Ok(policy)
    };
    // The first time, this reads every system directory, which on a cold disk can outlast the deadline.
    if mapping == Mapping::Impossible { blocking::run(resolve).await } else { in_time(resolve).await }
}

async fn in_time<T: Send + 'static>(resolve: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let late = |_| Error::busy("the sandbox's paths did not open in time; a granted filesystem may be hung");
    tokio::time::timeout(limits::START_DEADLINE, blocking::run(resolve)).await.map_err(late)?
}
