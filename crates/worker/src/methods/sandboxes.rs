//! The Sandboxes methods.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use sandboxd_policy::{self as policy, CallerEnv, View};
use sandboxd_protocol::processes::Status;
use sandboxd_protocol::sandboxes::{
    CreateSandbox, CreatedSandbox, DestroySandbox, Destroyed, Explain, Explanation, ListProfiles, ListSandboxes,
    Profiles, SandboxInfo, SandboxState, Sandboxes, ShowProfile, ShownProfile, StopSandbox, UseSandbox,
};
use sandboxd_protocol::secrets::ProvideSecrets;
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{Empty, Error, Result};

use crate::blocking;
use crate::instance::{Launch, network_rules};
use crate::process::Registry;
use crate::sandbox::{Lease, Lifetime, Overlay, Restriction, Sandbox, Scope, resolve};

pub async fn create_sandbox(scope: &Scope, request: CreateSandbox) -> Result<CreatedSandbox> {
    let sandboxes = &scope.sandboxes;
    let lifetime = if request.ephemeral { Lifetime::Lease } else { Lifetime::Lasting };
    let lease = sandboxes.create(sandboxes.prepare(request, Launch::AtOnce).await?, lifetime).await?;
    hand_over(scope, lease, lifetime).await
}

/// Describes a new sandbox, and lets it last or ties it to the connection.
pub(super) async fn hand_over(scope: &Scope, lease: Lease, lifetime: Lifetime) -> Result<CreatedSandbox> {
    let instance = scope.sandboxes.enter(&lease.sandbox).await?.instance;
    let mut created = lease.sandbox.describe(&instance);
    created.warnings.extend(instance.take_warnings());
    match lifetime {
        Lifetime::Lease => scope.keep(lease),
        Lifetime::Lasting => lease.release(),
    }
    Ok(created)
}

pub async fn use_sandbox(scope: &Scope, request: UseSandbox) -> Result<CreatedSandbox> {
    if request.snapshots && !request.restrict {
        return Err(Error::invalid("`snapshots` is for `restrict`; any other connection has them already"));
    }
    let sandbox = scope.sandbox_or_stored(&request.sandbox_id).await?;
    let description = sandbox.describe(&scope.sandboxes.enter(&sandbox).await?.instance);
    scope.choose(sandbox);
    if request.restrict {
        scope.restrict(if request.snapshots { Restriction::WithSnapshots } else { Restriction::OpenMethods });
    }
    Ok(description)
}

pub async fn provide_secrets(scope: &Scope, request: ProvideSecrets) -> Result<Empty> {
    scope.sandbox_or_stored(&request.sandbox_id).await?.provide_secrets(request.values).map(|()| Empty {})
}

pub async fn list_sandboxes(scope: &Scope, registry: &Registry, _: ListSandboxes) -> Result<Sandboxes> {
    scope.take_up_stored().await;
    let visible = |sandbox: &&Arc<Sandbox>| scope.can_see(&sandbox.record.id);
    let overlays = Vec::from_iter(scope.sandboxes.table.all().iter().filter(visible).flat_map(|it| it.overlay.clone()));
    Overlay::peek_at_unchecked(overlays).await;
    let mut running: HashMap<String, usize> = HashMap::new();
    for process in registry.list(None).iter().filter(|process| process.outcome().status == Status::Running) {
        *running.entry(process.sandbox_id.clone()).or_default() += 1;
    }
    let describe = |sandbox: &Arc<Sandbox>| {
        let described = sandbox.description();
        let unapplied_changes = sandbox.overlay.as_ref().is_some_and(|overlay| overlay.had_changes());
        // One that is neither running nor kept is just starting or ending.
        (scope.can_see(&sandbox.record.id) && (described.is_some() || unapplied_changes || sandbox.is_stopped())).then(
            || SandboxInfo {
                sandbox_id: sandbox.record.id.clone(),
                name: sandbox.record.name.clone(),
                state: if described.is_some() && !sandbox.is_stopped() {
                    SandboxState::Running
                } else {
                    SandboxState::Stopped
                },
                workspace: sandbox.record.workspace.clone(),
                profile: sandbox.record.profile.clone(),
                processes: running.get(&sandbox.record.id).copied().unwrap_or(0),
                created_at: humantime::format_rfc3339_seconds(sandbox.record.created_at).to_string(),
                ports: described.iter().flat_map(|described| described.ports.clone()).collect(),
                enforced: described.map(|described| described.enforced).filter(|_| !sandbox.is_stopped()),
                unapplied_changes,
                problem: sandbox.record.problem.clone(),
            },
        )
    };
    let unreadable = scope.unreadable().into_iter().map(|(sandbox_id, cause)| SandboxInfo {
        sandbox_id,
        name: None,
        state: SandboxState::Stopped,
        workspace: String::new(),
        profile: String::new(),
        processes: 0,
        created_at: humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH).to_string(),
        ports: Vec::new(),
        enforced: None,
        unapplied_changes: true,
        problem: Some(cause.message),
    });
    Ok(Sandboxes { sandboxes: unreadable.chain(scope.sandboxes.table.all().iter().filter_map(describe)).collect() })
}

