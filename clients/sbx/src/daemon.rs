//! Which daemon `sbx` talks to.

use std::path::PathBuf;

use sandboxd_client::Client;

#[derive(Clone, clap::Args)]
pub struct Daemon {
    /// The daemon's socket [default: $SBX_SOCKET, the system daemon, or one of your own, started on demand]
    #[arg(long, global = true, value_name = "PATH", display_order = 900)]
    socket: Option<PathBuf>,
}

impl Daemon {
    pub fn connect(&self) -> sandboxd_client::Result<Client> {
        self.socket.as_deref().map_or_else(Client::discover, Client::connect)
    }
}
