//! The flags that describe a sandbox, and how they become a [`Spec`].

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use sandboxd_protocol::approval;
use sandboxd_protocol::project::PROFILE_VARIABLE;
use sandboxd_protocol::spec::{Env, Filesystem, Limits, Mount, Network, NetworkMode, Spec, System, WorkspaceAccess};
use sandboxd_protocol::values::Size;

use crate::daemon::bridge::Caller;
use crate::daemon::remote;
use crate::{name_service, output, secrets, workspace};

#[derive(Clone, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Sandbox")]
pub struct SpecArgs {
    /// default, read-only, strict, claude, codex, gemini, opencode, a name of your own, or a path to a TOML file
    /// [default: $SBX_PROFILE, the workspace's trusted sbx.toml, your own default.toml, else default]
    #[arg(long, value_name = "NAME|FILE")]
    pub profile: Option<String>,
    /// The writable directory [default: the git work tree around here, else the current directory]
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// Show the workspace at this path [default: at its own]
    #[arg(long, value_name = "PATH")]
    workspace_at: Option<String>,
    /// Give it an empty workspace of its own, and none of the host's
    #[arg(long, conflicts_with_all = ["workspace", "cow"])]
    no_workspace: bool,
    /// Use a private copy of this image as the root filesystem, and pull it if it is missing
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// Start with the files of a snapshot, and with its image and its workspace if it holds those
    #[arg(long, value_name = "SNAPSHOT", conflicts_with = "no_workspace")]
    from: Option<String>,
    /// Be root inside, on a private copy of the system
    #[arg(long)]
    root: bool,
    /// Show a path at another one, writable unless `:ro` follows
    #[arg(long, value_name = "SRC:DST[:ro]", value_parser = mount)]
    mount: Vec<Mount>,
    /// Show a path read-only
    #[arg(long, value_name = "PATH")]
    ro: Vec<PathBuf>,
    /// Show a path writable
    #[arg(long, value_name = "PATH")]
    rw: Vec<PathBuf>,
    /// Make a path unreadable
    #[arg(long, value_name = "PATH")]
    hide: Vec<PathBuf>,
    /// Let it use a device, such as /dev/kvm
    #[arg(long, value_name = "PATH")]
    device: Vec<PathBuf>,
    /// Use a home directory that lasts, shared by the sandboxes that name it
    #[arg(long, value_name = "NAME")]
    home: Option<String>,
    #[command(flatten)]
    limits: LimitArgs,
    /// For root: run as this user
    #[arg(long, value_name = "UID")]
    user: Option<String>,
    #[command(flatten)]
    network: NetworkArgs,
    /// Let it make namespaces and mounts, as bubblewrap, Chromium and agents' own sandboxes do
    #[arg(long)]
    nested: bool,
    /// Work on a copy of the workspace, to review with `sbx diff` and take with `sbx apply`
    #[arg(long)]
    cow: bool,
    /// When to ask a person: off, auto (dangerous commands) or ask (all but read-only ones)
    #[arg(long, value_name = "MODE", value_parser = word::<approval::Mode>)]
    pub approval: Option<approval::Mode>,
    #[command(flatten)]
    pub place: PlaceArgs,
}

#[derive(Clone, Default, PartialEq, clap::Args)]
struct LimitArgs {
    /// Limit memory, such as 512M or 2G
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// Limit CPU time to this many cores
    #[arg(long, value_name = "N")]
    cpus: Option<f64>,
    /// Limit processes and threads
    #[arg(long, value_name = "N")]
    pids: Option<u32>,
    /// Room in /tmp and the home directory [default: half of the memory limit]
    #[arg(long, value_name = "SIZE")]
    tmp_size: Option<Size>,
    /// Limit what it stores on disk, such as 10G
    #[arg(long, value_name = "SIZE")]
    disk: Option<Size>,
}

