//! Finding a daemon, checking whose it is, and starting one of the user's own when there is none.

use std::fs::{DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sandboxd_protocol::places;

use crate::{Client, Error, Result};

/// How long an on-demand daemon stays with no sandbox and no client.
const IDLE: &str = "10m";

/// An on-demand daemon outlives the command that started it, and so gets none of its secrets.
const DAEMON_VARIABLES: [&str; 8] =
    ["HOME", "PATH", "LANG", "XDG_CONFIG_HOME", "DBUS_SESSION_BUS_ADDRESS", "CARGO_HOME", "RUSTUP_HOME", "PYENV_ROOT"];

impl Client {
    /// Connects to the daemon at `socket`, which must be root's or this user's.
    pub fn connect(socket: &Path) -> Result<Self> {
        let stream = UnixStream::connect(socket).map_err(|cause| {
            let advice = match cause.kind() {
                io::ErrorKind::PermissionDenied => "ask to be added to the socket's group",
                io::ErrorKind::NotFound => {
                    "start `sandboxd --socket` there, or name no socket to get a daemon on demand; \
                    a running daemon puts a removed socket back within a second, or logs why not"
                }
                _ => "start `sandboxd --socket` there, or name no socket to get a daemon on demand",
            };
            no_daemon(format!("no daemon answers at {}", socket.display()), cause, advice)
        })?;
        trusted(stream, socket)
    }

    /// Connects to `SBX_SOCKET`, else to the system daemon, else to the user's own, which it starts if need be.
    pub fn discover() -> Result<Self> {
        if let Some(socket) = std::env::var_os("SBX_SOCKET").filter(|socket| !socket.is_empty()) {
            return Self::connect(Path::new(&socket));
        }
        let uid = rustix::process::geteuid().as_raw();
        let (socket, state) = (places::user_socket(uid), places::user_state_dir(uid));
        let known = [vec![PathBuf::from(places::SYSTEM_SOCKET)], places::user_sockets(uid)].concat();
        let running = || known.iter().find_map(|path| Some(trusted(UnixStream::connect(path).ok()?, path)));
        if let Some(client) = running() {
            return client;
        }
        // Of several clients that start at once, one starts the daemon and the others then find it.
        let _lock = lock_socket_dir(&socket, uid)?;
        running().unwrap_or_else(|| {
            let started = start_daemon(&socket, &state, uid);
            running().unwrap_or_else(|| started.and_then(|()| Self::connect(&socket)))
        })
    }
}

/// The `sandboxd` beside this program, or else the one in `PATH`. A relative entry of `PATH` is never used.
pub fn daemon_program() -> Result<PathBuf> {
    let own = std::env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let dirs = own.into_iter().chain(std::env::split_paths(&path)).filter(|dir| dir.is_absolute());
    let found = dirs.map(|dir| dir.join("sandboxd")).find(|program| program.is_file());
    found.ok_or_else(|| {
        Error::NoDaemon("no daemon is running, and `sandboxd` is not installed; put it beside `sbx` or in PATH".into())
    })
}

/// Checks that the daemon runs as root or as this user, since it will get the caller's environment and commands.
fn trusted(stream: UnixStream, socket: &Path) -> Result<Client> {
    // Not `socket_peercred`, which cannot hold the pid 0 that a daemon outside this PID namespace has.
    let peer = nix::sys::socket::getsockopt(&stream, nix::sys::socket::sockopt::PeerCredentials);
    match peer.map_err(|_| Error::Lost)?.uid() {
        owner if owner == 0 || owner == rustix::process::geteuid().as_raw() => {
            let mut client = Client::over(stream);
            client.is_trusted = true;
            Ok(client)
        }
        owner => Err(Error::NoDaemon(format!(
            "the daemon at {} belongs to uid {owner}, who is neither you nor root; name another with --socket",
            socket.display()
        ))),
    }
}

fn lock_socket_dir(socket: &Path, uid: u32) -> Result<File> {
    let dir = socket.parent().unwrap_or(socket);
    let lock = || {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let metadata = dir.symlink_metadata()?;
        if !metadata.is_dir() || metadata.uid() != uid || metadata.mode() & 0o022 != 0 {
            return Err(io::Error::other("it is not yours alone"));
        }
        let locked = File::open(dir)?;
        locked.lock().map(|()| locked)
    };
    lock().map_err(|cause| {
        no_daemon(format!("use {}", dir.display()), cause, "set XDG_RUNTIME_DIR to a directory of your own")
    })
}

fn start_daemon(socket: &Path, state: &Path, uid: u32) -> Result<()> {
    let program = daemon_program()?;
    let log = socket.with_file_name("daemon.log");
    let start = |mut command: Command| {
        let variables = DAEMON_VARIABLES.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
        // `systemd-run` finds the user's service manager by this one.
        let variables = variables.chain(places::xdg_runtime_dir(uid).map(|dir| (&"XDG_RUNTIME_DIR", dir.into())));
        command.arg("--socket").arg(socket).arg("--state-dir").arg(state).args(["--exit-when-idle", IDLE]);
        // The machine's configuration is for the system daemon.
        command.arg("--no-config").env_clear().envs(variables).current_dir("/").process_group(0);
        let mut daemon = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(File::create(&log)?).spawn()?;
        // It closes its output when it is listening, or by exiting.
        daemon.stdout.take().map(|mut output| output.read_to_end(&mut Vec::new())).transpose()?;
        std::thread::spawn(move || {
            // The program may block signals later, to wait for them, and must not lose one to this thread.
            let _ = nix::sys::signal::SigSet::all().thread_block();
            daemon.wait()
        });
        UnixStream::connect(socket).map(drop)
    };
    if delegated_scope(&program).is_some_and(|command| start(command).is_ok()) {
        return Ok(());
    }
    start(Command::new(&program)).map_err(|cause| {
        let log = std::fs::read_to_string(&log).unwrap_or_default();
        match log.lines().last() {
            Some(line) => {
                Error::NoDaemon(format!("the daemon did not start: {}", line.trim_start_matches("sandboxd: ")))
            }
            None => no_daemon(format!("start {}", program.display()), cause, "run it by hand to see why"),
        }
    })
}

/// On cgroup v2, a daemon can set limits only in a cgroup that systemd has given to it alone.
fn delegated_scope(program: &Path) -> Option<Command> {
    if !["/run/systemd/system", "/sys/fs/cgroup/cgroup.controllers"].iter().all(|path| Path::new(path).exists()) {
        return None;
    }
    let mut command =
        Command::new(["/usr/bin/systemd-run", "/bin/systemd-run"].into_iter().find(|path| Path::new(path).exists())?);
    command.args((!rustix::process::geteuid().is_root()).then_some("--user"));
    command.args(["--scope", "--quiet", "--collect", "--property=Delegate=yes", "--"]).arg(program);
    Some(command)
}

fn no_daemon(step: String, cause: io::Error, advice: &str) -> Error {
    Error::NoDaemon(sandboxd_protocol::Error::io(step, cause).advise(advice).message)
}
