//! `sbx bridge`, the far end of `--host`: it joins its standard streams to this machine's daemon.
//!
//! It reads one line, a [`Request`], and answers with [`GREETING_PREFIX`] and a [`Greeting`] on one line. After that it passes
//! bytes both ways unread, and ends when either side does.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::local;
use crate::output;

pub const VERSION: u32 = 1;
/// Sets the greeting apart from whatever the login scripts print.
pub const GREETING_PREFIX: &str = "sbx-bridge ";

/// Far more than a path needs.
const MAX_REQUEST_BYTES: u64 = 64 << 10;
const COPY_BYTES: usize = 128 << 10;

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub version: u32,
    pub socket: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Greeting {
    Connected(Caller),
    Failed(String),
}

/// What a spec takes from the process that makes it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Caller {
    pub env: BTreeMap<String, String>,
    pub umask: u32,
}

impl Caller {
    pub fn this_process() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            name.into_string().ok().zip(value.into_string().ok())
        };
        let umask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
        rustix::process::umask(umask);
        Self { env: std::env::vars_os().filter_map(text).collect(), umask: umask.bits() }
    }
}

pub fn run() -> Result<()> {
    let greet = |greeting| output::print(format!("{GREETING_PREFIX}{}\n", serde_json::to_string(&greeting)?));
    let client = match connect() {
        Ok(client) => client,
        Err(error) => return greet(Greeting::Failed(format!("{error:#}"))),
    };
    greet(Greeting::Connected(Caller::this_process()))?;
    let daemon = client.stream().try_clone()?;
    std::thread::Builder::new().spawn(move || {
        copy(io::stdin().lock(), daemon.as_fd());
        // The client has gone. Closing both directions tells the daemon to end what was tied to it.
        let _ = daemon.shutdown(std::net::Shutdown::Both);
    })?;
    copy(client.stream(), io::stdout().as_fd());
    Ok(())
}

fn connect() -> Result<sandboxd_client::Client> {
    let mut line = Vec::new();
    io::stdin().lock().take(MAX_REQUEST_BYTES).read_until(b'\n', &mut line)?;
    let request: Request = serde_json::from_slice(&line).context("`sbx bridge` is only for `sbx --host` to run")?;
    ensure!(request.version == VERSION, "its sbx is of another release; install the same on both machines");
    Ok(local::connect(request.socket.as_deref())?)
}

/// Until either side ends. The client reports a lost link, so nothing is said here.
fn copy(mut from: impl Read, to: BorrowedFd<'_>) {
    let mut buffer = vec![0; COPY_BYTES];
    loop {
        match from.read(&mut buffer) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Ok(count) if count > 0 && output::write_all(to, &buffer[..count]).is_ok() => {}
            _ => return,
        }
    }
}
