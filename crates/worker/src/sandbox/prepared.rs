//! Turns a request into a sandbox's record and policy. It opens the host's paths and pulls a missing image, and runs
//! nothing.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sandboxd_policy::system::host;
use sandboxd_policy::{Context, Mapping, Policy, STATE, SecretValues};
use sandboxd_protocol::sandboxes::CreateSandbox;
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{Error, Result};
use sandboxd_snapshots::store::{Held, Store};

use super::entry::Sandbox;
use super::origin;
use super::record::Record;
use super::system::PACKAGES_CHANGED;
use crate::blocking;
use crate::images::Puller;
use crate::instance::{Launch, Launcher, Renewal, Start, network_rules};

/// A sandbox that is decided and not yet started.
pub struct Prepared {
    pub record: Record,
    pub start: Start,
    pub(super) renewal: Renewal,
    pub(super) launch: Launch,
    /// The files that it starts with.
    pub(super) origin: Option<Arc<Held>>,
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
        let (spec, origin) = with_origin(request.into_spec()).await?;
        let spec = Arc::new(spec);
        // A ready sandbox has no layers.
        let first =
            if origin.as_ref().is_some_and(|it| it.record.content.system.is_some()) { Launch::Later } else { launch };
        let (mut start, renewal) = match launcher.prepare(&spec, first).await {
            Err(Error { image: Some(image), .. }) if spec.pull != Some(false) => {
                let warnings = Box::pin(puller.pull_missing(&image, spec.caller_env.clone())).await?;
                let (mut start, renewal) = Box::pin(launcher.prepare(&spec, launch)).await?;
                start.policy.warnings.extend(warnings);
                (start, renewal)
            }
            prepared => prepared?,
        };
        network_rules(&start.policy)?;
        if let Some(known) = origin.as_ref().and_then(|it| it.record.content.system.as_ref()?.packages_changed)
            && blocking::run(|| Ok(host::packages_changed())).await? != Some(known)
        {
            start.policy.warnings.push(PACKAGES_CHANGED.to_owned());
        }
        Ok(Self { record: Record::new(name, idle_timeout, spec, &start.policy)?, start, renewal, launch, origin })
    }

    /// With the rules and the secrets of `parent`, but for its published ports, which only one sandbox can have.
    pub(super) async fn like(
        launcher: &Launcher,
        context: &Arc<Context>,
        parent: &Sandbox,
        name: Option<String>,
    ) -> Result<Self> {
        let (record, secrets) = (parent.record.fork(name), parent.secrets.lock().clone());
        let mut policy = resolve_record(context, &record, secrets, Mapping::Try).await?;
        policy.secrets.require(Some(&parent.record.id))?;
        if parent.description().map_or(!parent.record.spec.network.publish.is_empty(), |it| !it.ports.is_empty()) {
            policy.warnings.push("the fork has no published ports; `sbx port add` publishes one".to_owned());
        }
        let renewal = launcher.without_ready_sandbox(record.spec.clone());
        Self { record, start: policy.into(), renewal, launch: Launch::AtOnce, origin: None }.if_complete()
    }

    /// For a spec that no other sandbox will have, so that none is made ahead.
    pub(super) async fn unique(launcher: &Launcher, context: &Arc<Context>, spec: Spec) -> Result<Self> {
        let (record, policy) = resolve(context, spec).await?;
        let renewal = launcher.without_ready_sandbox(record.spec.clone());
        Self { record, start: policy.into(), renewal, launch: Launch::AtOnce, origin: None }.if_complete()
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
        let now = Self { record: self.record, start, renewal, launch: Launch::AtOnce, origin: self.origin };
        if now.binding() != approved || now.start.policy.view.workspace != Path::new(&now.record.workspace) {
            return Err(Error::conflict("the profile or the workspace changed while the call waited; make it again"));
        }
        Ok(now)
    }

    /// The spec, as bytes that an approval can be bound to.
    pub fn binding(&self) -> Vec<u8> {
        let origin = self.origin.as_ref().map(|origin| &origin.record);
        serde_json::to_vec(&(&*self.record.spec, self.start.policy.profile.merged(), origin)).unwrap_or_default()
    }
}

/// What a spec would give, for a call that only asks about it.
pub async fn resolve(context: &Arc<Context>, spec: Spec) -> Result<(Record, Policy)> {
    let (spec, context) = (Arc::new(with_origin(spec).await?.0), context.clone());
    let resolve = move || Ok((Policy::new(&spec, BTreeSet::new(), &context, Mapping::Try)?, spec));
    let (policy, spec) = blocking::open_paths(resolve).await?;
    network_rules(&policy)?;
    Ok((Record::new(None, None, spec, &policy)?, policy))
}

/// Opens the snapshot that a spec names, and puts what that decides in its place.
async fn with_origin(mut spec: Spec) -> Result<(Spec, Option<Arc<Held>>)> {
    let Some(word) = spec.from_snapshot.take() else { return Ok((spec, None)) };
    let held = blocking::open_paths(move || Store::find(Path::new(STATE), &word)).await?;
    origin::adapt(&mut spec, &held.record.content);
    Ok((Spec { workspace_is_fallback: false, ..spec }, Some(Arc::new(held))))
}

/// The policy of a sandbox that exists. A link that led to its workspace is used only if it still does.
pub(super) async fn resolve_again(context: &Arc<Context>, sandbox: &Sandbox, mapping: Mapping) -> Result<Policy> {
    let secrets = sandbox.secrets.lock().clone();
    resolve_record(context, &sandbox.record, secrets, mapping).await
}

async fn resolve_record(
    context: &Arc<Context>,
    record: &Record,
    secrets: SecretValues,
    mapping: Mapping,
) -> Result<Policy> {
    let (real, context) = (record.workspace.clone(), context.clone());
    let mut spec = Spec { secret_values: secrets.0, ..(*record.spec).clone() };
    record.added.lock().apply(&mut spec);
    let added = record.added.lock().grants.clone();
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
