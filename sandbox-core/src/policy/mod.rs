//! From a spec to a plan. This runs in the worker, so every path is opened with the caller's own rights.
//!
//! `survey` looks at the host, [`View`] holds what was decided, and `layout` turns it into mounts.

mod environment;
mod footing;
mod generated;
mod git;
mod granted;
mod layout;
mod paths;
mod root_only;
mod survey;
mod view;
mod watch;
pub mod worktrees;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use sandboxd_protocol::spec::{Need, Network, NetworkMode, ProfileFile, Spec};
use sandboxd_protocol::values::Size;
use sandboxd_protocol::{Error, Result};

pub use self::environment::{Account, Surroundings, check_variable};
pub use self::footing::Footing;
pub use self::granted::GrantedFile;
pub use self::view::{Cover, CoverKind, Grant, GrantKind, Rule, View};
pub use self::watch::Watch;
use crate::bounds;
use crate::plan::{AbsPath, Caller, Identity, Limit, Limits, Plan};
use crate::profile::Profile;

/// The workspace of a sandbox that was given none.
pub const PRIVATE_WORKSPACE: &str = "/workspace";

/// What a worker knows that no spec can change.
#[derive(Debug, Clone)]
pub struct Context {
    pub caller: Caller,
    pub account: Account,
    pub reserved_id: u32,
    /// The daemon's socket and state directory.
    pub daemon_paths: Vec<PathBuf>,
    /// For clients that send no environment.
    pub default_env: BTreeMap<String, String>,
}

/// Whether root's grants are to be ID-mapped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mapping {
    Try,
    /// A launcher has found that they cannot be.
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
    /// What the mounts stand on. A copy has none, since its changes are its own.
    pub footing: Option<Footing>,
    /// What commands start with.
    pub env: BTreeMap<String, String>,
    pub surroundings: Surroundings,
    pub watch: Watch,
    pub granted: Vec<GrantedFile>,
}

impl Policy {
    pub fn new(spec: &Spec, context: &Context, mapping: Mapping) -> Result<Self> {
        let surroundings = Surroundings::new(spec, context);
        let workspace = spec.workspace.as_deref().map(survey::open_workspace).transpose()?;
        let profile = Profile::load(spec, &surroundings.config_dir(), workspace.as_ref().map(|found| &*found.path))?;
        let limits = limits(&profile)?;
        let (identity, account) = identity(spec, context, mapping)?;
        let network_rules = profile.network()?;
        let network = network_rules.mode.unwrap_or(NetworkMode::None);
        let umask = spec.umask.unwrap_or(0o022);
        if umask > 0o777 {
            return Err(Error::invalid(format!("a umask of {umask} is too large; octal 022 is 18")));
        }

        let mut survey = survey::survey(&profile, workspace, &surroundings, context, identity)?;
        let files = generated::files(&profile, &surroundings, &account, network, &mut survey.links);
        let granted = granted::list(&survey.view, &survey.sources);
        let (mounts, sources) = layout::mounts(&survey.view, survey.sources, &survey.links, files)?;
        let plan = Plan {
            identity,
            mounts,
            workspace: AbsPath::new(&survey.view.workspace)?,
            network,
            limits,
            landlock: profile.get(|file| file.layers.landlock).unwrap_or(Need::Required),
            umask,
        };
        plan.check(&context.caller, sources.len() + usize::from(plan.has_copy()))?;
        let env = environment::for_commands(&profile, &surroundings, &account)?;
        let (watch, footing) =
            (Watch::new(&survey.view), Footing::of(&plan.mounts, &sources).filter(|_| !plan.has_copy()));
        Ok(Self {
            watch,
            granted,
            view: survey.view,
            profile,
            plan,
            network_rules,
            sources,
            footing,
            env,
            surroundings,
        })
    }
}

/// The path that a command in `cwd` means by `written`, with the host's links resolved as far as it exists.
pub fn locate(written: &Path, cwd: &Path) -> PathBuf {
    paths::resolve_existing_part(&cwd.join(written))
}

/// Opens a new or empty file on the host for the worker to write, where no command could have redirected it.
pub fn open_for_output(view: &View, path: &Path) -> Result<std::fs::File> {
    let failed = |cause: std::io::Error| Error::io(format!("create {}", path.display()), cause);
    let (resolved, links) = paths::walk(path).map_err(failed)?;
    if let Some(link) = links.iter().find(|link| view.has_writable_parent(&link.at)) {
        return Err(Error::denied(format!(
            "{} is a link that a command could have made; name the real path",
            link.at.display()
        )));
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = rustix::fs::openat2(CWD, &resolved, flags, Mode::from(0o600), ResolveFlags::NO_SYMLINKS);
    let file = std::fs::File::from(file.map_err(|cause| failed(cause.into()))?);
    match file.metadata().map_err(failed)? {
        metadata if metadata.is_file() && metadata.len() == 0 => Ok(file),
        _ => Err(Error::conflict(format!(
            "{} exists and is not an empty file; remove it or name another",
            path.display()
        ))),
    }
}

pub fn total_memory() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram * u64::from(machine.mem_unit)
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
    let total = total_memory();
    let least_memory = Size::Bytes(bounds::LEAST_MEMORY);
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
    if own.pids.is_some_and(|pids| !(bounds::LEAST_PIDS..=1 << 22).contains(&pids)) {
        return out_of_range("pids", format!("from {} to {}", bounds::LEAST_PIDS, 1 << 22));
    }
    if own.cpus.is_some_and(|cpus| !(bounds::LEAST_CPUS..=8192.0).contains(&cpus)) {
        return out_of_range("cpus", format!("from {} to 8192", bounds::LEAST_CPUS));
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
