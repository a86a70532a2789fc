//! This process's `ulimit`, `nice` and `taskset`, for its command.

use rustix::process::{Resource as Kernel, Rlimit, getrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};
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
