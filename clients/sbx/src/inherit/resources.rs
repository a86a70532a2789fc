//! This process's `ulimit`, `nice` and `taskset`: for its command, and not for a daemon that it starts.

use rustix::process::{Resource as Kernel, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use sandboxd_protocol::processes::{Resource, ResourceLimit, Resources};

const LIMITS: [(Resource, Kernel); 16] = [
    (Resource::As, Kernel::As),
    (Resource::Core, Kernel::Core),
    (Resource::Cpu, Kernel::Cpu),
    (Resource::Data, Kernel::Data),
    (Resource::Fsize, Kernel::Fsize),
    (Resource::Locks, Kernel::Locks),
    (Resource::Memlock, Kernel::Memlock),
    (Resource::Msgqueue, Kernel::Msgqueue),
    (Resource::Nice, Kernel::Nice),
    (Resource::Nofile, Kernel::Nofile),
    (Resource::Nproc, Kernel::Nproc),
    (Resource::Rss, Kernel::Rss),
    (Resource::Rtprio, Kernel::Rtprio),
    (Resource::Rttime, Kernel::Rttime),
    (Resource::Sigpending, Kernel::Sigpending),
    (Resource::Stack, Kernel::Stack),
];

/// Limits that are usually unlimited, and that would end a daemon which reached them.
const FATAL_TO_A_DAEMON: [Kernel; 4] = [Kernel::As, Kernel::Cpu, Kernel::Data, Kernel::Fsize];

/// `None` for another machine's daemon, to which this machine's numbers mean nothing.
pub fn own() -> Option<Resources> {
    let limit = |(resource, kernel)| {
        let Rlimit { current, maximum } = getrlimit(kernel);
        ResourceLimit { resource, soft: current, hard: maximum }
    };
    let numbers = |set: CpuSet| (0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).map(|cpu| cpu as u32).collect();
    crate::daemon::remote().is_none().then(|| Resources {
        limits: LIMITS.map(limit).into(),
        nice: rustix::process::getpriority_process(None).ok(),
        cpus: sched_getaffinity(None).map(numbers).unwrap_or_default(),
    })
}

/// Runs `connect`, which may start a daemon for later callers too, free of what this process can lift: its choice of
/// processors, and its soft limits. A hard limit and a niceness cannot be undone.
pub fn lifted<T>(connect: impl FnOnce() -> T) -> T {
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