#[derive(Clone, Default, PartialEq, clap::Args)]
struct NetworkArgs {
    /// The network: none (the sandbox's own loopback), allowlist or host
    #[arg(long, value_name = "MODE", value_parser = word::<NetworkMode>)]
    net: Option<NetworkMode>,
    /// Let it reach a host, on ports 80 and 443 unless one is named. `*.example.org` is any name below
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<String>,
    /// Pin a name to an address on the host's side
    #[arg(long, value_name = "NAME:IP", value_parser = pin)]
    add_host: Vec<(String, String)>,
    /// Publish a port on the host's 127.0.0.1
    #[arg(short, long, value_name = "HOSTPORT:PORT")]
    publish: Vec<String>,
    /// Let a trusted command reach any public host, and print the profile lines that it needed
    #[arg(long)]
    learn: bool,
    /// Hold a connection to any other public host, and ask you
    #[arg(long)]
    ask: bool,
    /// Let it use the key in your variable NAME in requests to this host, without being able to read it
    #[arg(long, value_name = "NAME@HOST[:PORT]")]
    secret: Vec<String>,
    /// Let it sign with the keys in your SSH agent
    #[arg(long)]
    ssh_agent: bool,
}

// Those of the flags that apply to the commands of a build.
#[derive(clap::Args)]
#[command(next_help_heading = "Sandbox of each RUN")]
pub struct BuildSpecArgs {
    /// The profile whose network, secrets, limits, approval and hidden paths apply [default: as for `sbx run`]
    #[arg(long, value_name = "NAME|FILE")]
    profile: Option<String>,
    #[command(flatten)]
    limits: LimitArgs,
    #[command(flatten)]
    network: NetworkArgs,
    /// When to ask a person: off, auto (dangerous commands) or ask (all but read-only ones)
    #[arg(long, value_name = "MODE", value_parser = word::<approval::Mode>)]
    approval: Option<approval::Mode>,
}

// The flags that also apply to a command in a sandbox that exists.
#[derive(Clone, Default, PartialEq, clap::Args)]
pub struct PlaceArgs {
    /// Start in this directory [default: the current one, if it is in the workspace]
    #[arg(short = 'w', long = "workdir", value_name = "CWD")]
    cwd: Option<PathBuf>,
    /// Set a variable, or pass on your own
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Run as this user of an image, or of a sandbox with --root
    #[arg(long = "as", value_name = "USER[:GROUP]")]
    pub as_user: Option<String>,
}

impl SpecArgs {
    /// Paths become absolute, from the current directory. With `--host`, nothing of this machine goes in.
    pub fn to_spec(&self) -> Result<Spec> {
        let paths = |paths: &[PathBuf]| paths.iter().map(|path| absolute(path)).collect::<Result<Vec<_>>>();
        let profile = self.profile.as_deref().map(|name| profile("--profile", name)).transpose()?;
        let user = self.user.as_deref().map(user_id).transpose()?;
        let workspace_is_fallback = self.from.is_some() && self.workspace.is_none();
        let workspace = match self.no_workspace {
            true => None,
            false if workspace_is_fallback => workspace::choose_quietly()?.as_deref().map(absolute).transpose()?,
            false => workspace(self.workspace.as_deref())?,
        };
        let mounts = self.mount.iter().map(|it| Ok(Mount { from: absolute(Path::new(&it.from))?, ..it.clone() }));
        let is_missing = |path: &&PathBuf| {
            path.is_relative() && !path.starts_with("~") && remote().is_none() && path.symlink_metadata().is_err()
        };
        for path in self.hide.iter().filter(is_missing) {
            output::note(format!("warning: `--hide {}` hides nothing: it is not in this directory", path.display()));
        }
        let secrets = secrets::from_flags(&self.network.secret)?;
        let Caller { mut env, umask } = caller();
        if profile.is_none() {
            env.extend(profile_variable()?);
        }
        Ok(Spec {
            find_profile: profile.is_none(),
            profile,
            workspace,
            from_snapshot: self.from.clone(),
            workspace_is_fallback,
            // `pull::call` pulls it, with the user's login and a progress bar.
            pull: Some(false),
            user,
            umask: Some(umask),
            caller_env: Some(env),
            filesystem: Filesystem {
                read: paths(&self.ro)?,
                write: paths(&self.rw)?,
                hide: paths(&self.hide)?,
                mounts: mounts.collect::<Result<_>>()?,
                workspace_at: self.workspace_at.clone(),
                devices: paths(&self.device)?,
                named_home: self.home.clone(),
                copy_on_write: self.cow.then_some(true),
                ..Filesystem::default()
            },
            network: self.network.to_keys(),
            secret_values: secrets::own_values(&secrets),
            secrets,
            system: System {
                image: self.image.clone(),
                root: self.root.then_some(true),
                nested: self.nested.then_some(true),
            },
            approval: approval::Approval { mode: self.approval, ..Default::default() },
            env: Env { set: self.place.variables(), ..Env::default() },
            limits: self.limits.to_keys(),
            ..Spec::default()
        })
    }
}

