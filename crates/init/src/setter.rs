//! A setter: a child of init that checks and makes the changes which one reaper's filter keeps from its commands.
//!
//! It has the commands' rights, but not that filter. It is started on first use, and no command can trace it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sched::CloneFlags;
use rustix::io::Errno;
use rustix::process::{Signal, WaitOptions};
use sandbox_core::sys::{Child, SingleThreaded};
use sandboxd_ipc::Channel;
use serde::{Deserialize, Serialize};

use crate::nested::new_mount::NewMount;
use crate::set_id;
use crate::set_id::create::Create;
use crate::set_id::rights::Rights;

/// From every reaper to init. Each message comes with a channel for a new setter to serve.
pub type SetterRequests = Channel<(), ()>;

#[derive(Serialize, Deserialize)]
pub enum Change {
    /// Of the file that comes with this.
    Mode(u32),
    Create(Create),
    Mount(NewMount),
}

/// With the caller's rights, in a system of its own.
type Request = (Change, Option<Rights>);

/// A setter's answer: an errno, if it failed. A file that it has opened comes with it.
type Answer = Option<i32>;

/// Serves one reaper as its setter, until that closes the channel.
pub fn run(alone: SingleThreaded, socket: BorrowedFd<'_>) -> io::Result<()> {
    sandbox_core::sys::set_title(alone, c"sbx-chmod")?;
    let channel = Channel::<Answer, Request>::from(socket.try_clone_to_owned()?);
    while let Some(((change, rights), fds)) = channel.receive()? {
        let answer = || match perform(alone, &change, rights.as_ref(), &fds) {
            Ok(opened) => channel.send(&None, opened.as_ref().map(AsFd::as_fd).as_slice()),
            Err(cause) => channel.send(&Some(cause.raw_os_error()), &[]),
        };
        if rights.is_none() {
            answer()?;
            continue;
        }
        // A child takes on the caller's rights, since this process could not get its own groups back afterwards.
        let keep = Vec::from_iter(fds.iter().map(AsFd::as_fd).chain([channel.as_fd()]));
        let child = Child { namespaces: CloneFlags::empty(), cgroup: None, keep: &keep };
        let pid = sandbox_core::sys::fork(alone, &child, || answer().map_or(1, |()| 0))?;
        // A child that was killed or stopped may not have answered.
        let ended = rustix::process::waitpid(Some(pid), WaitOptions::UNTRACED)?;
        if ended.is_none_or(|(_, status)| status.exit_status() != Some(0)) {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
            break;
        }
    }
    Ok(())
}

fn perform(
    alone: SingleThreaded,
    change: &Change,
    rights: Option<&Rights>,
    fds: &[OwnedFd],
) -> Result<Option<OwnedFd>, Errno> {
    rights.into_iter().try_for_each(Rights::assume)?;
    let file = || fds.first().map(AsFd::as_fd).ok_or(Errno::PERM);
    match change {
        Change::Mode(mode) => set_id::set_mode(file()?, *mode, rights).map(|()| None),
        Change::Create(create) => create.perform(file()?, rights.ok_or(Errno::PERM)?).map(Some),
        Change::Mount(mount) => mount.perform(alone, fds).map(|()| None),
    }
}

/// A reaper's way to its setter.
pub struct Setter<'a> {
    init: &'a SetterRequests,
    running: Option<Channel<Request, Answer>>,
}

impl<'a> Setter<'a> {
    pub fn new(init: &'a SetterRequests) -> Self {
        Self { init, running: None }
    }

    pub fn make(&mut self, change: &Request, fds: &[OwnedFd]) -> Result<Option<OwnedFd>, Errno> {
        let fds = Vec::from_iter(fds.iter().map(AsFd::as_fd));
        // A command can kill a setter at any moment. One that took the request may have made the change, and only a mode
        // can be set twice.
        let ask = |this: &mut Self| {
            let setter = this.send(change, &fds).or_else(|_| this.send(change, &fds))?;
            this.await_answer(setter)
        };
        let answer =
            ask(self).or_else(|cause| if matches!(change.0, Change::Mode(_)) { ask(self) } else { Err(cause) });
        let (errno, opened) = answer.map_err(|_| Errno::PERM)?;
        errno.map_or(Ok(opened), |errno| Err(Errno::from_raw_os_error(errno)))
    }

    pub fn release(&mut self) {
        self.running = None;
    }

    fn send(&mut self, change: &Request, fds: &[BorrowedFd<'_>]) -> io::Result<Channel<Request, Answer>> {
        let setter = self.running.take().map_or_else(|| self.start(), Ok)?;
        setter.send(change, fds).map(|()| setter)
    }

    fn await_answer(&mut self, setter: Channel<Request, Answer>) -> io::Result<(Answer, Option<OwnedFd>)> {
        let (answer, mut fds) = setter.receive()?.ok_or(Errno::PIPE)?;
        self.running = Some(setter);
        Ok((answer, fds.pop()))
    }

    fn start(&self) -> io::Result<Channel<Request, Answer>> {
        let (near, far) = Channel::pair()?;
        self.init.send(&(), &[far.as_fd()]).map(|()| near)
    }
}
