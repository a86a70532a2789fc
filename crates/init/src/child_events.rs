//! Waits for a child to end or stop, and for a message, at once.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec};

/// Wakes a process when one of its children ends or stops.
pub struct ChildEvents(SignalFd);

impl ChildEvents {
    /// Blocks `SIGCHLD`, and `also`.
    pub fn watch(also: SigSet) -> io::Result<Self> {
        let children = SigSet::from(Signal::SIGCHLD);
        (also | Signal::SIGCHLD).thread_set_mask()?;
        Ok(Self(SignalFd::with_flags(&children, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?))
    }

    /// Waits for a child's news, one of `sockets` or the timeout, and says of each socket whether it is readable.
    pub fn wait(&self, sockets: &[BorrowedFd<'_>], timeout: Option<&Timespec>) -> io::Result<Vec<bool>> {
        let fds = [self.0.as_fd()].into_iter().chain(sockets.iter().copied());
        let mut watched: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, timeout))?;
        if !watched[0].revents().is_empty() {
            self.0.read_signal()?;
        }
        Ok(watched[1..].iter().map(|socket| !socket.revents().is_empty()).collect())
    }
}
