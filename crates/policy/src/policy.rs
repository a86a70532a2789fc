//! Puts a profile, the caller and the host together into all that a worker needs to launch a sandbox.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use sandbox_core::plan::{Identity, InsidePath, Limit, Limits, Plan, Privilege, SSH_AGENT, Saved};
use sandboxd_protocol::spec::{Need, Network, NetworkMode, ProfileFile, Spec};
use sandboxd_protocol::values::Size;
use sandboxd_protocol::{Error, Result};
use sandboxd_storage::caches::{Caches, Workspace};

use crate::context::{Account, Context};
use crate::environment::{self, CallerEnv};
use crate::git::{CommitLog, Repository, Watch};
use crate::granted::{self, GrantedFile};
use crate::guard_check::{self, Guard};
use crate::mount_fingerprint::MountFingerprint;
use crate::profile::Profile;
use crate::resolve::Resolved;
use crate::scratch::StrayFiles;
use crate::secret_sources::Source;
use crate::secrets::Secrets;
use crate::settled::{NamedGrant, Settled};
use crate::stored::{CacheWrites, NamedHome};
use crate::system::OwnSystem;
use crate::system_plan::{self, Files};
use crate::trust_store::TrustStore;
use crate::view::{SystemKind, View};
use crate::widen::Paths;
use crate::{generated, inputs, layout, limits, placed, resolve, ssh_agent};

/// Whether root's grants are to be ID-mapped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mapping {
    Try,
    /// A launcher has found that these filesystems cannot be ID-mapped.
    Impossible,
}

/// All that a worker needs to launch a sandbox and to run commands in it.
#[derive(Debug, Clone)]
pub struct Policy {
    pub profile: Arc<Profile>,
    pub view: Arc<View>,
    /// For widening.
    pub paths: Arc<Paths>,
    pub plan: Arc<Plan>,
    /// The host path of each of the plan's mounts.
    pub(crate) origins: Arc<[PathBuf]>,
    /// If the plan has one.
    pub system: Option<OwnSystem>,
    /// `limits.disk`, in bytes.
    pub disk: Option<u64>,
    /// From [`Profile::network`].
    pub network_rules: Network,
    /// The plan's descriptors, but for those of a named home and [the further ones](Plan::further_descriptors).
    pub sources: Vec<Arc<OwnedFd>>,
    /// Identifies the mounted host files, to tell whether a sandbox that was made ahead fits. A sandbox with a copy
    /// or a named home has none, since it is never made ahead.
    pub fingerprint: Option<MountFingerprint>,
    /// The variables that commands start with.
    pub env: Arc<BTreeMap<String, String>>,
    /// The names of the caller's variables that went into `env`.
    pub(crate) inherited: Arc<BTreeSet<String>>,
    /// Without the values of `secrets`.
    pub caller_env: Arc<CallerEnv>,
    pub secrets: Secrets,
    /// If it has a secret.
    pub trust_store: Option<Arc<TrustStore>>,
    /// The socket of the caller's agent, if the sandbox is to use that.
    pub ssh_agent: Option<Result<Arc<OwnedFd>>>,
    pub guards: Vec<Guard>,
    pub granted: Vec<GrantedFile>,
    /// Those of `env` that hold the user's settings, without their secrets.
    pub settings_env: Arc<BTreeMap<String, String>>,
    /// About files of the caller's that were passed over.
    pub warnings: Vec<String>,
    /// Keeps the caches that are mounted from being pruned.
    pub caches: Option<Arc<Caches>>,
    pub(crate) cache_owner: Option<Workspace>,
    pub cache_writes: Option<Arc<CacheWrites>>,
    pub named_home: Option<NamedHome>,
    pub strays: StrayFiles,
    /// If commands can change the workspace's repository.
    pub repository: Option<Watch>,
    /// If the user signs commits, and git in the sandbox does not.
    pub commit_log: Option<CommitLog>,
    /// Warnings about added grants that are not as they were.
    pub left_out: Vec<String>,
}

