//! A reaper's seccomp listener, which gets the calls whose safety a filter cannot judge.
//!
//! Those are a `chmod` with a set-id bit. A sandbox with a system of its own adds an `open` with such a bit, and a
//! nested one adds `openat2` and the `mount` of a new filesystem. The listener has to be the reaper, since Yama lets
//! only an ancestor read a process's memory. Being under the filter itself, the reaper has a [setter](crate::setter)
//! make the change.
//!
//! No call is ever continued, so nothing that the caller changes afterwards has any effect.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use sandbox_core::confine::seccomp::{self, Filter};

use crate::caller::Caller;
use crate::nested::{new_mount, open_in_root};
use crate::set_id::create::Create;
use crate::set_id::rights::Rights;
use crate::setter::{Change, Setter, SetterRequests};
use crate::{set_id, sys};

/// A reaper's end of its filter.
pub struct Listener<'a> {
    calls: OwnedFd,
    setter: Setter<'a>,
    /// Whether the sandbox has a system of its own, and so other users.
    has_system: bool,
}

/// Puts this process and its children under the filter.
///
/// A chain of filters can have one listener. If the daemon runs under one, there is none here, and every such call is
/// refused.
pub fn restrict(init: &SetterRequests, has_system: bool) -> sandboxd_protocol::Result<Option<Listener<'_>>> {
    match sandbox_core::sys::load_seccomp_with_listener(Filter::ReaperNotified.program()) {
        Ok(calls) => Ok(Some(Listener { calls, setter: Setter::new(init), has_system })),
        Err(_) => seccomp::load(Filter::ReaperRefused).map(|()| None),
    }
}

impl Listener<'_> {
    /// Answers the call that waits, unless its caller has been interrupted meanwhile.
    pub fn answer(&mut self) {
        let calls = self.calls.as_fd();
        let Ok(call) = sys::receive_call(calls) else { return };
        let change = match libc::c_long::from(call.data.nr) {
            libc::SYS_openat2 => return open_in_root::answer(calls, &call),
            libc::SYS_setns => Err(Errno::PERM),
            libc::SYS_mount => new_mount::read(&call).map(|(mount, fds)| (Change::Mount(mount), fds)),
            _ => match Create::read(&call) {
                Some(create) => create.map(|(create, parent)| (Change::Create(create), vec![parent])),
                None => set_id::target::open(&call).map(|(file, mode)| (Change::Mode(mode), vec![file])),
            },
        };
        let result = change.and_then(|(change, fds)| {
            let rights = self.has_system.then(|| Rights::of(Caller::of(&call)?)).transpose()?;
            // If the caller has died, its pid may have been another process's when those were opened.
            sys::check_call_waits(calls, call.id).map_err(|_| Errno::SRCH)?;
            let flags = if let Change::Create(create) = &change { create.descriptor_flags() } else { 0 };
            let opened = self.setter.make(&(change, rights), &fds)?;
            opened.map_or(Ok(0), |file| sys::add_descriptor(calls, call.id, file.as_fd(), flags))
        });
        // It fails only if the caller has died.
        let _ = sys::answer_call(calls, call.id, result);
    }

    /// Lets the setter end, if there is one.
    pub fn release_setter(&mut self) {
        self.setter.release();
    }
}

impl AsFd for Listener<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.calls.as_fd()
    }
}
