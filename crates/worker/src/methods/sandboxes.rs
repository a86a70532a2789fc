//! The Sandboxes methods.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use sandboxd_policy::{self as policy, CallerEnv, Policy, View};
use sandboxd_protocol::processes::Status;
use sandboxd_protocol::sandboxes::{
    CreateSandbox, CreatedSandbox, DestroySandbox, Destroyed, Explain, Explanation, ListProfiles, ListSandboxes,
    Profiles, SandboxInfo, SandboxState, Sandboxes, ShowProfile, ShownProfile, UseSandbox,
};
use sandboxd_protocol::spec::Spec;
use sandboxd_protocol::{Error, Result};

use crate::client::Client;
use crate::sandbox::{Blueprint, Sandbox, network_rules};
use crate::{blocking, uncancelled};

pub async fn create_sandbox(client: &Client, request: CreateSandbox) -> Result<CreatedSandbox> {
    client.unrestricted("create another")?;
    let (worker, is_ephemeral) = (&client.worker, request.ephemeral);
    let lease = Blueprint::draw(worker, request).await?.build(worker).await?;
    let instance = lease.sandbox.enter(worker).await?.instance;
    let mut created = lease.sandbox.describe(&instance);
    created.warnings.extend(instance.take_news());
    if is_ephemeral {
        client.keep(lease)
    } else {
        lease.release()
    }
    Ok(created)
}

pub async fn use_sandbox(client: &Client, request: UseSandbox) -> Result<CreatedSandbox> {
    let sandbox = client.sandbox_or_stored(&request.sandbox_id).await?;
    let description = sandbox.describe(&sandbox.enter(&client.worker).await?.instance);
    client.choose(sandbox);
    if request.restrict {
        client.restrict();
    }
    Ok(description)
}

pub async fn list_sandboxes(client: &Client, _: ListSandboxes) -> Result<Sandboxes> {
    client.take_up_stored().await;
    let mut running: HashMap<String, usize> = HashMap::new();
    for process in
        client.worker.registry.list(None).iter().filter(|process| process.outcome().status == Status::Running)
    {
        *running.entry(process.sandbox_id.clone()).or_default() += 1;
    }
    let describe = |sandbox: &Arc<Sandbox>| {
        let described = sandbox.running().map(|instance| sandbox.describe(&instance));
        let unapplied_changes = sandbox.copy.as_ref().is_some_and(|copy| copy.had_changes());
        // One that is neither running nor kept is just starting or ending.
        (client.can_see(&sandbox.id) && (described.is_some() || unapplied_changes)).then(|| SandboxInfo {
            sandbox_id: sandbox.id.clone(),
            name: sandbox.name.clone(),
            state: if described.is_some() { SandboxState::Running } else { SandboxState::Stopped },
            workspace: sandbox.workspace.clone(),
            profile: sandbox.profile.clone(),
            processes: running.get(&sandbox.id).copied().unwrap_or(0),
            created_at: humantime::format_rfc3339_seconds(sandbox.created_at).to_string(),
            ports: described.iter().flat_map(|described| described.ports.clone()).collect(),
            enforced: described.map(|described| described.enforced),
            unapplied_changes,
            problem: sandbox.problem.clone(),
        })
    };
    let unreadable = client.unreadable_copies().into_iter().map(|(sandbox_id, cause)| SandboxInfo {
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
    Ok(Sandboxes { sandboxes: unreadable.chain(client.worker.sandboxes.all().iter().filter_map(describe)).collect() })
}

pub async fn destroy_sandbox(client: &Client, request: DestroySandbox) -> Result<Destroyed> {
    let DestroySandbox { sandbox_id, discard } = request;
    let (found, worker) = (client.sandbox_or_stored(&sandbox_id).await, client.worker.clone());
    if found.is_err() && discard && client.unreadable_copies().contains_key(&sandbox_id) {
        return worker.copies.remove_unreadable(sandbox_id).await.map(|()| Destroyed::default());
    }
    let sandbox = found?;
    client.unrestricted("destroy it")?;
    // A cancelled request must not leave it half destroyed.
    Ok(Destroyed { warnings: uncancelled(async move { sandbox.destroy(&worker, discard).await }).await? })
}

pub async fn explain(client: &Client, request: Explain) -> Result<Explanation> {
    let Explain { target, sandbox_id, sandbox } = request;
    if target.is_empty() || target.contains('\0') {
        return Err(Error::invalid("`target` is not a path or a host"));
    }
    let (view, caller_env, rules) = match client.spec_alone(sandbox_id.as_deref(), sandbox)? {
        Some(spec) => {
            let policy = decide(client, spec).await?;
            let rules = network_rules(&policy)?;
            (Arc::new(policy.view), policy.caller_env, rules)
        }
        None => {
            let instance =
                client.sandbox_or_default(sandbox_id.as_deref()).await?.enter(&client.worker).await?.instance;
            (instance.view.clone(), instance.caller_env.clone(), instance.network.rules.clone())
        }
    };
    if target.starts_with(['/', '.', '~']) {
        return blocking(move || Ok(explain_path(&view, &caller_env, &target))).await;
    }
    rules.explain(&target)
}

fn explain_path(view: &View, caller_env: &CallerEnv, target: &str) -> Explanation {
    let path = caller_env.expand(target, &view.workspace).unwrap_or_default();
    view.explain(&policy::locate(&path, Path::new("/")))
}

pub async fn list_profiles(client: &Client, request: ListProfiles) -> Result<Profiles> {
    client.unrestricted("list profiles")?;
    let (spec, context) = (Spec { caller_env: request.caller_env, ..Spec::default() }, client.worker.context.clone());
    blocking(move || {
        Ok(Profiles { profiles: sandboxd_policy::profile::list(&CallerEnv::new(&spec, &context).config_dir()) })
    })
    .await
}

pub async fn show_profile(client: &Client, request: ShowProfile) -> Result<ShownProfile> {
    client.unrestricted("give a spec")?;
    Ok(ShownProfile { profile: decide(client, request.sandbox).await?.profile.merged() })
}

/// The policy that a spec would give, without launching it.
async fn decide(client: &Client, spec: Spec) -> Result<Policy> {
    Ok(Blueprint::draw(&client.worker, CreateSandbox::from_spec(spec)).await?.policy)
}
