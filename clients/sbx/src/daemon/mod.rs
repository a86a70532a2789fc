//! Which daemon `sbx` talks to: one on this machine, or another machine's, through the user's own `ssh`.

pub mod bridge;
mod host;
mod local;
mod ssh;

use std::path::PathBuf;
use std::sync::OnceLock;

use clap::error::ErrorKind;
use clap::{ArgMatches, Args, FromArgMatches};
use parking_lot::Mutex;
use sandboxd_client::{Client, Result};

use self::bridge::Caller;
use self::host::Host;

const HOST_VARIABLE: &str = "SBX_HOST";

/// The machine that the command line named. It decides what every path in this run means.
static REMOTE: OnceLock<Remote> = OnceLock::new();

#[derive(Clone)]
pub struct Daemon {
    socket: Option<PathBuf>,
}

#[derive(clap::Args)]
struct Flags {
    /// The daemon's socket [default: $SBX_SOCKET, the system daemon, or one of your own, started on demand]
    #[arg(long, global = true, value_name = "PATH", display_order = 900)]
    socket: Option<PathBuf>,
    /// Use another machine's daemon, at ssh://[USER@]HOST[:PORT]. Paths are then that machine's [default: $SBX_HOST]
    #[arg(long, global = true, value_name = "URL", display_order = 900)]
    host: Option<String>,
}

pub struct Remote {
    host: Host,
    socket: Option<PathBuf>,
    caller: OnceLock<Option<Caller>>,
    /// The link that was opened to learn `caller`, or why it could not be. The next connection takes it.
    spare: Mutex<Option<Result<Client>>>,
}

/// The other machine, if one was named.
pub fn remote() -> Option<&'static Remote> {
    REMOTE.get()
}

impl Daemon {
    /// The one that no flag names, unless that is another machine's.
    pub fn plain() -> Option<Self> {
        std::env::var_os(HOST_VARIABLE).is_none().then_some(Self { socket: None })
    }

    pub fn connect(&self) -> Result<Client> {
        match remote() {
            Some(remote) => remote.connect(),
            None => local::connect(self.socket.as_deref()),
        }
    }
}

impl Remote {
    /// The user that `ssh` logs in as. If the login fails, so does the next [`Daemon::connect`], for the same reason.
    pub fn caller(&self) -> Option<&Caller> {
        let log_in = || {
            let (link, caller) = match ssh::open(&self.host, self.socket.as_deref()) {
                Ok((client, caller)) => (Ok(client), Some(caller)),
                Err(error) => (Err(error), None),
            };
            *self.spare.lock() = Some(link);
            caller
        };
        self.caller.get_or_init(log_in).as_ref()
    }

    fn connect(&self) -> Result<Client> {
        self.caller();
        let spare = self.spare.lock().take();
        spare.unwrap_or_else(|| ssh::open(&self.host, self.socket.as_deref()).map(|(client, _)| client))
    }
}

impl FromArgMatches for Daemon {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let Flags { socket, host } = Flags::from_arg_matches(matches)?;
        let source = if host.is_some() { "--host" } else { HOST_VARIABLE };
        let url = host.or_else(|| Some(std::env::var_os(HOST_VARIABLE)?.to_string_lossy().into_owned()));
        if let Some(url) = url.filter(|url| !url.is_empty()) {
            let host = Host::parse(&url).map_err(|fault| {
                let url = sandboxd_protocol::text::escape(&url);
                let message = format!("{source} `{url}`: {fault}; write it like ssh://[USER@]HOST[:PORT]\n");
                clap::Error::raw(ErrorKind::ValueValidation, message)
            })?;
            REMOTE.get_or_init(|| Remote { host, socket: socket.clone(), caller: OnceLock::new(), spare: None.into() });
        }
        Ok(Self { socket })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|daemon| *self = daemon)
    }
}

impl Args for Daemon {
    fn augment_args(command: clap::Command) -> clap::Command {
        Flags::augment_args(command)
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Flags::augment_args_for_update(command)
    }
}