impl Policy {
    /// `added` are the grants that the sandbox was given while it ran before.
    pub fn new(spec: &Spec, added: BTreeSet<NamedGrant>, context: &Context, mapping: Mapping) -> Result<Self> {
        let mut caller_env = CallerEnv::new(spec, context);
        let workspace = spec.workspace.as_deref().map(resolve::open_workspace).transpose()?;
        let profile = Profile::load(spec, &caller_env.config_dir(), workspace.as_ref().map(|found| &*found.path))?;
        let limits = limits(&profile)?;
        let (identity, account) = identity(spec, context, mapping)?;
        let (disk, mut system_warnings) = (disk(&profile)?, Vec::new());
        let system = OwnSystem::choose(&profile, context, &mut system_warnings)?;
        let account = if system.is_some() { Account::root() } else { account };
        let network_rules = profile.network()?;
        let network = network_rules.mode.unwrap_or(NetworkMode::None);
        let umask = spec.umask.unwrap_or(0o022);
        if umask > 0o777 {
            return Err(Error::invalid(format!("a umask of {umask} is too large; octal 022 is 18")));
        }

        let added = Settled { grants: added, covers: Vec::new() };
        let Resolved {
            mut view,
            sources,
            links,
            mut files,
            mut variables,
            shown_files,
            mut warnings,
            caches,
            cache_owner,
            repository,
            config_copies,
            drops_signing,
            mut settled,
            left_out,
            mounted,
            system_paths: _,
        } = resolve::resolve(&profile, &added, workspace, &caller_env, context, (identity, system.as_ref()))?;
        settled.grants.extend(added.grants);
        let secret_sources = Source::list(&profile, &caller_env, &view);
        files.extend(generated::files(&view, &account, network, context.privilege));
        let secrets = Secrets::find(&profile, &spec.secret_values, &caller_env, &view)?;
        secrets.remove_from(&mut variables);
        warnings.extend(secrets.values.keep_out_of_settings(&mut files, &config_copies, shown_files, &mut view));
        view.secret_paths.extend(secret_sources.iter().filter_map(Source::hidden));
        let of_system = system.as_ref().map(|system| (system.kind(), Vec::from_iter(system.variables())));
        let mut env = environment::for_commands(&profile, &caller_env, &account, &variables, of_system)?;
        secrets.put_placeholders(&mut env, &profile)?;
        secrets.remove_from(&mut caller_env.variables);
        let is_stored = |(name, value): &(&String, &String)| env.get(*name) == Some(*value);
        let inherited = caller_env.variables.iter().filter(is_stored).map(|(name, _)| name.clone());
        let inherited = Arc::new(inherited.collect());
        let has_secrets = !secrets.values.0.is_empty();
        let trust_store = has_secrets.then(|| TrustStore::new(&view, &mut env, &mut files)).transpose()?;
        let mut system_files = Files::default();
        let is_for_a_build = system.as_ref().is_some_and(OwnSystem::is_for_a_build);
        if has_secrets && view.system == Some(SystemKind::Image) {
            TrustStore::name_for_git(&mut env);
            // `update-ca-certificates` would copy the sandbox's authority into the layer.
            if !is_for_a_build {
                TrustStore::add_to_image(&mut system_files);
            }
        }
        let ssh_agent = profile.has_ssh_agent().then(|| ssh_agent::open(&caller_env, &view).map(Arc::new));
        // A policy that is kept holds no descriptor.
        ssh_agent.iter().for_each(|_| inputs::give_up());
        env.extend(ssh_agent.iter().map(|_| (ssh_agent::VARIABLE.to_owned(), SSH_AGENT.to_owned())));
        let named_home = NamedHome::of(&profile, &view, &mut files);
        let mut granted = granted::list(&view, &sources.host);
        let mut guards = guard_check::list(&view, &repository, &profile, &caller_env);
        for (own, sources) in &mounted {
            granted.extend(granted::list(own, &sources.host));
            guards.extend(guard_check::list(own, &Repository::default(), &profile, &caller_env));
        }
        let mut placed = placed::in_place(layout::mounts(&view, sources, &links, files)?);
        placed::move_trees(&mut placed, &view, mounted)?;
        // Changes on a disk of their own could not be moved to the store of images.
        let loop_disk = disk.filter(|_| context.privilege == Privilege::Privileged && !is_for_a_build);
        let system_plan =
            system.as_ref().map(|it| system_plan::plan(it, &view, &mut placed, system_files, network, loop_disk));
        let (mounts, origins, sources) = placed::finish(placed)?;
        let of_image = system.as_ref().and_then(OwnSystem::working_dir).filter(|_| !view.is_workspace_placed);
        system_warnings.extend(system.as_ref().and_then(|system| system.check_user(&view)));
        let plan = Plan {
            identity,
            mounts,
            workspace: InsidePath::new(&of_image.unwrap_or_else(|| view.inside(&view.workspace)))?,
            network,
            holds_connections: network_rules.ask == Some(true),
            ssh_agent: ssh_agent.is_some(),
            limits,
            landlock: profile.get(|file| file.layers.landlock).unwrap_or(Need::Required),
            umask,
            nested: profile.get(|file| file.system.nested) == Some(true),
            system: system_plan.transpose()?,
            saved: Saved::default(),
        };
        plan.check(&context.caller, sources.len() + plan.further_descriptors() + usize::from(named_home.is_some()))?;
        let can_be_reused = !plan.has_copy() && named_home.is_none();
        let (view, image) = (Arc::new(view), system.as_ref().and_then(|it| Some(it.image.as_ref()?.stamp)));
        let cache_writes = cache_owner.clone().and_then(|it| CacheWrites::of(it, &profile, &caller_env, &view, &plan));
        Ok(Self {
            paths: Arc::new(Paths::new(view.clone(), &plan, &profile, settled, secret_sources)),
            env: env.into(),
            inherited,
            trust_store,
            ssh_agent,
            settings_env: variables.into(),
            fingerprint: can_be_reused
                .then(|| MountFingerprint::of((&plan.mounts, &origins), &sources, cache_owner.as_ref(), image))
                .flatten(),
            guards,
            origins: origins.into(),
            system,
            disk,
            granted,
            warnings: [profile.warnings.clone(), warnings, system_warnings, secrets.warnings().collect()].concat(),
            secrets,
            caches: caches.map(Arc::new),
            cache_owner,
            cache_writes: cache_writes.map(Arc::new),
            named_home,
            strays: StrayFiles::new(&view, &plan),
            commit_log: repository.git_dir.as_deref().filter(|_| drops_signing).map(CommitLog::new),
            repository: (!view.git_dirs.is_empty()).then(|| Watch::new(repository, config_copies)),
            left_out,
            view,
            profile: profile.into(),
            plan: plan.into(),
            network_rules,
            sources: sources.into_iter().map(Arc::new).collect(),
            caller_env: caller_env.into(),
        })
    }

