//! The daemon's command line and configuration file, settled into one value.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::{Group, User};
use sandbox_core::cgroup::Ceilings;
use sandbox_core::system::END_OF_RANGES;
use sandbox_core::text_file::{parse_toml, read_text};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::values::Size;
use sandboxd_protocol::{Error, Result, places};
use serde::Deserialize;

const SYSTEM_CONFIG: &str = "/etc/sandboxd/config.toml";

/// In a range that neither Debian nor systemd hands out.
const RESERVED_ID: u32 = 65530;
const NOBODY: u32 = 65534;

/// Above what SSSD, systemd and `/etc/subuid` hand out by default. There is room for the ranges of 2,245 users.
const FIRST_RANGE_ID: u32 = 2_000_224_256;

const SANDBOXES_PER_USER: usize = 2048;

/// A ready sandbox takes under a MiB. Most people use fewer workspaces and profiles than this within that time.
const READY_SANDBOXES: usize = 8;
const READY_FOR: Duration = Duration::from_secs(600);
const MOST_READY_SANDBOXES: usize = 256;
const LONGEST_READY: Duration = Duration::from_secs(24 * 3600);

/// How long a worker with no sandbox and no client stays, for the sake of its registry.
const WORKER_IDLE: Duration = Duration::from_secs(3600);

/// Starts commands in Linux sandboxes for clients of a Unix socket. Runs in the foreground.
///
/// As root it serves every user who can open the socket. As an ordinary user it serves that user alone.
#[derive(clap::Parser)]
#[command(name = "sandboxd", version)]
pub struct Options {
    /// Where to listen [default: /run/sandboxd/api.sock for root, else under $XDG_RUNTIME_DIR]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Who may connect [default: 600]
    #[arg(long, value_name = "OCTAL")]
    socket_mode: Option<String>,
    /// The group that owns the socket
    #[arg(long, value_name = "NAME")]
    socket_group: Option<String>,
    /// Where to keep state [default: /var/lib/sandboxd for root, else ~/.local/state/sandboxd]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// A configuration file [default: /etc/sandboxd/config.toml for root, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Read no configuration file
    #[arg(long, conflicts_with = "config")]
    no_config: bool,
    /// Leave after this long with no sandbox and no client, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    exit_when_idle: Option<Duration>,
    /// Stop when standard input closes, so as to end with the program that started it
    #[arg(long)]
    exit_with_stdin: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    socket: Option<PathBuf>,
    socket_mode: Option<String>,
    socket_group: Option<String>,
    state_dir: Option<PathBuf>,
    reserved_id: Option<u32>,
    first_range_id: Option<u32>,
    allow_other_pid_namespaces: bool,
    ready_sandboxes: Option<usize>,
    ready_for: Option<String>,
    ceilings: Allowance,
    users: BTreeMap<String, Allowance>,
}

#[derive(Default, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
struct Allowance {
    sandboxes: Option<usize>,
    memory: Option<Size>,
    cpus: Option<f64>,
    pids: Option<u32>,
    nested: Option<bool>,
    root: Option<bool>,
    disk: Option<Size>,
}

pub struct Config {
    pub socket: PathBuf,
    pub socket_mode: u32,
    pub socket_group: Option<u32>,
    pub state_dir: PathBuf,
    pub reserved_id: u32,
    pub first_range_id: u32,
    pub allow_other_pid_namespaces: bool,
    pub exit_when_idle: bool,
    pub exit_with_stdin: bool,
    pub worker_idle: Duration,
    pub ready_sandboxes: usize,
    pub ready_for: Duration,
    everyone: Allowance,
    users: BTreeMap<u32, Allowance>,
}

impl Config {
    pub fn load(options: Options) -> Result<Self> {
        let uid = rustix::process::geteuid().as_raw();
        let system = Some(Path::new(SYSTEM_CONFIG)).filter(|path| uid == 0 && !options.no_config && path.exists());
        let file: File = match options.config.as_deref().or(system) {
            Some(path) => parse_toml(path, &read_text(path).step_with(|| format!("read {}", path.display()))?)?,
            None => File::default(),
        };
        let (socket, state_dir) = match uid {
            0 => (places::SYSTEM_SOCKET.into(), places::SYSTEM_STATE_DIR.into()),
            _ => (places::user_socket(uid), places::user_state_dir(uid)),
        };
        let absolute = |path: PathBuf| std::path::absolute(&path).step_with(|| format!("find {}", path.display()));
        let users = file.users.iter().map(|(name, allowance)| Ok((user_id(name)?, *allowance)));
        Ok(Self {
            socket: absolute(options.socket.or(file.socket).unwrap_or(socket))?,
            socket_mode: options.socket_mode.or(file.socket_mode).map_or(Ok(0o600), |mode| socket_mode(&mode))?,
            socket_group: options.socket_group.or(file.socket_group).map(|name| group_id(&name)).transpose()?,
            state_dir: absolute(options.state_dir.or(file.state_dir).unwrap_or(state_dir))?,
            reserved_id: reserved_id(file.reserved_id.unwrap_or(RESERVED_ID))?,
            first_range_id: first_range_id(file.first_range_id.unwrap_or(FIRST_RANGE_ID), file.reserved_id)?,
            allow_other_pid_namespaces: file.allow_other_pid_namespaces,
            exit_when_idle: options.exit_when_idle.is_some(),
            exit_with_stdin: options.exit_with_stdin,
            worker_idle: options.exit_when_idle.unwrap_or(WORKER_IDLE),
            ready_sandboxes: ready_sandboxes(file.ready_sandboxes.unwrap_or(READY_SANDBOXES))?,
            ready_for: file.ready_for.map_or(Ok(READY_FOR), |text| ready_for(&text))?,
            everyone: file.ceilings,
            users: users.collect::<Result<_>>()?,
        })
    }