impl LimitArgs {
    fn to_keys(&self) -> Limits {
        Limits {
            memory: self.memory,
            cpus: self.cpus,
            pids: self.pids,
            tmp: self.tmp_size,
            caches: None,
            disk: self.disk,
        }
    }
}

impl NetworkArgs {
    fn to_keys(&self) -> Network {
        Network {
            mode: self.net,
            allow: self.allow.clone(),
            deny: Vec::new(),
            hosts: self.add_host.iter().cloned().collect(),
            publish: self.publish.clone(),
            learn: self.learn.then_some(true),
            ask: self.ask.then_some(true),
            ask_timeout_secs: None,
            ssh_agent: self.ssh_agent.then_some(true),
        }
    }
}

impl BuildSpecArgs {
    /// Its workspace is that of `sbx run` from here, so that it gets the same profile.
    pub fn into_spec(self) -> Result<Spec> {
        let Self { profile, limits, network, approval } = self;
        let workspace = workspace::choose_quietly()?;
        SpecArgs {
            profile,
            no_workspace: workspace.is_none(),
            workspace,
            limits,
            network,
            approval,
            ..SpecArgs::default()
        }
        .to_spec()
    }
}

impl PlaceArgs {
    pub fn variables(&self) -> BTreeMap<String, String> {
        let variables = variables("-e", &self.env);
        secrets::suggest_for(&variables);
        variables
    }

    /// The `caller_dir` and the `cwd` of a request, from which the daemon chooses where a command starts.
    pub fn directories(&self) -> Result<(Option<String>, Option<String>)> {
        let here = std::env::current_dir().ok().filter(|_| remote().is_none());
        Ok((
            here.and_then(|here| here.into_os_string().into_string().ok()),
            self.cwd.as_deref().map(unicode).transpose()?,
        ))
    }

    /// Where a command starts if the workspace is shown at its own path. A relative `-w` is from where it would have started.
    pub fn directory(&self, workspace: Option<&str>) -> Result<Option<String>> {
        let local = workspace.filter(|_| remote().is_none());
        let workspace = local.and_then(|workspace| Path::new(workspace).canonicalize().ok());
        let here = std::env::current_dir().ok().filter(|here| workspace.is_some_and(|top| here.starts_with(top)));
        let cwd = match (here, &self.cwd) {
            (Some(here), Some(named)) if !named.starts_with("~") => Some(here.join(named)),
            (here, named) => named.clone().or(here),
        };
        cwd.as_deref().map(unicode).transpose()
    }

    pub fn has_directory(&self) -> bool {
        self.cwd.is_some()
    }
}

/// From the `NAME[=VALUE]` of a flag. A name alone that is not set here sets nothing, as in `docker run`.
pub fn variables(flag: &str, entries: &[String]) -> BTreeMap<String, String> {
    let variable = |entry: &String| match entry.split_once('=') {
        Some((name, value)) => Some((name.to_owned(), value.to_owned())),
        None => match std::env::var_os(entry)?.into_string() {
            Ok(value) => Some((entry.clone(), value)),
            Err(_) => {
                output::note(format!("warning: `{flag} {entry}` passes nothing, as its value is not UTF-8; encode it"));
                None
            }
        },
    };
    entries.iter().filter_map(variable).collect()
}

/// The variables that a profile is read against: this process's, or with `--host` those of the login there.
pub fn own_environment() -> BTreeMap<String, String> {
    caller().env
}

/// The umask that files are made with: this process's, or with `--host` that of the login there.
pub fn own_umask() -> u32 {
    caller().umask
}

/// The directory that `--workspace` names, or else the one around here.
pub fn workspace(named: Option<&Path>) -> Result<Option<String>> {
    match named {
        Some(named) => anchored("--workspace", named).map(Some),
        None => workspace::choose()?.as_deref().map(absolute).transpose(),
    }
}

