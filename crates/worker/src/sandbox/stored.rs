//! The rules that are stored with a copy's changes, and taking such a sandbox up again.
//!
//! Rules that cannot be read never give way to defaults. The sandbox is then there for review, and does not start.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandboxd_layers::Metadata;
use sandboxd_policy::{self as policy, Policy};
use sandboxd_protocol::approval::{Approval, Mode};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::spec::{NetworkMode, Spec};
use sandboxd_protocol::{Result, text};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Life, Sandbox};
use crate::Worker;

/// The rules are here in full, so that the changes can be applied when the profile's file is gone.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    spec: Spec,
    /// The name that it was asked for by.
    profile: Option<String>,
    approval: Approval,
    protect: Vec<String>,
}

/// What to store for a new copy, and the paths in it whose change is sensitive.
///
/// Of the caller's variables, only those that the sandbox uses go to the disk.
pub(super) fn describe(sandbox: &Sandbox, policy: &Policy) -> Result<(Metadata, Vec<String>)> {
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
    let protected = merged.filesystem.protect.iter().filter_map(|written| policy.caller_env.expand(written, workspace));
    let protected = protected.chain(policy.profile.paths().map(Path::to_owned));
    // Where one is a link, it is the link's target that the host executes.
    let protected: BTreeSet<_> = protected.flat_map(|path| [policy::locate(&path, workspace), path]).collect();
    let protect =
        protected.iter().filter_map(|path| Some(path.strip_prefix(workspace).ok()?.to_str()?.to_owned())).collect();
    let stored = Stored { spec, profile: Some(sandbox.profile.clone()), approval: merged.approval, protect };
    let metadata = Metadata {
        id: sandbox.id.clone(),
        name: sandbox.name.clone(),
        workspace: sandbox.workspace.clone(),
        created_ms: sandbox.created_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64,
        spec: serde_json::to_value(&stored).step("store the sandbox's rules")?,
    };
    Ok((metadata, stored.protect))
}

/// Takes up the stored sandboxes that have changes, after finishing or undoing any interrupted apply.
///
/// Another worker of this user may let go of one at any time.
pub async fn restore(worker: &Arc<Worker>) {
    let _restoring = worker.copies.restoring.lock().await;
    for copy in worker.copies.load_all().await {
        let Metadata { id, name, workspace, created_ms, spec } = copy.metadata().clone();
        let (Stored { mut spec, profile, protect, .. }, approval, problem) = read(&spec);
        spec.workspace.get_or_insert_with(|| workspace.clone());
        spec.filesystem.copy_on_write = Some(true);
        let sandbox = Sandbox {
            id,
            name: name.filter(|name| worker.sandboxes.check_name(name).is_ok()),
            created_at: SystemTime::UNIX_EPOCH + Duration::from_millis(created_ms),
            workspace,
            profile: profile.or_else(|| spec.profile.clone()).unwrap_or_else(|| "default".to_owned()),
            approval,
            copy: Some(Arc::new(copy.protecting(protect))),
            problem,
            spec: Arc::new(spec),
            idle_timeout: None,
            life: Life { has_ended: true.into(), ..Life::default() },
        };
        // Only a name that is taken makes this fail, and that was left out above.
        let _ = worker.sandboxes.insert(&Arc::new(sandbox));
    }
}

/// The stored rules, or what a review needs of them and why the rest cannot be read.
///
/// If even those parts are lost, an apply or a discard asks a person first.
fn read(stored: &Value) -> (Stored, sandboxd_approval::Policy, Option<String>) {
    let checked = |stored: Stored| Ok((sandboxd_approval::Policy::new(&stored.approval)?, stored));
    let whole = Stored::deserialize(stored).map_err(|cause| text::suggest_known(&cause.to_string()));
    let cause = match whole.and_then(|stored| checked(stored).map_err(|error: sandboxd_protocol::Error| error.message))
    {
        Ok((approval, stored)) => return (stored, approval, None),
        Err(cause) => cause,
    };
    let protect = Vec::deserialize(&stored["protect"]).ok();
    let approval = Approval::deserialize(&stored["approval"]).ok().filter(|_| protect.is_some());
    let approval = approval.and_then(|approval| sandboxd_approval::Policy::new(&approval).ok());
    let salvaged = Stored {
        spec: Spec::default(),
        profile: Some(stored["profile"].as_str().unwrap_or_default().to_owned()),
        approval: Approval::default(),
        protect: protect.unwrap_or_default(),
    };
    let problem = format!("its stored rules are damaged or from a newer sandboxd ({})", text::shorten(&cause, 200));
    (salvaged, approval.unwrap_or_else(|| sandboxd_approval::Policy::without_rules(Mode::Ask)), Some(problem))
}
