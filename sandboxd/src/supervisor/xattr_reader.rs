//! A child that reads an overlay's attributes for a worker. Root's overlays keep them in `trusted.*` attributes.
//!
//! It has the caller's ids, opens nothing, and answers only about descriptors that the worker sends.

use std::os::fd::{AsFd, BorrowedFd};

use nix::sched::CloneFlags;
use rustix::process::{Pid, Signal};
use rustix::thread::CapabilitySet;
use sandbox_core::confine::privileges;
use sandbox_core::control::XattrsAnswer;
use sandbox_core::launcher::Host;
use sandbox_core::plan::Caller;
use sandbox_core::sys;
use sandboxd_ipc::Channel;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

pub fn start(host: &Host, caller: &Caller, channel: BorrowedFd<'_>) -> std::io::Result<Pid> {
    let channel = Channel::from(channel.try_clone_to_owned()?);
    let child =
        sys::Child { namespaces: CloneFlags::empty(), cgroup: None, keep: &[channel.as_fd(), host.supervisor.as_fd()] };
    sys::fork(host.alone, &child, || serve(host, caller, &channel).map_or(1, |()| 0))
}

/// `reader` is not reaped yet, so the pid is still its own.
pub fn stop(reader: Pid) {
    let _ = rustix::process::kill_process(reader, Signal::KILL);
}

fn serve(host: &Host, caller: &Caller, channel: &Channel<XattrsAnswer, ()>) -> Result<()> {
    sys::set_title(host.alone, c"sandboxd-marks").step("name the reader")?;
    privileges::become_user(caller)?;
    privileges::drop_capabilities(CapabilitySet::SYS_ADMIN)?;
    privileges::die_with(host.supervisor.as_fd())?;
    while let Some(((), files)) = channel.receive().step("hear the worker")? {
        let xattrs = sandbox_core::overlay_xattrs::trusted_xattrs(&files.iter().map(AsFd::as_fd).collect::<Vec<_>>());
        channel
            .send(&xattrs.map_err(|cause| cause.raw_os_error().unwrap_or(libc::EIO)), &[])
            .step("answer the worker")?;
    }
    Ok(())
}
