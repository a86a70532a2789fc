//! A setter: a child of init that checks and makes the changes which one reaper's filter keeps from its commands.
//!
//! It has the commands' rights, but not that filter. It is started on first use, and no command can trace it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use sandbox_core::sys::SingleThreaded;
use sandboxd_ipc::Channel;
use serde::{Deserialize, Serialize};

use crate::nested::new_mount::NewMount;
use crate::set_id;

/// From every reaper to init. Each message comes with a channel for a new setter to serve.
pub type SetterRequests = Channel<(), ()>;

#[derive(Serialize, Deserialize)]
pub enum Change {
    /// Of the file that comes with this.
    Mode(u32),
    Mount(NewMount),
}

/// A setter's answer: an errno, if it failed.
type Answer = Option<i32>;

/// Serves one reaper as its setter, until that closes the channel.
pub fn run(alone: SingleThreaded, socket: BorrowedFd<'_>) -> io::Result<()> {
    sandbox_core::sys::set_title(alone, c"sbx-chmod")?;
    let channel = Channel::<Answer, Change>::from(socket.try_clone_to_owned()?);
    while let Some((change, fds)) = channel.receive()? {
        let made = match change {
            Change::Mode(mode) => fds.first().ok_or(Errno::PERM).and_then(|file| set_id::set_mode(file.as_fd(), mode)),
            Change::Mount(mount) => mount.perform(alone, &fds),
        };
        channel.send(&made.err().map(Errno::raw_os_error), &[])?;
    }
    Ok(())
}

/// A reaper's way to its setter.
pub struct Setter<'a> {
    init: &'a SetterRequests,
    running: Option<Channel<Change, Answer>>,
}

impl<'a> Setter<'a> {
    pub fn new(init: &'a SetterRequests) -> Self {
        Self { init, running: None }
    }

    pub fn make(&mut self, change: &Change, fds: &[OwnedFd]) -> Result<(), Errno> {
        let fds = Vec::from_iter(fds.iter().map(AsFd::as_fd));
        // A command can kill a setter at any moment. One that took the request may have made the change, and only a mode
        // can be set twice.
        let ask = |this: &mut Self| {
            let setter = this.send(change, &fds).or_else(|_| this.send(change, &fds))?;
            this.await_answer(setter)
        };
        let answer = ask(self).or_else(|cause| if matches!(change, Change::Mode(_)) { ask(self) } else { Err(cause) });
        answer.map_err(|_| Errno::PERM)?.map_or(Ok(()), |errno| Err(Errno::from_raw_os_error(errno)))
    }

    pub fn release(&mut self) {
        self.running = None;
    }

    fn send(&mut self, change: &Change, fds: &[BorrowedFd<'_>]) -> io::Result<Channel<Change, Answer>> {
        let setter = self.running.take().map_or_else(|| self.start(), Ok)?;
        setter.send(change, fds).map(|()| setter)
    }

    fn await_answer(&mut self, setter: Channel<Change, Answer>) -> io::Result<Answer> {
        let (answer, _) = setter.receive()?.ok_or(Errno::PIPE)?;
        self.running = Some(setter);
        Ok(answer)
    }

    fn start(&self) -> io::Result<Channel<Change, Answer>> {
        let (near, far) = Channel::pair()?;
        self.init.send(&(), &[far.as_fd()]).map(|()| near)
    }
}
