//! Connects to a daemon on this machine.

use std::path::Path;

use sandboxd_client::{Client, Result};

use crate::inherit::resources;

/// Without a `socket`, finds a daemon or starts one.
pub fn connect(socket: Option<&Path>) -> Result<Client> {
    socket.map_or_else(|| resources::lifted(Client::discover), Client::connect)
}
