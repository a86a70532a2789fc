//! Finds the values of secrets that the daemon asks for: in this process's variables, or by running a command.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use sandboxd_protocol::secrets::{SecretValue, Source, WantedSecrets};
use sandboxd_protocol::{Error, Result};
use serde_json::Value;

/// More than the daemon takes, so that it is the daemon that refuses a long one.
const OUTPUT_BYTES: u64 = 64 << 10;

/// Where the parameters of a call have their spec: those of `attach`, of a command, and of `create_sandbox`.
const SPECS: [&str; 4] = ["/run/sandbox", "/shell/sandbox", "/sandbox", ""];

/// Whether the other end is a daemon on this machine, and not a program such as `ssh` that forwards another's socket.
/// Root's processes may be hidden from an ordinary user, and root can do anything to one already.
pub fn may_ask(daemon: &UnixStream) -> bool {
    getsockopt(daemon, PeerCredentials).is_ok_and(|peer| match std::fs::read(format!("/proc/{}/comm", peer.pid())) {
        Ok(name) => name == b"sandboxd\n",
        Err(_) => peer.uid() == 0 && !rustix::process::geteuid().is_root(),
    })
}

/// `None` if a variable is unset.
pub fn find(wanted: &WantedSecrets) -> Result<Option<BTreeMap<String, SecretValue>>> {
    let mut values = BTreeMap::new();
    for (name, source) in &wanted.sources {
        let value = match source {
            Source::FromEnv(variable) => std::env::var(variable).ok(),
            Source::FromCommand(command) => Some(run(command, &wanted.path).map_err(|cause| {
                Error::io(format!("get the secret {name} from `{}`", command.join(" ")), cause)
                    .advise("try that command by itself")
            })?),
        };
        let Some(value) = value else { return Ok(None) };
        values.insert(name.clone(), SecretValue(value));
    }
    Ok(Some(values))
}

pub fn add_to_spec(params: &mut Value, values: BTreeMap<String, SecretValue>) {
    let at = SPECS.into_iter().find(|at| params.pointer(at).is_some_and(Value::is_object));
    if let Some(spec) = at.and_then(|at| params.pointer_mut(at)) {
        values.into_iter().for_each(|(name, value)| spec["secret_values"][name] = value.0.into());
    }
}

/// It runs in `/`, since tools read settings from the directory that they run in, and a sandbox may have written those.
fn run(command: &[String], path: &str) -> io::Result<String> {
    let (program, args) = command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program);
    command.args(args).current_dir("/").stdin(Stdio::null()).stdout(Stdio::piped());
    let mut child = if path.is_empty() { command.env_remove("PATH") } else { command.env("PATH", path) }.spawn()?;
    let output = child.stdout.take().map(|output| io::read_to_string(output.take(OUTPUT_BYTES)));
    match child.wait()? {
        status if status.success() => Ok(output.transpose()?.unwrap_or_default().trim().to_owned()),
        status => Err(io::Error::other(format!("it failed ({status})"))),
    }
}