    /// How many sandboxes a user may have, and the most that each may use.
    pub fn ceilings(&self, uid: u32) -> (usize, Ceilings) {
        let (own, everyone) = (self.users.get(&uid).copied().unwrap_or_default(), self.everyone);
        let memory = own.memory.or(everyone.memory).map(|size| size.bytes(sandbox_core::sys::total_memory()));
        let each = Ceilings { memory, cpus: own.cpus.or(everyone.cpus), pids: own.pids.or(everyone.pids) };
        (own.sandboxes.or(everyone.sandboxes).unwrap_or(SANDBOXES_PER_USER), each)
    }

    /// Whether a user's sandboxes may be `nested`.
    pub fn may_nest(&self, uid: u32) -> bool {
        self.users.get(&uid).and_then(|own| own.nested).or(self.everyone.nested).unwrap_or(true)
    }

    /// The largest filesystem that a user's sandbox may have for its system.
    pub fn disk_ceiling(&self, uid: u32) -> Option<u64> {
        let size = self.users.get(&uid).and_then(|own| own.disk).or(self.everyone.disk);
        size.map(|size| size.bytes(sandbox_core::sys::total_memory()))
    }

    /// Whether a user may have images, and sandboxes with `root`.
    pub fn may_be_root_inside(&self, uid: u32) -> bool {
        self.users.get(&uid).and_then(|own| own.root).or(self.everyone.root).unwrap_or(true)
    }
}

fn socket_mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text.trim_start_matches("0o"), 8).ok().filter(|mode| *mode <= 0o777);
    mode.ok_or_else(|| Error::invalid(format!("the socket mode `{text}` is not octal; write it like 660")))
}

fn ready_sandboxes(count: usize) -> Result<usize> {
    Some(count).filter(|count| *count <= MOST_READY_SANDBOXES).ok_or_else(|| {
        Error::invalid(format!("`ready_sandboxes` of {count} is too many; it is at most {MOST_READY_SANDBOXES}"))
    })
}

fn ready_for(text: &str) -> Result<Duration> {
    humantime::parse_duration(text).ok().filter(|time| !time.is_zero() && *time <= LONGEST_READY).ok_or_else(|| {
        Error::invalid(format!(
            "`ready_for` of `{text}` is not a time above 0 and up to 24h; write it like 10m, or keep no sandbox \
            ready with `ready_sandboxes = 0`"
        ))
    })
}

fn reserved_id(id: u32) -> Result<u32> {
    let owner = User::from_uid(id.into()).ok().flatten().map(|user| user.name).filter(|name| name != "sandboxd");
    let problem = match owner {
        _ if [0, NOBODY, 65535, u32::MAX].contains(&id) => "has a meaning of its own".to_owned(),
        Some(name) => format!("belongs to the user {name}"),
        None => return Ok(id),
    };
    Err(Error::invalid(format!("the id {id} {problem}; set `reserved_id` in the configuration to an unused one")))
}

fn first_range_id(id: u32, reserved: Option<u32>) -> Result<u32> {
    let least = reserved.unwrap_or(0).max(NOBODY + 1).saturating_add(1);
    Some(id).filter(|id| (least..END_OF_RANGES).contains(id)).ok_or_else(|| {
        Error::invalid(format!(
            "`first_range_id` of {id} is not from {least} to {END_OF_RANGES}; it is above `reserved_id` and all users' ids"
        ))
    })
}

fn user_id(name: &str) -> Result<u32> {
    let id = name.parse().ok().or_else(|| Some(User::from_name(name).ok()??.uid.as_raw()));
    id.ok_or_else(|| Error::not_found(format!("the configuration names the user `{name}`, who does not exist")))
}

fn group_id(name: &str) -> Result<u32> {
    let id = name.parse().ok().or_else(|| Some(Group::from_name(name).ok()??.gid.as_raw()));
    id.ok_or_else(|| Error::not_found(format!("the socket's group `{name}` does not exist; make it with `groupadd`")))
}
