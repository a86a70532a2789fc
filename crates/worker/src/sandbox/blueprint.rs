//! A sandbox that is decided and not yet started.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandboxd_policy::{Mapping, Policy};
use sandboxd_protocol::sandboxes::CreateSandbox;
use sandboxd_protocol::spec::NetworkMode;
use sandboxd_protocol::{Error, Result};

use super::{ID_DIGITS, Lease, Life, Sandbox, stored};
use crate::{Worker, blocking, limits};

pub struct Blueprint {
    pub sandbox: Sandbox,
    pub policy: Policy,
}

impl Blueprint {
    /// Checks a request and opens its paths. Nothing is started or stored.
    pub async fn draw(worker: &Arc<Worker>, mut request: CreateSandbox) -> Result<Self> {
        let (name, idle_timeout) = (request.name.take(), request.idle_timeout_secs.map(|timeout| timeout.0));
        name.iter().try_for_each(|name| worker.sandboxes.check_name(name))?;
        if idle_timeout == Some(Duration::ZERO) {
            return Err(Error::invalid(
                "an `idle_timeout_secs` of 0 would end the sandbox at once; leave it out for none",
            ));
        }
        let spec = Arc::new(request.into_spec());
        if spec.network.mode != Some(NetworkMode::Host) {
            worker.launchers.order_ahead(None);
        }
        let (asked, context) = (spec.clone(), worker.context.clone());
        let policy = in_time(move || Policy::new(&asked, &context, Mapping::Try)).await?;
        super::network::rules(&policy)?;
        let sandbox = Sandbox {
            id: uuid::Uuid::new_v4().simple().to_string()[..ID_DIGITS].to_owned(),
            name,
            created_at: SystemTime::now(),
            workspace: policy.view.workspace.to_string_lossy().into_owned(),
            profile: policy.profile.name.clone(),
            approval: sandboxd_approval::Policy::new(&policy.profile.approval())?,
            copy: None,
            problem: None,
            spec,
            idle_timeout,
            life: Life::default(),
        };
        Ok(Self { sandbox, policy })
    }

    /// What remembered answers belong to. A private workspace that is made for one call is as empty as the last.
    pub fn rule_scope(&self) -> String {
        if self.sandbox.spec.workspace.is_some() { self.sandbox.rule_scope() } else { "sandbox:fresh".to_owned() }
    }

    /// The spec, as bytes that an approval can be bound to.
    pub fn binding(&self) -> Vec<u8> {
        serde_json::to_vec(&(&*self.sandbox.spec, self.policy.profile.merged())).unwrap_or_default()
    }

    /// Starts the sandbox. It lasts until the lease is dropped, unless that is released.
    pub async fn build(self, worker: &Arc<Worker>) -> Result<Lease> {
        let Self { mut sandbox, policy } = self;
        if policy.plan.has_copy() {
            // It starts again after each apply, when its profile's files may have changed.
            sandbox.spec = Arc::new(policy.profile.pin((*sandbox.spec).clone()));
            let (metadata, protect) = stored::describe(&sandbox, &policy)?;
            sandbox.copy = Some(worker.copies.create(metadata, protect).await?);
        }
        let lease = Lease { sandbox: Arc::new(sandbox), worker: Some(worker.clone()) };
        let sandbox = &lease.sandbox;
        // Whoever finds it in the table meanwhile waits for this.
        let transition = sandbox.life.transition.lock().await;
        if let Err(error) = worker.sandboxes.insert(sandbox) {
            if let Some(copy) = &sandbox.copy {
                copy.remove().await?;
            }
            return Err(error);
        }
        let started = sandbox.start(worker, policy).await;
        drop(transition);
        match started {
            Ok(_) if !sandbox.has_ended() => Ok(lease),
            other => {
                lease.end().await;
                Err(other.err().unwrap_or_else(|| Error::not_found("the sandbox was destroyed as it started")))
            }
        }
    }
}

/// The policy of a sandbox that exists. A link that led to its workspace is used only if it still does.
pub async fn decide_again(worker: &Worker, sandbox: &Sandbox, mapping: Mapping) -> Result<Policy> {
    let (mut spec, real, context) = ((*sandbox.spec).clone(), sandbox.workspace.clone(), worker.context.clone());
    let decide = move || {
        if let Some(named) = &mut spec.workspace
            && !Path::new(named).canonicalize().is_ok_and(|now| now == Path::new(&real))
        {
            named.clone_from(&real);
        }
        let policy = Policy::new(&spec, &context, mapping)?;
        if policy.view.workspace != Path::new(&real) {
            return Err(Error::conflict(format!("the workspace {real} now leads elsewhere; put it back")));
        }
        Ok(policy)
    };
    // The first time, this reads every system directory, which on a cold disk can outlast the deadline.
    if mapping == Mapping::Impossible { blocking(decide).await } else { in_time(decide).await }
}

async fn in_time(decide: impl FnOnce() -> Result<Policy> + Send + 'static) -> Result<Policy> {
    let late = |_| Error::busy("the sandbox's paths did not open in time; a granted filesystem may be hung");
    tokio::time::timeout(limits::START_DEADLINE, blocking(decide)).await.map_err(late)?
}
