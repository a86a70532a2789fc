//! A sandbox that is decided and not yet started, and the sandboxes that an earlier worker stored.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandbox_core::policy::{self, Mapping, Policy};
use sandboxd_changes::Metadata;
use sandboxd_protocol::approval::Approval;
use sandboxd_protocol::sandboxes::CreateSandbox;
use sandboxd_protocol::spec::{NetworkMode, Spec};
use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};

use super::{Copy, ID_DIGITS, Lease, Life, Sandbox};
use crate::worker::{Worker, blocking};

pub struct Blueprint {
    pub sandbox: Sandbox,
    pub policy: Policy,
}

/// What is stored with a copy's changes, beside its name and workspace. The rules are here in full, so that
/// the changes can be applied when the profile's file is gone.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Stored {
    spec: Spec,
    /// The name that it was asked for by.
    profile: Option<String>,
    approval: Approval,
    protect: Vec<String>,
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
        let policy = blocking(move || Policy::new(&asked, &context, Mapping::Try)).await?;
        super::network::rules(&policy)?;
        let sandbox = Sandbox {
            id: uuid::Uuid::new_v4().simple().to_string()[..ID_DIGITS].to_owned(),
            name,
            created_at: SystemTime::now(),
            workspace: policy.view.workspace.to_string_lossy().into_owned(),
            profile: policy.profile.name.clone(),
            approval: sandboxd_approval::Policy::new(&policy.profile.own.approval)?,
            copy: None,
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
        serde_json::to_vec(&(&*self.sandbox.spec, &self.policy.profile.own)).unwrap_or_default()
    }

    /// Starts the sandbox. It lasts until the lease is dropped, unless that is released.
    pub async fn build(self, worker: &Arc<Worker>) -> Result<Lease> {
        let Self { mut sandbox, policy } = self;
        if policy.plan.has_copy() {
            // It starts again after each apply, when its profile's files may have changed.
            sandbox.spec = Arc::new(policy.profile.pin((*sandbox.spec).clone()));
            let stored = store(&sandbox, &policy);
            let metadata = Metadata {
                id: sandbox.id.clone(),
                name: sandbox.name.clone(),
                workspace: sandbox.workspace.clone(),
                created_ms: sandbox.created_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis()
                    as u64,
                spec: serde_json::to_value(&stored).unwrap_or_default(),
            };
            sandbox.copy = Some(worker.copies.create(metadata, stored.protect).await?);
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
    blocking(move || {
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
    })
    .await
}

/// Of the caller's variables, only those that the sandbox uses go to the disk.
fn store(sandbox: &Sandbox, policy: &Policy) -> Stored {
    let merged = policy.profile.merged();
    let in_paths = serde_json::to_string(&merged.filesystem).unwrap_or_default().replace(['{', '}'], "");
    let mut spec = (*sandbox.spec).clone();
    let is_proxy =
        |name: &str| policy.plan.network == NetworkMode::Allowlist && name.to_lowercase().ends_with("_proxy");
    if let Some(variables) = &mut spec.caller_env {
        variables.retain(|name, _| {
            policy.env.contains_key(name) || is_proxy(name) || in_paths.contains(&format!("\"${name}"))
        });
    }
    let workspace = &policy.view.workspace;
    let protected =
        merged.filesystem.protect.iter().filter_map(|written| policy.surroundings.expand(written, workspace));
    let protected = protected.chain(policy.profile.paths().map(Path::to_owned));
    // Where one is a link, it is the link's target that the host executes.
    let protected: BTreeSet<_> = protected.flat_map(|path| [policy::locate(&path, workspace), path]).collect();
    let protect =
        protected.iter().filter_map(|path| Some(path.strip_prefix(workspace).ok()?.to_str()?.to_owned())).collect();
    Stored { spec, profile: Some(sandbox.profile.clone()), approval: merged.approval, protect }
}

/// Takes up the stored sandboxes that have changes, after finishing or undoing any interrupted apply.
///
/// Another worker of this user may let go of one at any time. Returns why some could not be taken up.
pub async fn restore(worker: &Arc<Worker>) -> Vec<Error> {
    let _restoring = worker.copies.restoring.lock().await;
    let revive = |copy: Copy| {
        let Metadata { id, name, workspace, created_ms, spec } = copy.metadata().clone();
        // Whatever is wrong with the spec, the changes can still be read, applied and discarded.
        let stored: Stored = serde_json::from_value(spec).unwrap_or_default();
        let mut spec = stored.spec;
        spec.workspace.get_or_insert_with(|| workspace.clone());
        spec.filesystem.copy_on_write = Some(true);
        let sandbox = Sandbox {
            id,
            name: name.filter(|name| worker.sandboxes.check_name(name).is_ok()),
            created_at: SystemTime::UNIX_EPOCH + Duration::from_millis(created_ms),
            workspace,
            profile: stored.profile.or_else(|| spec.profile.clone()).unwrap_or_else(|| "default".to_owned()),
            approval: sandboxd_approval::Policy::new(&stored.approval)?,
            copy: Some(Arc::new(copy.protecting(stored.protect))),
            spec: Arc::new(spec),
            idle_timeout: None,
            life: Life { has_ended: true.into(), ..Life::default() },
        };
        worker.sandboxes.insert(&Arc::new(sandbox))
    };
    worker.copies.load_all().await.into_iter().filter_map(|stored| stored.and_then(revive).err()).collect()
}
