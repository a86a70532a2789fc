//! The extra confinement of a command that is trusted only to read: no writes to any grant, and no connections.

use std::os::fd::BorrowedFd;

use rustix::fs::{Mode, OFlags};
use sandbox_core::confine::landlock::{self, Rights};
use sandbox_core::confine::seccomp::{self, Filter};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::spec::Need;
use sandboxd_protocol::{Error, Result};

/// The one directory in which a read-only command can write. `/tmp` will not do, as a workspace can be below it.
pub const SCRATCH_DIR: &str = "/run/sbx-tmp";

/// Restricts this process, which is in a sandbox already, and its children. They can use `terminal`, and no other.
pub fn restrict(terminal: Option<BorrowedFd<'_>>) -> Result<()> {
    let abi = landlock::usable_abi(Need::Required)?.ok_or_else(|| Error::unsupported("Landlock is missing"))?;
    // If an earlier command has put something else there, opening it fails.
    let _ = rustix::fs::mkdir(SCRATCH_DIR, Mode::from(0o700));
    let open = |path: &str, kind: OFlags, rights| {
        let fd = rustix::fs::open(path, kind | OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
        Ok((fd.step_with(|| format!("open {path}"))?, rights))
    };
    let devices =
        ["/dev/null", "/dev/zero", "/dev/full", "/dev/tty"].map(|path| open(path, OFlags::empty(), Rights::Use));
    let dirs = [open("/", OFlags::DIRECTORY, Rights::Read), open(SCRATCH_DIR, OFlags::DIRECTORY, Rights::Data)];
    let terminal = terminal.map(|slave| Ok((slave.try_clone_to_owned().step("keep the terminal")?, Rights::Use)));
    landlock::restrict(abi, dirs.into_iter().chain(devices).chain(terminal).collect::<Result<Vec<_>>>()?)?;
    seccomp::load(Filter::Reader)
}
