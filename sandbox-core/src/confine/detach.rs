//! Cuts a child of the supervisor off from the daemon's terminal, log and command line.

use std::ffi::CStr;

use rustix::fs::Mode;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use crate::sys::{self, SingleThreaded};

/// `title` is what `ps` shows from then on.
pub fn from_the_daemon(alone: SingleThreaded, title: &CStr) -> Result<()> {
    rustix::process::setsid().step("start a session")?;
    rustix::process::umask(Mode::empty());
    let null = std::fs::File::options().read(true).write(true).open("/dev/null").step("open /dev/null")?;
    let (stdin, stdout, stderr) = (rustix::stdio::dup2_stdin, rustix::stdio::dup2_stdout, rustix::stdio::dup2_stderr);
    stdin(&null).and(stdout(&null)).and(stderr(&null)).step("close the daemon's streams")?;
    sys::set_title(alone, title).step("name the process")
}
