//! Puts a profile, the caller and the host together into all that a worker needs to launch a sandbox.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use sandbox_core::plan::{Identity, InsidePath, Limit, Limits, Plan};
use sandboxd_protocol::spec::{Need, Network, NetworkMode, ProfileFile, Spec};
use sandboxd_protocol::values::Size;
use sandboxd_protocol::{Error, Result};

use crate::context::{Account, Context};
use crate::environment::{self, CallerEnv};
use crate::granted::{self, GrantedFile};
use crate::guard_check::{self, Guard};
use crate::mount_fingerprint::MountFingerprint;
use crate::profile::Profile;
use crate::view::View;
use crate::{generated, layout, limits, resolve};

/// Whether root's grants are to be ID-mapped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mapping {
    Try,
    /// A launcher has found that these filesystems cannot be ID-mapped.
    Impossible,
}

/// All that a worker needs to launch a sandbox and to run commands in it.
#[derive(Debug)]
pub struct Policy {
    pub profile: Profile,
    pub view: View,
    pub plan: Plan,
    /// From [`Profile::network`].
    pub network_rules: Network,
    /// One for each host mount in the plan.
    pub sources: Vec<OwnedFd>,
    /// Identifies the mounted host files, so that a started sandbox can be reused. A copy-on-write sandbox has none,
    /// since it is never reused.
    pub fingerprint: Option<MountFingerprint>,
    /// The variables that commands start with.
    pub env: BTreeMap<String, String>,
    pub caller_env: CallerEnv,
    pub guards: Vec<Guard>,
    pub granted: Vec<GrantedFile>,
}

impl Policy {
    pub fn new(spec: &Spec, context: &Context, mapping: Mapping) -> Result<Self> {
        let caller_env = CallerEnv::new(spec, context);
        let workspace = spec.workspace.as_deref().map(resolve::open_workspace).transpose()?;
        let profile = Profile::load(spec, &caller_env.config_dir(), workspace.as_ref().map(|found| &*found.path))?;
        let limits = limits(&profile)?;
        let (identity, account) = identity(spec, context, mapping)?;
        let network_rules = profile.network()?;
        let network = network_rules.mode.unwrap_or(NetworkMode::None);
        let umask = spec.umask.unwrap_or(0o022);
        if umask > 0o777 {
            return Err(Error::invalid(format!("a umask of {umask} is too large; octal 022 is 18")));
        }

        let mut resolved = resolve::resolve(&profile, workspace, &caller_env, context, identity)?;
        let files = generated::files(&profile, &caller_env, &account, network, &mut resolved.links);
        let granted = granted::list(&resolved.view, &resolved.host_fds);
        let (mounts, sources) = layout::mounts(&resolved.view, resolved.host_fds, &resolved.links, files)?;
        let plan = Plan {
            identity,
            mounts,
            workspace: InsidePath::new(&resolved.view.workspace)?,
            network,
            limits,
            landlock: profile.get(|file| file.layers.landlock).unwrap_or(Need::Required),
            umask,
        };
        plan.check(&context.caller, sources.len() + usize::from(plan.has_copy()))?;
        let env = environment::for_commands(&profile, &caller_env, &account)?;
        let (guards, fingerprint) = (
            guard_check::list(&resolved.view),
            MountFingerprint::of(&plan.mounts, &sources).filter(|_| !plan.has_copy()),
        );
        Ok(Self {
            guards,
            granted,
            view: resolved.view,
            profile,
            plan,
            network_rules,
            sources,
            fingerprint,
            env,
            caller_env,
        })
    }
}

fn identity(spec: &Spec, context: &Context, mapping: Mapping) -> Result<(Identity, Account)> {
    let own = context.account.clone();
    match (context.caller.uid, spec.user, mapping) {
        (0, Some(0 | u32::MAX), _) => Err(Error::denied("no command runs as uid 0; name another user, or none")),
        (0, Some(uid), _) => {
            let account = Account::of(uid, None);
            let gid = if account.gid == 0 { uid } else { account.gid };
            Ok((Identity::User { uid, gid }, Account { gid, ..account }))
        }
        (0, None, Mapping::Try) => {
            Ok((Identity::Reserved, Account::unlisted(context.reserved_id, context.reserved_id)))
        }
        (0, None, Mapping::Impossible) => Ok((Identity::Root, own)),
        (caller, Some(uid), _) if uid != caller => {
            Err(Error::denied(format!("only root can run commands as another user; yours run as uid {caller}")))
        }
        _ => Ok((Identity::Caller, own)),
    }
}

fn limits(profile: &Profile) -> Result<Limits> {
    let total = sandbox_core::sys::total_memory();
    let least_memory = Size::Bytes(limits::LEAST_MEMORY);
    let size = |key, size: Option<Size>, least: Size| match size {
        Some(size) if size.bytes(total) < least.bytes(total) => Err(profile.blame(
            key,
            Error::invalid(format!("limits.{key} of {size} is below the least, {least}; a bare number is in bytes")),
        )),
        _ => Ok(size.map(|size| size.bytes(total))),
    };
    let own = &profile.own.limits;
    size("memory", own.memory, least_memory)?;
    let out_of_range =
        |key, range: String| Err(profile.blame(key, Error::invalid(format!("limits.{key} must be {range}"))));
    // The upper ends are the kernel's.
    if own.pids.is_some_and(|pids| !(limits::LEAST_PIDS..=1 << 22).contains(&pids)) {
        return out_of_range("pids", format!("from {} to {}", limits::LEAST_PIDS, 1 << 22));
    }
    if own.cpus.is_some_and(|cpus| !(limits::LEAST_CPUS..=8192.0).contains(&cpus)) {
        return out_of_range("cpus", format!("from {} to 8192", limits::LEAST_CPUS));
    }
    Ok(Limits {
        memory: limit(profile, |file| Some(file.limits.memory?.bytes(total))),
        cpus: limit(profile, |file| file.limits.cpus),
        pids: limit(profile, |file| file.limits.pids),
        tmp: size("tmp", profile.get(|file| file.limits.tmp), Size::Bytes(1 << 20))?,
    })
}

fn limit<T>(profile: &Profile, key: impl Fn(&ProfileFile) -> Option<T>) -> Option<Limit<T>> {
    let default_need = profile.get(|file| file.layers.cgroup).unwrap_or(Need::Required);
    let asked = key(&profile.own).map(|value| Limit { value, need: Need::Required });
    asked.or_else(|| key(profile.built_in).map(|value| Limit { value, need: default_need }))
}
