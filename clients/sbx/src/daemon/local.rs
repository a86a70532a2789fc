//! Connects to a daemon on this machine.

use std::path::Path;

use rustix::process::{Resource as Kernel, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use sandboxd_client::{Client, Result};

/// Limits that are usually unlimited, and that would end a daemon which reached them.
const FATAL_TO_A_DAEMON: [Kernel; 4] = [Kernel::As, Kernel::Cpu, Kernel::Data, Kernel::Fsize];

/// Without a `socket`, finds a daemon or starts one.
pub fn connect(socket: Option<&Path>) -> Result<Client> {
    socket.map_or_else(|| lifted(Client::discover), Client::connect)
}

/// Runs `connect`, which may start a daemon for later callers too, free of what this process can lift: its choice of
/// processors, and its soft limits. A hard limit and a niceness cannot be undone.
fn lifted<T>(connect: impl FnOnce() -> T) -> T {
    let (limits, cpus) = (FATAL_TO_A_DAEMON.map(|kernel| (kernel, getrlimit(kernel))), sched_getaffinity(None));
    let lowered = || limits.iter().filter(|(_, limit)| limit.current != limit.maximum);
    let mut all = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
    // A process may always do these. If it fails to, later commands are told what the daemon lacks.
    lowered().for_each(|(kernel, limit)| _ = setrlimit(*kernel, Rlimit { current: limit.maximum, ..*limit }));
    let _ = cpus.and_then(|_| sched_setaffinity(None, &all));
    let connected = connect();
    let _ = cpus.and_then(|cpus| sched_setaffinity(None, &cpus));
    lowered().for_each(|(kernel, limit)| _ = setrlimit(*kernel, *limit));
    connected
}
