//! Changing user and dropping capabilities. Every change is read back.

use std::os::fd::BorrowedFd;

use caps::CapSet;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{DumpableBehavior, Gid, Signal, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use crate::plan::Caller;

/// Whether this process holds a capability in its own user namespace.
pub fn holds(capability: CapabilitySet) -> bool {
    rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(capability))
}

/// Takes on `user`'s ids and groups. The capabilities stay permitted, to be raised or dropped afterwards.
pub fn become_user(user: &Caller) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let groups: Vec<Gid> = user.groups.iter().copied().map(Gid::from_raw).collect();
    let step = || format!("become uid {}", user.uid);
    rustix::thread::set_keep_capabilities(true).step_with(step)?;
    rustix::thread::set_thread_groups(&groups).step_with(step)?;
    rustix::thread::set_thread_res_gid(gid, gid, gid).step_with(step)?;
    rustix::thread::set_thread_res_uid(uid, uid, uid).step_with(step)?;
    rustix::thread::set_keep_capabilities(false).step_with(step)?;
    // With fs.suid_dumpable set, a change of ids makes a process dumpable again.
    forbid_tracing()?;

    let (uids, gids) = (nix::unistd::getresuid().step_with(step)?, nix::unistd::getresgid().step_with(step)?);
    let changed = [uids.real, uids.effective, uids.saved].iter().all(|id| id.as_raw() == user.uid)
        && [gids.real, gids.effective, gids.saved].iter().all(|id| id.as_raw() == user.gid);
    if changed { Ok(()) } else { Err(Error::denied(format!("{}: the old ids remain", step()))) }
}

/// Makes exactly those of `wanted` effective that are permitted.
pub fn raise_only(wanted: CapabilitySet) -> Result<()> {
    let sets = rustix::thread::capabilities(None).step("read capabilities")?;
    let sets = CapabilitySets { effective: wanted & sets.permitted, ..sets };
    rustix::thread::set_capabilities(None, sets).step("set capabilities")
}

/// Runs `body` with these effective too, as far as they are permitted.
pub fn with_raised<T>(more: CapabilitySet, body: impl FnOnce() -> std::io::Result<T>) -> std::io::Result<T> {
    let before = rustix::thread::capabilities(None)?;
    let effective = before.effective | (more & before.permitted);
    rustix::thread::set_capabilities(None, CapabilitySets { effective, ..before })?;
    let result = body();
    rustix::thread::set_capabilities(None, before)?;
    result
}

/// Runs `spawn`, whose program then starts with these although it is not root.
pub fn handing_down<T>(handed: CapabilitySet, spawn: impl FnOnce() -> std::io::Result<T>) -> std::io::Result<T> {
    let before = rustix::thread::capabilities(None)?;
    rustix::thread::set_capabilities(None, CapabilitySets { inheritable: before.inheritable | handed, ..before })?;
    let raised = handed.iter().try_for_each(|one| rustix::thread::configure_capability_in_ambient_set(one, true));
    let result = raised.map_err(Into::into).and_then(|()| spawn());
    // What leaves the inheritable set leaves the ambient one.
    rustix::thread::set_capabilities(None, before)?;
    result
}

/// Empties the bounding set, so that no program can bring a capability back. It needs `CAP_SETPCAP`.
pub fn empty_bounding_set() -> Result<()> {
    limit_bounding_set(CapabilitySet::empty())
}

/// As [`empty_bounding_set`], but for `keep`.
pub fn limit_bounding_set(keep: CapabilitySet) -> Result<()> {
    // By number, up to the first that the kernel does not know, so that none newer than this code is missed.
    for capability in
        (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)).filter(|it| !keep.contains(*it))
    {
        match rustix::thread::remove_capability_from_bounding_set(capability) {
            Err(rustix::io::Errno::INVAL) => break,
            other => other.step("empty the capability bounding set")?,
        }
    }
    verify(CapSet::Bounding, keep)
}

/// Gives up every capability outside `keep`, for good, and sets `no_new_privs`.
pub fn drop_capabilities(keep: CapabilitySet) -> Result<()> {
    rustix::thread::set_no_new_privs(true).step("set no_new_privs")?;
    keep_only(keep)
}

/// Gives up every capability outside `keep`. A set-uid program can bring back those of the bounding set.
pub fn keep_only(keep: CapabilitySet) -> Result<()> {
    let keep = keep & rustix::thread::capabilities(None).step("read capabilities")?.permitted;
    // An empty inheritable set empties the ambient one.
    let sets = CapabilitySets { effective: keep, permitted: keep, inheritable: CapabilitySet::empty() };
    rustix::thread::set_capabilities(None, sets).step("drop capabilities")?;
    verify(CapSet::Permitted, keep)?;
    verify(CapSet::Effective, keep)?;
    verify(CapSet::Inheritable, CapabilitySet::empty())
}

/// Reads a set back through another library than the one that changed it.
fn verify(set: CapSet, allowed: CapabilitySet) -> Result<()> {
    let held = caps::read(None, set).map_err(|cause| Error::denied(format!("read capabilities back: {cause}")))?;
    match held.iter().find(|capability| capability.bitmask() & allowed.bits() == 0) {
        Some(capability) => Err(Error::denied(format!("drop capabilities: {capability} is still in the {set:?} set"))),
        None => Ok(()),
    }
}

/// Keeps other processes of the same user out of this one's memory and descriptors.
pub fn forbid_tracing() -> Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).step("become non-dumpable")
}

/// Dies with the parent, whose pidfd is `parent`. A change of credentials undoes this, so it comes after.
pub fn die_with(parent: BorrowedFd<'_>) -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).step("set the parent-death signal")?;
    let mut watched = [PollFd::new(&parent, PollFlags::IN)];
    match rustix::event::poll(&mut watched, Some(&Timespec::default())).step("check the supervisor")? {
        0 => Ok(()),
        _ => Err(Error::not_found("the supervisor has ended")),
    }
}
