//! Gives one command the resource limits, niceness and processors that it asks for, as far as its reaper has them.

use rustix::io::Result;
use rustix::process::{Resource as Kernel, Rlimit};
use rustix::thread::CpuSet;
use sandboxd_protocol::processes::Resource;

use crate::messages::{Cut, Resources};

/// What a command gets that differs from what it would inherit from its reaper.
#[derive(Default)]
pub struct Granted {
    limits: Vec<(Kernel, Rlimit)>,
    nice: Option<i32>,
    cpus: Option<CpuSet>,
}

/// Also says what the command does not get.
pub fn grant(asked: &Resources) -> Result<(Granted, Vec<Cut>)> {
    let (mut granted, mut cuts) = (Granted::default(), Vec::new());
    for limit in &asked.limits {
        let resource = kernel_name(limit.resource);
        let own = rustix::process::getrlimit(resource);
        let maximum = lower(limit.hard, own.maximum);
        let given = Rlimit { current: lower(limit.soft, maximum), maximum };
        cuts.extend(given.current.filter(|_| given.current != limit.soft).map(|most| Cut::Limit(limit.resource, most)));
        granted.limits.extend((given != own).then_some((resource, given)));
    }
    if let Some(nice) = asked.nice {
        let own = rustix::process::getpriority_process(None)?;
        cuts.extend((nice < own).then_some(Cut::Nice(own)));
        granted.nice = (nice > own).then_some(nice);
    }
    if !asked.cpus.is_empty() {
        let (own, mut shared) = (rustix::thread::sched_getaffinity(None)?, CpuSet::new());
        let cpus = asked.cpus.iter().map(|cpu| *cpu as usize);
        cpus.filter(|cpu| *cpu < CpuSet::MAX_CPU && own.is_set(*cpu)).for_each(|cpu| shared.set(cpu));
        cuts.extend((shared.count() == 0).then_some(Cut::Cpus));
        granted.cpus = (shared.count() > 0 && shared != own).then_some(shared);
    }
    Ok((granted, cuts))
}

impl Granted {
    /// To this process. It allocates nothing, so a tight limit cannot make it fail.
    pub fn apply(&self) -> Result<()> {
        self.nice.into_iter().try_for_each(|nice| rustix::process::setpriority_process(None, nice))?;
        self.cpus.iter().try_for_each(|cpus| rustix::thread::sched_setaffinity(None, cpus))?;
        self.limits.iter().try_for_each(|(resource, limit)| rustix::process::setrlimit(*resource, *limit))
    }
}

/// `None` is no limit.
fn lower(one: Option<u64>, other: Option<u64>) -> Option<u64> {
    one.into_iter().chain(other).min()
}

fn kernel_name(resource: Resource) -> Kernel {
    match resource {
        Resource::As => Kernel::As,
        Resource::Core => Kernel::Core,
        Resource::Cpu => Kernel::Cpu,
        Resource::Data => Kernel::Data,
        Resource::Fsize => Kernel::Fsize,
        Resource::Locks => Kernel::Locks,
        Resource::Memlock => Kernel::Memlock,
        Resource::Msgqueue => Kernel::Msgqueue,
        Resource::Nice => Kernel::Nice,
        Resource::Nofile => Kernel::Nofile,
        Resource::Nproc => Kernel::Nproc,
        Resource::Rss => Kernel::Rss,
        Resource::Rtprio => Kernel::Rtprio,
        Resource::Rttime => Kernel::Rttime,
        Resource::Sigpending => Kernel::Sigpending,
        Resource::Stack => Kernel::Stack,
    }
}
