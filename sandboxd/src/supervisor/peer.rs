//! Who is on the other end of a connection, from the kernel, and whether they may be served.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;

use nix::sys::socket::{getsockopt, sockopt};
use rustix::event::{PollFd, PollFlags, Timespec};
use sandbox_core::plan::{Caller, Privilege};
use sandbox_core::sys::Untrusted;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use crate::config::Config;

pub fn identify(client: &Untrusted, config: &Config, privilege: Privilege) -> Result<Caller> {
    let peer = getsockopt(client, sockopt::PeerCredentials).step("read the peer's credentials")?;
    if !config.allow_other_pid_namespaces && !shares_pid_namespace(client, peer.pid()) {
        return Err(Error::denied(
            "this daemon refuses clients in another PID namespace, such as a sandbox or a container, since it would \
            give them their user's rights outside it; to serve them, set `allow_other_pid_namespaces = true`",
        ));
    }
    let own = rustix::process::geteuid().as_raw();
    match privilege {
        Privilege::Rootless if peer.uid() != own => {
            Err(Error::denied(format!("this rootless daemon serves uid {own} alone; start one of your own")))
        }
        Privilege::Rootless => Ok(Caller { uid: own, gid: rustix::process::getegid().as_raw(), groups: Vec::new() }),
        Privilege::Privileged if peer.uid() == config.reserved_id => {
            Err(Error::denied(format!("uid {} is reserved for root's sandboxes", peer.uid())))
        }
        Privilege::Privileged => {
            let mut groups = sandbox_core::sys::peer_groups(client.as_fd()).step("read the peer's groups")?;
            // Sessions differ in whether they list the primary group again, which changes no right.
            groups.push(peer.gid());
            groups.sort_unstable();
            groups.dedup();
            Ok(Caller { uid: peer.uid(), gid: peer.gid(), groups })
        }
    }
}

/// A process that has a pid here, and as many pids as this process has, is in this namespace.
fn shares_pid_namespace(client: &Untrusted, pid: i32) -> bool {
    static OWN_DEPTH: OnceLock<usize> = OnceLock::new();
    let depth = |process: &str| {
        let mut status = Vec::with_capacity(4096);
        File::open(format!("/proc/{process}/status")).ok()?.read_to_end(&mut status).ok()?;
        let pids = status.split(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(b"NSpid:"))?;
        Some(pids.iter().filter(|byte| **byte == b'\t').count())
    };
    let own = OWN_DEPTH.get().copied().or_else(|| depth("self").map(|depth| *OWN_DEPTH.get_or_init(|| depth)));
    let same = pid > 0 && own.is_some() && depth(&pid.to_string()) == own;
    // If the peer is still alive now, its pid was not another process's a moment ago. Linux has told since 6.5.
    same && match getsockopt(client, sockopt::PeerPidfd) {
        Ok(pidfd) => is_alive(&pidfd),
        Err(cause) => cause == nix::Error::ENOPROTOOPT,
    }
}

fn is_alive(pidfd: &OwnedFd) -> bool {
    rustix::event::poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
}
