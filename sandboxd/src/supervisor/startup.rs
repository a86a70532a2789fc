//! What a supervisor takes hold of before it listens: its privilege and its cgroup.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use nix::sched::CloneFlags;
use rustix::mount::MountPropagationFlags;
use rustix::process::{PidfdFlags, Resource, Rlimit};
use rustix::thread::CapabilitySet;
use sandbox_core::cgroup::Cgroup;
use sandbox_core::confine::privileges;
use sandbox_core::launcher::{Host, IdMap, diagnose, mount_template};
use sandbox_core::plan::Privilege;
use sandbox_core::sys::{self, SingleThreaded};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use super::id_ranges;
use crate::config::Config;

/// Readies this process to start launchers. Without `CAP_SYS_ADMIN` it first moves into a user namespace.
pub fn take_charge(config: &Config, read_only_executable: Result<()>) -> Result<(Host, Cgroup)> {
    let alone = SingleThreaded::check().step("check that /proc is mounted and the supervisor has one thread")?;
    // Clients know the daemon by this name, and starting over from a descriptor has changed it.
    rustix::thread::set_name(c"sandboxd").step("name the process")?;
    // Left ignored by a parent, it would make children vanish unreported.
    sys::reset_signal(nix::sys::signal::Signal::SIGCHLD).step("reset SIGCHLD")?;
    let descriptor_limit = raise_descriptor_limit()?;

    let is_root = rustix::process::geteuid().is_root() && privileges::holds(CapabilitySet::SYS_ADMIN);
    let (privilege, own_range) = if is_root {
        (Privilege::Privileged, None)
    } else {
        (Privilege::Rootless, enter_user_namespace(alone, config)?)
    };
    diagnose::detect_container();
    let template = mount_template::make(alone);
    privileges::forbid_tracing()?;
    // If this fails, each launcher tries for itself and reports why.
    let root_map = File::open("/proc").ok().filter(|_| is_root);
    let root_map = root_map
        .and_then(|proc| IdMap::between(alone, proc.as_fd(), (0, 0), (config.reserved_id, config.reserved_id)).ok());
    let supervisor =
        rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty()).step("open a pidfd")?;
    if let Err(error) = &read_only_executable {
        tracing::warn!("{error}; `nested` will be refused");
    }
    let host = Host {
        alone,
        privilege,
        reserved_id: config.reserved_id,
        own_range,
        root_map,
        template,
        supervisor,
        descriptor_limit,
        read_only_executable,
    };
    Ok((host, Cgroup::own()))
}

/// Tells systemd that the socket is there. A client that came before that would start a daemon of its own.
pub fn notify_ready() {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return };
    let address = match name.as_encoded_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(&name),
    };
    if let Err(cause) = address.and_then(|address| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address)) {
        tracing::warn!("{}", Error::io("tell the service manager that the daemon is ready", cause));
    }
}

/// Returns the limit for commands, which stays below the daemon's. The kernel counts a user's descriptors in flight
/// against each sender's own limit, so a command that could reach ours could stop that user's other sandboxes.
fn raise_descriptor_limit() -> Result<Rlimit> {
    let Rlimit { current, maximum } = rustix::process::getrlimit(Resource::Nofile);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .step("raise the descriptor limit")?;
    let maximum = maximum.map(|own| own - own / 4);
    Ok(Rlimit { current: current.min(maximum), maximum })
}

/// The worker shares both namespaces, because a descriptor can be mounted from only where it was opened.
/// Returns the user's range of ids, if the namespace has one.
fn enter_user_namespace(alone: SingleThreaded, config: &Config) -> Result<Option<(u32, u32)>> {
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    // In the namespace, every other user appears as the overflow uid.
    let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap_or_default();
    if overflow.trim() == uid.to_string() && config.socket_mode & 0o077 != 0 {
        return Err(Error::denied("a daemon run by `nobody` cannot tell its user from others; use --socket-mode 600"));
    }
    let enter = || {
        let unshare = || Ok(nix::sched::unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?);
        let range = id_ranges::unshare_with_range(alone, (uid, gid), unshare)?;
        if range.is_none() {
            fs::write("/proc/self/setgroups", "deny")?;
            // `newuidmap` may have succeeded before `newgidmap` failed.
            if fs::read("/proc/self/uid_map")?.is_empty() {
                fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
            }
            fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
        }
        // Disks that the host mounts later still appear. AppArmor's restriction shows itself here.
        rustix::mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        Ok(range)
    };
    enter().map_err(|cause| diagnose::namespaces("enter a user namespace", cause))
}