/// A path for the daemon, which expands `~` itself. With `--host`, a relative one stays so, and is from the workspace.
pub fn absolute(path: &Path) -> Result<String> {
    if path.starts_with("~") {
        return unicode(path);
    }
    if remote().is_some() {
        return unicode(&Path::new(".").join(path).components().collect::<PathBuf>());
    }
    unicode(&std::path::absolute(path).with_context(|| format!("find `{}`", path.display()))?)
}

/// The caller's environment and umask. After a failed `--host` login they are empty, and never sent: the connection
/// reports that failure.
fn caller() -> Caller {
    remote().map_or_else(Caller::this_process, |remote| remote.caller().cloned().unwrap_or_default())
}

/// A profile's name as it is, and its file as an absolute path.
fn profile(flag: &str, name: &str) -> Result<String> {
    let is_file = name.contains('/') || (name.ends_with(".toml") && (remote().is_some() || Path::new(name).exists()));
    if is_file { anchored(flag, Path::new(name)) } else { Ok(name.to_owned()) }
}

/// This process's `SBX_PROFILE`, as the daemon takes it. Like the flag that it stands for, it also holds with `--host`.
pub fn profile_variable() -> Result<Option<(String, String)>> {
    let Some(value) = std::env::var_os(PROFILE_VARIABLE) else { return Ok(None) };
    let name = unicode(Path::new(&value)).context(PROFILE_VARIABLE)?;
    Ok(Some((PROFILE_VARIABLE.to_owned(), profile(PROFILE_VARIABLE, &name)?)))
}

/// Makes absolute a path that the daemon cannot resolve against the workspace. With `--host` a relative one is refused,
/// as there is no current directory on that machine.
pub fn anchored(flag: &str, path: &Path) -> Result<String> {
    if let Ok(below) = path.strip_prefix("~") {
        let home = caller().env.remove("HOME");
        return unicode(
            &home.map_or_else(|| path.to_owned(), |home| Path::new(&home).join(below).components().collect()),
        );
    }
    ensure!(
        remote().is_none() || path.is_absolute(),
        "with --host, `{flag} {}` is a path on that machine; make it absolute, or start it with '~/' in quotes",
        path.display()
    );
    absolute(path)
}

/// Seconds, or a number with a unit such as `30s`, `1.5m` or `200ms`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| humantime::parse_duration(text).ok()).ok_or_else(|| "write it like 30s, 5m or 200ms".to_owned())
}

fn unicode(path: &Path) -> Result<String> {
    let text = path
        .to_str()
        .ok_or_else(|| anyhow!("the path {} is not UTF-8; name it through a link that is", path.display()))?;
    Ok(text.to_owned())
}

/// A value as a profile would spell it.
pub fn word<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_json::from_value(text.into()).map_err(|cause| sandboxd_protocol::text::suggest_known(&cause.to_string()))
}

pub fn pin(text: &str) -> Result<(String, String), String> {
    let (name, address) = text.split_once([':', '=']).ok_or("write it like db.test:127.0.0.1")?;
    Ok((name.to_owned(), address.to_owned()))
}

fn mount(text: &str) -> Result<Mount, String> {
    let (paths, access) = match text.rsplit_once(':') {
        Some((paths, "ro")) => (paths, Some(WorkspaceAccess::Read)),
        Some((paths, "rw")) => (paths, None),
        _ => (text, None),
    };
    match paths.rsplit_once(':') {
        Some((from, to)) if !from.is_empty() && to.starts_with('/') => {
            Ok(Mount { from: from.into(), to: to.into(), access })
        }
        _ => Err("write it like ./data:/data or ./data:/data:ro, with an absolute path after the colon".to_owned()),
    }
}

fn user_id(text: &str) -> Result<u32> {
    if let Ok(id) = text.parse() {
        return Ok(id);
    }
    ensure!(remote().is_none(), "with --host, `--user` takes a number: `{text}` may be someone else there");
    let user = name_service::user_by_name(text);
    user.map(|user| user.uid).ok_or_else(|| anyhow!("--user: there is no such user as `{text}`; give a uid"))
}
