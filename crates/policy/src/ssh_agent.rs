//! Finds the caller's SSH agent.

use std::os::fd::OwnedFd;

use rustix::fs::FileType;
use sandboxd_protocol::{Error, Result};

use crate::environment::CallerEnv;
use crate::paths;
use crate::view::View;

pub const VARIABLE: &str = "SSH_AUTH_SOCK";

/// The agent's socket is opened once, so that nothing that is later put at its path gets a sandbox's requests.
pub fn open(caller: &CallerEnv, view: &View) -> Result<OwnedFd> {
    const WAY_OUT: &str = "start one with `eval $(ssh-agent)`, and give it keys with `ssh-add`";
    let unset = || Error::invalid(format!("--ssh-agent needs your SSH agent, and {VARIABLE} names none; {WAY_OUT}"));
    let path = caller.dir(VARIABLE).ok_or_else(unset)?;
    let step = format!("open the SSH agent at {}", path.display());
    match paths::open_trusted(view, &path) {
        Ok(found) if found.kind() == Some(FileType::Socket) => Ok(found.fd),
        Ok(_) => Err(Error::io(step, rustix::io::Errno::NOTSOCK).advise(WAY_OUT)),
        Err(cause) => Err(Error::io(step, cause).advise(WAY_OUT)),
    }
}