pub async fn stop_sandbox(scope: &Scope, request: StopSandbox) -> Result<Destroyed> {
    let (sandbox, sandboxes) = (scope.sandbox_or_stored(&request.sandbox_id).await?, scope.sandboxes.clone());
    blocking::uncancelled(async move { Ok(Destroyed { warnings: sandboxes.stop(&sandbox).await }) }).await
}

pub async fn destroy_sandbox(scope: &Scope, request: DestroySandbox) -> Result<Destroyed> {
    let DestroySandbox { sandbox_id, discard } = request;
    let (found, sandboxes) = (scope.sandbox_or_stored(&sandbox_id).await, scope.sandboxes.clone());
    if found.is_err() && discard && scope.unreadable().contains_key(&sandbox_id) {
        return sandboxes.remove_unreadable(sandbox_id).await.map(|()| Destroyed::default());
    }
    let sandbox = found?;
    // A cancelled request must not leave it half destroyed.
    Ok(Destroyed { warnings: blocking::uncancelled(async move { sandboxes.destroy(&sandbox, discard).await }).await? })
}

pub async fn explain(scope: &Scope, request: Explain) -> Result<Explanation> {
    let Explain { target, sandbox_id, sandbox } = request;
    if target.is_empty() || target.contains('\0') {
        return Err(Error::invalid("`target` is not a path or a host"));
    }
    let (view, caller_env, rules) = match Scope::spec_alone(sandbox_id.as_deref(), sandbox)? {
        Some(spec) => {
            let (_, policy) = resolve(&scope.sandboxes.context, spec).await?;
            let rules = Arc::new(network_rules(&policy)?);
            (policy.view, policy.caller_env, rules)
        }
        None => {
            let instance = scope.enter(sandbox_id.as_deref()).await?.instance;
            (instance.view(), instance.caller_env.clone(), instance.network.rules())
        }
    };
    if target.starts_with(['/', '.', '~']) {
        return blocking::run(move || Ok(explain_path(&view, &caller_env, &target))).await;
    }
    rules.explain(&target)
}

fn explain_path(view: &View, caller_env: &CallerEnv, target: &str) -> Explanation {
    let path = caller_env.expand(target, &view.inside(&view.workspace)).unwrap_or_default();
    view.explain_inside(&path, |path| policy::locate(path, Path::new("/")))
}

pub async fn list_profiles(scope: &Scope, request: ListProfiles) -> Result<Profiles> {
    let (spec, context) = (Spec { caller_env: request.caller_env, ..Spec::default() }, scope.sandboxes.context.clone());
    blocking::run(move || {
        Ok(Profiles { profiles: sandboxd_policy::profile::list(&CallerEnv::new(&spec, &context).config_dir()) })
    })
    .await
}

pub async fn show_profile(scope: &Scope, request: ShowProfile) -> Result<ShownProfile> {
    Ok(ShownProfile { profile: resolve(&scope.sandboxes.context, request.sandbox).await?.1.profile.merged() })
}
