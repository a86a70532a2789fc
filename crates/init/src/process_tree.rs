//! The sandbox's process tree as its own `/proc` shows it: measuring a branch, and killing what has no reaper.

use std::collections::HashMap;

use rustix::process::{Pid, Signal};

use crate::messages::Usage;
use crate::proc_stat::{self, Stat};

/// What the processes below `top` use now, with the CPU time of the children that they have reaped.
pub fn usage_below(top: Pid) -> Usage {
    let tick = 1_000_000_000 / rustix::param::clock_ticks_per_second();
    let mut usage = Usage::default();
    for (pid, process) in below(top, |_| false) {
        let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid.as_raw_nonzero().get()));
        let own = clock.and_then(nix::time::ClockId::now).map_or(0, |time| std::time::Duration::from(time).as_nanos());
        usage.cpu_ns += own as u64 + process.reaped_ticks * tick;
        usage.memory_bytes += process.resident_pages * rustix::param::page_size() as u64;
    }
    usage
}

/// Kills every process that is not at or below a child of init which is `kept`. Says whether there was one.
pub fn kill_strays(kept: impl Fn(Pid) -> bool) -> bool {
    let strays = below(Pid::INIT, kept);
    for (pid, stray) in &strays {
        // Either may have gone already. A group is killed at one stroke, so its members cannot fork their way out.
        // No command is in init's session, so only init and its children are in group 1, where -1 means all.
        if let Some(group) = stray.group.filter(|group| !group.is_init()) {
            let _ = rustix::process::kill_process_group(group, Signal::KILL);
        }
        let _ = rustix::process::kill_process(*pid, Signal::KILL);
    }
    !strays.is_empty()
}

/// The device number of a process's terminal, and the process group that is in its foreground.
pub fn foreground_job(pid: Pid) -> Option<(u64, Pid)> {
    Stat::of(pid).ok()?.foreground.filter(|(_, group)| !group.is_init())
}

/// The descendants of `top`, without the branches at which `skip` holds.
pub fn below(top: Pid, skip: impl Fn(Pid) -> bool) -> Vec<(Pid, Stat)> {
    let mut children: HashMap<Option<Pid>, Vec<(Pid, Stat)>> = HashMap::new();
    for pid in proc_stat::tasks("/proc").into_iter().flatten().filter(|pid| !skip(*pid)) {
        if let Ok(stat) = Stat::of(pid) {
            children.entry(stat.parent).or_default().push((pid, stat));
        }
    }
    let mut found = children.remove(&Some(top)).unwrap_or_default();
    let mut next = 0;
    while let Some((pid, _)) = found.get(next) {
        found.extend(children.remove(&Some(*pid)).unwrap_or_default());
        next += 1;
    }
    found
}
