//! A daemon's processes, as the host sees them.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal};
use sandboxd_tests::{World, eventually};

pub const WORKER: &str = "sandboxd-worker";
pub const INIT: &str = "sbx-init";
pub const TERMINAL: &str = "sbx-terminal";
pub const PROXY: &str = "sbx-proxy";

/// A field of `/proc/PID/status`, or nothing once the process has gone.
pub fn status(pid: u32, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

/// The most memory that a process has held, in MiB, without the pages of its program.
pub fn peak_mib(pid: u32) -> u64 {
    let kib = |field| status(pid, field).unwrap().trim_end_matches(" kB").parse::<u64>().unwrap();
    kib("VmHWM").saturating_sub(kib("RssFile")) >> 10
}

/// An orphan stays a zombie on a machine whose init is slow to reap.
pub fn is_alive(pid: u32) -> bool {
    status(pid, "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
}

/// Every process below the supervisor.
pub fn descendants(world: &World) -> Vec<u32> {
    let parents: Vec<(u32, u32)> = all().filter_map(|pid| Some((pid, status(pid, "PPid")?.parse().ok()?))).collect();
    let mut found = vec![world.daemon.id()];
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        found.extend(parents.iter().filter(|entry| entry.1 == parent).map(|entry| entry.0));
        next += 1;
    }
    found.split_off(1)
}

/// The living descendants with this name.
pub fn named(world: &World, name: &str) -> Vec<u32> {
    let is_named = |pid: &u32| status(*pid, "Name").as_deref() == Some(name) && is_alive(*pid);
    descendants(world).into_iter().filter(is_named).collect()
}

pub fn all() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

#[track_caller]
pub fn signal(pid: u32, signal: Signal) {
    assert!(try_signal(pid, signal), "process {pid} has gone");
}

pub fn try_signal(pid: u32, signal: Signal) -> bool {
    rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal).is_ok()
}

pub fn parent(pid: u32) -> u32 {
    status(pid, "PPid").unwrap().parse().unwrap()
}

pub fn uid(pid: u32) -> Option<u32> {
    status(pid, "Uid")?.split_whitespace().next()?.parse().ok()
}

pub fn anonymous_kib(pid: u32) -> usize {
    status(pid, "RssAnon").unwrap().trim_end_matches(" kB").parse().unwrap()
}

/// Not counting one inotify instance, which a worker opens when it first needs it, and keeps.
pub fn descriptors(pid: u32) -> usize {
    let targets = descriptor_targets(pid);
    targets.len() - usize::from(targets.iter().any(|target| target == Path::new("anon_inode:inotify")))
}

fn descriptor_targets(pid: u32) -> Vec<PathBuf> {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().filter_map(|entry| entry.ok()?.path().read_link().ok()).collect()
}

pub fn sockets(pid: u32) -> usize {
    let targets = descriptor_targets(pid).into_iter();
    // Copies of one descriptor count once.
    std::collections::HashSet::<_>::from_iter(targets.filter(|target| target.to_string_lossy().starts_with("socket:")))
        .len()
}

/// Whether descriptors have been sent to a process that it has not received.
pub fn has_descriptors_queued(pid: u32) -> bool {
    let queued = |entry: fs::DirEntry| {
        let info = fs::read_to_string(entry.path()).ok()?;
        info.lines().find_map(|line| line.strip_prefix("scm_fds:")?.trim().parse::<usize>().ok())
    };
    fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap().flatten().filter_map(queued).any(|count| count > 0)
}

pub fn stop(pid: u32) {
    signal(pid, Signal::STOP);
    eventually("it has stopped", || status(pid, "State").unwrap().starts_with('T'));
}

/// The host's mounts that mention a directory.
pub fn mounts_beneath(dir: &Path) -> usize {
    fs::read_to_string("/proc/self/mountinfo").unwrap().matches(dir.to_str().unwrap()).count()
}
