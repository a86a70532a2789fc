//! The sandbox's process tree as its own `/proc` shows it: measuring a branch, and killing what has no keeper.

use std::collections::HashMap;

use rustix::process::{Pid, Signal};

use super::messages::Usage;

/// What the processes below `top` use now, with the CPU time of the children that they have reaped.
pub fn usage_below(top: Pid) -> Usage {
    let tick = 1_000_000_000 / rustix::param::clock_ticks_per_second();
    let mut usage = Usage::default();
    for process in below(top, scan(), |_| false) {
        let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(process.pid.as_raw_nonzero().get()));
        let own = clock.and_then(nix::time::ClockId::now).map_or(0, |time| std::time::Duration::from(time).as_nanos());
        usage.cpu_ns += own as u64 + process.reaped_ticks * tick;
        usage.memory_bytes += process.resident_pages * rustix::param::page_size() as u64;
    }
    usage
}

/// Kills every process that is not at or below a child of init which is `kept`. Says whether there was one.
pub fn kill_strays(kept: impl Fn(Pid) -> bool) -> bool {
    let strays = below(Pid::INIT, scan(), kept);
    for stray in &strays {
        // Either may have gone already. A group is killed at one stroke, so its members cannot fork their way out.
        // Every command has a session of its own, so only init and the keepers are in group 1, where -1 means all.
        if let Some(group) = stray.group.filter(|group| !group.is_init()) {
            let _ = rustix::process::kill_process_group(group, Signal::KILL);
        }
        let _ = rustix::process::kill_process(stray.pid, Signal::KILL);
    }
    !strays.is_empty()
}

/// The device number of a process's terminal, and the process group that is in its foreground.
pub fn foreground_job(pid: Pid) -> Option<(u64, Pid)> {
    read(pid)?.foreground.filter(|(_, group)| !group.is_init())
}

#[derive(Debug, PartialEq, Eq)]
struct Process {
    pid: Pid,
    parent: Pid,
    group: Option<Pid>,
    foreground: Option<(u64, Pid)>,
    reaped_ticks: u64,
    resident_pages: u64,
}

fn scan() -> Vec<Process> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    pids.filter_map(read).collect()
}

fn read(pid: Pid) -> Option<Process> {
    parse(pid, &std::fs::read(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?)
}

fn parse(pid: Pid, stat: &[u8]) -> Option<Process> {
    // A process chooses its name, parentheses and all. The fields after it start with the third.
    let rest = std::str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    let fields: Vec<&str> = rest.split_ascii_whitespace().collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    let pid_field = |number| Pid::from_raw(field(number)?.try_into().ok()?);
    Some(Process {
        pid,
        parent: pid_field(4)?,
        group: pid_field(5),
        foreground: field(7).zip(pid_field(8)),
        reaped_ticks: field(16)? + field(17)?,
        resident_pages: field(24)?,
    })
}

/// The descendants of `top`, without the branches at which `skip` holds.
fn below(top: Pid, all: Vec<Process>, skip: impl Fn(Pid) -> bool) -> Vec<Process> {
    let mut children: HashMap<Pid, Vec<Process>> = HashMap::new();
    for process in all.into_iter().filter(|process| !skip(process.pid)) {
        children.entry(process.parent).or_default().push(process);
    }
    let mut found = children.remove(&top).unwrap_or_default();
    let mut next = 0;
    while let Some(process) = found.get(next) {
        found.extend(children.remove(&process.pid).unwrap_or_default());
        next += 1;
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_a_parent() {
        let pid = |number| Pid::from_raw(number).unwrap();
        let stat = b"9 (a) S 1 1 \xff) R 7 8 8 0 -1 0 0 0 0 0 1 2 3 4 20 0 1 0 5 4096 11 0\n";
        let expected = Process {
            pid: pid(9),
            parent: pid(7),
            group: Some(pid(8)),
            foreground: None,
            reaped_ticks: 7,
            resident_pages: 11,
        };
        assert_eq!(parse(pid(9), stat), Some(expected));
    }
}
