//! Starts a helper: a child of the supervisor that parses what one sandbox prints or sends, so that the worker need not.
//!
//! It is in the sandbox's cgroup, or in one of its own if it serves a terminal that has ended. It is in none of the
//! sandbox's namespaces, so no command can signal or trace it. It reads nothing from the worker until it has no
//! privilege left.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, Signal};
use rustix::process::{Pid, Resource, Rlimit};
use rustix::thread::CapabilitySet;
use sandboxd_ipc::Channel;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::spec::Need;

use crate::cgroup::{Ceilings, Cgroup};
use crate::confine::landlock::{self, Rights};
use crate::confine::seccomp::{self, Filter};
use crate::confine::{detach, privileges};
use crate::control::HelperKind;
use crate::launcher::{Host, mount_api};
use crate::plan::{Caller, Limit, Limits, Privilege};
use crate::store_helper;
use crate::system::InsideIds;
use crate::{limits, sys};

/// The worker's end of a new helper's channel. It sends `()` with the directory that the helper may write to, if there
/// is one, and hears whether the helper is confined. The socket then carries the helper's own messages.
pub type Handshake = Channel<(), Result<()>>;

/// The supervisor's orders for one helper.
pub struct Helper<'a> {
    pub host: &'a Host,
    pub caller: &'a Caller,
    pub ids: &'a Result<InsideIds>,
    pub kind: HelperKind,
    pub cgroup: &'a Cgroup,
    pub charge: Charge,
    /// The helper's own code.
    pub run: fn(Unconfined<'_>) -> io::Result<()>,
}

/// Whose cgroup a helper is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Charge {
    Sandbox,
    /// A new one. The helper serves a terminal that has ended, whose sandbox may be gone.
    Itself,
}

/// A helper that has dropped its privilege. It gets its channel only by putting on the remaining layers.
pub struct Unconfined<'a> {
    kind: HelperKind,
    channel: &'a Channel<Result<()>, ()>,
}

impl Helper<'_> {
    pub fn start(&self) -> Result<(Pid, Handshake)> {
        let (worker_end, channel) = Channel::pair().step("make a helper's channel")?;
        let inherited = Vec::from_iter([channel.as_fd(), self.host.supervisor.as_fd()]);
        let keep: Vec<BorrowedFd<'_>> = inherited.into_iter().chain(self.cgroup.dirs().map(|(fd, _)| fd)).collect();
        let child = sys::Child { namespaces: CloneFlags::empty(), cgroup: self.cgroup.unified(), keep: &keep };
        let body = || match self.drop_privilege(channel.as_fd()) {
            Ok(()) => (self.run)(Unconfined { kind: self.kind, channel: &channel }),
            Err(error) => channel.send(&Err(error), &[]),
        };
        let pid = sys::fork(self.host.alone, &child, || body().map_or(1, |()| 0));
        Ok((pid.step("start a helper")?, worker_end))
    }

    fn drop_privilege(&self, channel: BorrowedFd<'_>) -> Result<()> {
        let title = match self.kind {
            HelperKind::Terminal => c"sbx-terminal",
            HelperKind::Proxy => c"sbx-proxy",
            HelperKind::Registry => c"sbx-registry",
            HelperKind::Store => c"sbx-store",
        };
        detach::from_the_daemon(self.host.alone, title)?;
        sys::wipe_environment(self.host.alone);
        SigSet::empty().thread_set_mask().step("unblock signals")?;
        // The standard library's handlers need system calls that the filters refuse, so a crash would not end the helper.
        [Signal::SIGSEGV, Signal::SIGBUS].into_iter().try_for_each(sys::reset_signal).step("reset signals")?;
        self.cgroup.join()?;
        if self.charge == Charge::Itself {
            set_own_limits(self.cgroup)?;
        }
        match self.kind {
            HelperKind::Store => store_helper::enter_namespace(self.host, &self.ids.clone()?)?,
            _ => self.become_user()?,
        }
        privileges::die_with(self.host.supervisor.as_fd())?;
        sys::close_all_but(&[channel]).step("close the supervisor's descriptors")
    }

    fn become_user(&self) -> Result<()> {
        enter_empty_root().step("give a helper an empty root")?;
        privileges::empty_bounding_set()?;
        if self.host.privilege == Privilege::Privileged {
            privileges::become_user(&self.host.helper_user(self.caller))?;
        }
        privileges::drop_capabilities(CapabilitySet::empty())
    }
}

impl Unconfined<'_> {
    /// Applies Landlock and seccomp, which hold for threads only if they start afterwards, and tells the worker.
    /// Returns the channel's socket, and the directory that the helper may write to.
    pub fn confine(self) -> io::Result<(OwnedFd, Option<OwnedFd>)> {
        let filter = match self.kind {
            HelperKind::Terminal => Filter::Terminal,
            HelperKind::Proxy => Filter::Proxy,
            HelperKind::Registry => Filter::Registry,
            HelperKind::Store => return Ok((store_helper::confine(self.channel.as_fd())?, None)),
        };
        let ((), mut fds) = self.channel.receive()?.ok_or(io::ErrorKind::UnexpectedEof)?;
        let (socket, directory) = (self.channel.as_fd().try_clone_to_owned()?, fds.pop());
        let confine = || {
            // On a kernel without Landlock, a sandbox runs only if its profile allows that.
            if let Some(abi) = landlock::usable_abi(Need::Optional)? {
                landlock::restrict(abi, directory.iter().map(|directory| (directory, Rights::Data)))?;
            }
            seccomp::load(filter)
        };
        let result = confine();
        self.channel.send(&result, &[])?;
        result.map(|()| (socket, directory)).map_err(io::Error::other)
    }
}

fn set_own_limits(cgroup: &Cgroup) -> Result<()> {
    let memory = Some(Limit { value: limits::LONE_HELPER_BYTES, need: Need::Optional });
    let pids = Some(Limit { value: limits::LONE_HELPER_THREADS, need: Need::Optional });
    cgroup.apply(&Limits { memory, pids, cpus: None, tmp: None }, &Ceilings::default())?;
    // This holds where there is no memory controller, but misses shared memory.
    let most = rustix::process::getrlimit(Resource::Data).maximum.unwrap_or(u64::MAX).min(limits::LONE_HELPER_BYTES);
    rustix::process::setrlimit(Resource::Data, Rlimit { current: Some(most), maximum: Some(most) })
        .step("limit a helper's memory")
}

/// After this no path leads to a file of the host's, even on a kernel without Landlock.
fn enter_empty_root() -> io::Result<()> {
    let root = mount_api::new_mount("tmpfs", &[("size", "4k"), ("mode", "555")], mount_api::READ_ONLY)?;
    rustix::process::fchdir(root)?;
    Ok(rustix::process::chroot(".")?)
}
