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

    /// Waits for a child's news, a message or the timeout, and says whether there is a message.
    pub fn wait(&self, channel: Option<BorrowedFd<'_>>, timeout: Option<&Timespec>) -> io::Result<bool> {
        let fds = [self.0.as_fd()].into_iter().chain(channel);
        let mut watched: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, timeout))?;
        if !watched[0].revents().is_empty() {
            self.0.read_signal()?;
        }
        Ok(watched.get(1).is_some_and(|channel| !channel.revents().is_empty()))
    }
}
