//! What a sandbox's cgroup has counted, and whether it was the sandbox's own limit that struck.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use sandbox_core::plan::Handle;

/// The OOM killer runs for a charge of at most 8 pages, and the largest page size is 64 KiB.
const LARGEST_CHARGE: u64 = 512 << 10;

pub struct Counters {
    memory_events: Option<File>,
    memory_peak: Option<File>,
    pids_events: Option<File>,
    pids_peak: Option<File>,
}

/// How often limits have struck in the sandbox: its own, or those above it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    pub killed_for_memory: u64,
    /// How often it ran out of memory at its own limit. Only cgroup v2 counts that.
    own_out_of_memory: Option<u64>,
    pub refused_forks: u64,
    pub refused_connections: u64,
}

impl Counters {
    /// `take` gives the launcher's descriptors.
    pub(super) fn new(mut take: impl FnMut(Handle) -> Option<OwnedFd>) -> Self {
        let [memory_events, memory_peak, pids_events, pids_peak] =
            [Handle::MemoryEvents, Handle::MemoryPeak, Handle::PidsEvents, Handle::PidsPeak]
                .map(|handle| take(handle).map(File::from));
        Self { memory_events, memory_peak, pids_events, pids_peak }
    }

    pub(super) fn read(&self, refused_connections: u64) -> Counts {
        let [kills, own_out_of_memory] = numbers(&self.memory_events, ["oom_kill ", "oom "]);
        let [forks] = numbers(&self.pids_events, ["max "]);
        Counts {
            killed_for_memory: kills.unwrap_or(0),
            own_out_of_memory,
            refused_forks: forks.unwrap_or(0),
            refused_connections,
        }
    }

    /// Whether the sandbox reached its own `limit` between two readings. Cgroup v1 tells only whether it ever has.
    pub fn reached_memory(&self, limit: u64, before: Counts, after: Counts) -> bool {
        match after.own_out_of_memory {
            Some(count) => count > before.own_out_of_memory.unwrap_or(0),
            None => peak(&self.memory_peak).is_none_or(|peak| peak + LARGEST_CHARGE >= limit),
        }
    }

    /// Whether it has ever reached its own `limit`, or the kernel cannot tell.
    pub fn reached_pids(&self, limit: u32) -> bool {
        peak(&self.pids_peak).is_none_or(|peak| peak >= limit.into())
    }
}

fn peak(file: &Option<File>) -> Option<u64> {
    numbers(file, [""])[0]
}

/// The number after each key, in a cgroup file of lines.
fn numbers<const N: usize>(file: &Option<File>, keys: [&str; N]) -> [Option<u64>; N] {
    let mut bytes = [0; 256];
    let length = file.as_ref().and_then(|file| file.read_at(&mut bytes, 0).ok()).unwrap_or(0);
    let text = str::from_utf8(&bytes[..length]).unwrap_or_default();
    keys.map(|key| text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok()))
}
