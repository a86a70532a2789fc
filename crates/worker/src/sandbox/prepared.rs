//! Turns a request into a sandbox's record and policy. It opens the host's paths and pulls a missing image, and runs
//! nothing.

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
use crate::blocking;
use crate::images::Puller;
use crate::instance::{Launch, Launcher, Renewal, Start, network_rules};

/// A sandbox that is decided and not yet started.
pub struct Prepared {
    pub record: Record,
    pub start: Start,
    pub(super) renewal: Renewal,
    pub(super) launch: Launch,
}

impl Prepared {
    pub(super) async fn new(
        launcher: &Launcher,
        puller: &Puller,
        mut request: CreateSandbox,
        launch: Launch,
    ) -> Result<Self> {
        let (name, idle_timeout) = (request.name.take(), request.idle_timeout_secs.map(|timeout| timeout.0));
        if idle_timeout == Some(Duration::ZERO) {
            return Err(Error::invalid(
                "an `idle_timeout_secs` of 0 would end the sandbox at once; leave it out for none",
            ));
        }
        let spec = Arc::new(request.into_spec());
        let (start, renewal) = match launcher.prepare(&spec, launch).await {
            Err(Error { image: Some(image), .. }) if spec.pull != Some(false) => {
                let warnings = Box::pin(puller.pull_missing(&image, spec.caller_env.clone())).await?;
                let (mut start, renewal) = Box::pin(launcher.prepare(&spec, launch)).await?;
                start.policy.warnings.extend(warnings);
                (start, renewal)
            }
            prepared => prepared?,
        };
        network_rules(&start.policy)?;
        Ok(Self { record: Record::new(name, idle_timeout, spec, &start.policy)?, start, renewal, launch })
    }

    /// Fails if a secret has no value, or the SSH agent cannot be reached.
    pub(super) fn if_complete(self) -> Result<Self> {
        self.start.policy.secrets.require(None)?;
        match &self.start.policy.ssh_agent {
            Some(Err(error)) => Err(error.clone()),
            _ => Ok(self),
        }
    }

    /// For a start that has waited for a person: the same sandbox, with the host's files as they are now.
    pub(super) async fn refresh(self, launcher: &Launcher) -> Result<Self> {
        let approved = self.binding();
        let (start, renewal) = launcher.prepare(self.renewal.spec(), Launch::AtOnce).await?;
        let now = Self { record: self.record, start, renewal, launch: Launch::AtOnce };
        if now.binding() != approved || now.start.policy.view.workspace != Path::new(&now.record.workspace) {
            return Err(Error::conflict("the profile or the workspace changed while the call waited; make it again"));
        }
        Ok(now)
    }

    /// The spec, as bytes that an approval can be bound to.
    pub fn binding(&self) -> Vec<u8> {
        serde_json::to_vec(&(&*self.record.spec, self.start.policy.profile.merged())).unwrap_or_default()
    }
}

/// What a spec would give, for a call that only asks about it.
pub async fn resolve(context: &Arc<Context>, spec: Spec) -> Result<(Record, Policy)> {
    let (spec, context) = (Arc::new(spec), context.clone());
    let resolve = move || Ok((Policy::new(&spec, BTreeSet::new(), &context, Mapping::Try)?, spec));
    let (policy, spec) = blocking::open_paths(resolve).await?;
    network_rules(&policy)?;
    Ok((Record::new(None, None, spec, &policy)?, policy))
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
    if mapping == Mapping::Impossible { blocking::run(resolve).await } else { blocking::open_paths(resolve).await }
}
