//! Makes a reaper to its command what a shell is to a job, so that the command can be stopped.
//!
//! The kernel discards `SIGTSTP` in a process group that has no parent elsewhere in its session. So the reaper leads
//! the session, and has the duties of its leader: it holds the terminal, and passes on a hang-up.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// The reaper's controlling terminal. Dropping it hangs up the foreground job, as the end of a session's leader does.
pub struct ControllingTerminal {
    slave: OwnedFd,
    hang_ups: SignalFd,
}

/// Makes this process the leader of a session, if an earlier job has not.
pub fn lead_session(terminal: Option<BorrowedFd<'_>>) -> io::Result<Option<ControllingTerminal>> {
    if rustix::process::getsid(None)? != rustix::process::getpid() {
        rustix::process::setsid()?;
    }
    let Some(slave) = terminal else { return Ok(None) };
    let hang_ups = SignalFd::with_flags(&SigSet::from(Signal::SIGHUP), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let terminal = ControllingTerminal { slave: slave.try_clone_to_owned()?, hang_ups };
    // One may be left from an earlier command.
    terminal.take_hang_up();
    rustix::process::ioctl_tiocsctty(slave)?;
    Ok(Some(terminal))
}

impl ControllingTerminal {
    /// Readable once there is one to take.
    pub fn hang_ups(&self) -> BorrowedFd<'_> {
        self.hang_ups.as_fd()
    }

    pub fn take_hang_up(&self) -> bool {
        matches!(self.hang_ups.read_signal(), Ok(Some(_)))
    }
}

impl Drop for ControllingTerminal {
    fn drop(&mut self) {
        // It fails if the terminal has been hung up, which has the same effect.
        let _ = crate::sys::give_up_terminal(self.slave.as_fd());
    }
}
