//! Lets commands give set-id bits to directories, and to nothing else.
//!
//! A seccomp filter cannot see what a `chmod` names, so it sends those with such a bit to the command's reaper. It has
//! to be the reaper, since Yama lets only an ancestor read the path from a process's memory. The reaper opens the
//! target, and being under that filter itself, passes it to a setter: a child of init that is started on first use.
//!
//! No call is ever continued, so nothing that the caller changes afterwards has any effect.

mod target;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{FileType, Mode};
use rustix::io::Errno;
use sandbox_core::confine::seccomp::{self, Filter};
use sandbox_core::sys::SingleThreaded;
use sandboxd_ipc::Channel;

use crate::sys;

/// From every reaper to init. Each message comes with a channel for a new setter to serve.
pub type SetterRequests = Channel<(), ()>;

/// A setter's answer: an errno, if it failed.
type Answer = Option<i32>;

/// A reaper's end of its filter.
pub struct Listener<'a> {
    calls: OwnedFd,
    init: &'a SetterRequests,
    setter: Option<Channel<u32, Answer>>,
}

/// Puts this process and its children under the filter.
///
/// A chain of filters can have one listener. If the daemon runs under one, there is none here, and every set-id mode
/// is refused.
pub fn restrict(init: &SetterRequests) -> sandboxd_protocol::Result<Option<Listener<'_>>> {
    match sandbox_core::sys::load_seccomp_with_listener(Filter::SetIdNotified.program()) {
        Ok(calls) => Ok(Some(Listener { calls, init, setter: None })),
        Err(_) => seccomp::load(Filter::SetIdRefused).map(|()| None),
    }
}

/// Serves one reaper as its setter, until that closes the channel.
pub fn run_setter(alone: SingleThreaded, socket: BorrowedFd<'_>) -> io::Result<()> {
    sandbox_core::sys::set_title(alone, c"sbx-chmod")?;
    let channel = Channel::<Answer, u32>::from(socket.try_clone_to_owned()?);
    while let Some((mode, fds)) = channel.receive()? {
        let changed = fds.first().ok_or(Errno::PERM).and_then(|file| set_mode(file.as_fd(), mode));
        channel.send(&changed.err().map(Errno::raw_os_error), &[])?;
    }
    Ok(())
}

/// Changes the mode of an open file. Only a directory can get a set-id bit.
///
/// `fchmod` refuses `O_PATH`, but this process's link to the descriptor leads to that file and to nothing else.
pub fn set_mode(file: BorrowedFd<'_>, mode: u32) -> Result<(), Errno> {
    let mode = Mode::from_raw_mode(mode & 0o7777);
    match FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode) {
        FileType::Symlink => Err(Errno::OPNOTSUPP),
        kind if kind != FileType::Directory && mode.intersects(Mode::SUID | Mode::SGID) => Err(Errno::PERM),
        _ => rustix::fs::chmod(sandbox_core::sys::fd_path(file), mode),
    }
}

impl Listener<'_> {
    /// Answers the call that waits, unless its caller has been interrupted meanwhile.
    pub fn answer(&mut self) {
        let Ok(call) = sys::receive_call(self.calls.as_fd()) else { return };
        let result = target::open(&call).and_then(|(file, mode)| {
            // If the caller has died, its pid may have been another process's when the target was opened.
            sys::check_call_waits(self.calls.as_fd(), call.id).map_err(|_| Errno::SRCH)?;
            // A command can kill an idle setter.
            let answer = self.ask_setter(file.as_fd(), mode).or_else(|_| self.ask_setter(file.as_fd(), mode));
            answer.map_err(|_| Errno::PERM)?.map_or(Ok(()), |errno| Err(Errno::from_raw_os_error(errno)))
        });
        // It fails only if the caller has died.
        let _ = sys::answer_call(self.calls.as_fd(), call.id, result);
    }

    /// Lets the setter end, if there is one.
    pub fn release_setter(&mut self) {
        self.setter = None;
    }

    fn ask_setter(&mut self, file: BorrowedFd<'_>, mode: u32) -> io::Result<Answer> {
        let setter = self.setter.take().map_or_else(|| self.start_setter(), Ok)?;
        setter.send(&mode, &[file])?;
        let (answer, _) = setter.receive()?.ok_or(Errno::PIPE)?;
        self.setter = Some(setter);
        Ok(answer)
    }

    fn start_setter(&self) -> io::Result<Channel<u32, Answer>> {
        let (near, far) = Channel::pair()?;
        self.init.send(&(), &[far.as_fd()]).map(|()| near)
    }
}

impl AsFd for Listener<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.calls.as_fd()
    }
}