    /// The caller's variables that it takes to decide this policy again, and that may be stored.
    pub fn variables_to_store(&self) -> BTreeMap<String, String> {
        let ProfileFile { filesystem, secrets, .. } = self.profile.merged();
        let in_paths = serde_json::to_string(&(filesystem, secrets)).unwrap_or_default().replace(['{', '}'], "");
        let is_proxy =
            |name: &str| self.plan.network == NetworkMode::Allowlist && name.to_lowercase().ends_with("_proxy");
        let mut variables = self.caller_env.variables.clone();
        // Where commands get another value, the caller's may have a secret in it.
        variables.retain(|name, _| {
            self.inherited.contains(name)
                || (self.ssh_agent.is_some() && name == ssh_agent::VARIABLE)
                || ["HOME", "PATH"].contains(&name.as_str())
                || is_proxy(name)
                || in_paths.contains(&format!("\"${name}"))
                || sandboxd_settings::locates_a_file(name)
        });
        let cleaned = self.settings_env.iter().filter(|(name, _)| !variables.contains_key(*name));
        variables.extend(Vec::from_iter(cleaned.map(|(name, value)| (name.clone(), value.clone()))));
        variables
    }
}

fn identity(spec: &Spec, context: &Context, mapping: Mapping) -> Result<(Identity, Account)> {
    let own = context.account.clone();
    match (context.caller.uid, spec.user, mapping) {
        (0, Some(0 | u32::MAX), _) => Err(Error::denied("no command runs as uid 0; name another user, or none")),
        (0, Some(uid), _) => {
            // The name service may ask a server.
            inputs::give_up();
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
    if matches!(own.caches, Some(Size::Percent(_))) {
        return Err(
            profile.blame("caches", Error::invalid("limits.caches is room on disk; give it as a size, such as 10G"))
        );
    }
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

fn disk(profile: &Profile) -> Result<Option<u64>> {
    match profile.get(|file| file.limits.disk) {
        None => Ok(None),
        Some(Size::Bytes(bytes)) if bytes >= limits::LEAST_DISK => Ok(Some(bytes)),
        Some(size) => {
            let least = Size::Bytes(limits::LEAST_DISK);
            let problem =
                format!("limits.disk of {size} is not a size from {least} up, such as 10G; a bare number is in bytes");
            Err(profile.blame("disk", Error::invalid(problem)))
        }
    }
}

fn limit<T>(profile: &Profile, key: impl Fn(&ProfileFile) -> Option<T>) -> Option<Limit<T>> {
    let default_need = profile.get(|file| file.layers.cgroup).unwrap_or(Need::Required);
    let asked = key(&profile.own).map(|value| Limit { value, need: Need::Required });
    asked.or_else(|| key(profile.built_in).map(|value| Limit { value, need: default_need }))
}
