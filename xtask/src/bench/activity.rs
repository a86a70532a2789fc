//! The processor time of a daemon's processes, from `/proc`, and when they come to rest.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::wire::PATIENCE_SECS;
use crate::daemon::Daemon;
use crate::processes;

/// Longer than the daemon puts off any work that follows a start.
const QUIET: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(5);

/// Of every live thread of the daemon and of all that runs beneath it.
pub fn cpu_time(daemon: &Daemon) -> Result<Duration> {
    let mut nanoseconds = 0;
    for pid in processes::descendants(daemon.pid())?.iter().map(|process| process.pid).chain([daemon.pid()]) {
        // A process or a thread can end at any moment, so a missing file is no failure.
        for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
            let Ok(stat) = fs::read_to_string(thread.path().join("schedstat")) else { continue };
            nanoseconds += stat.split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
    }
    ensure!(nanoseconds > 0, "this kernel keeps no scheduler statistics");
    Ok(Duration::from_nanos(nanoseconds))
}

/// Waits until none of the daemon's processes runs or ends any more, and returns when the last one did.
pub fn wait_for_rest(daemon: &Daemon) -> Result<Instant> {
    let start = Instant::now();
    let (mut last_change, mut last_time) = (start, cpu_time(daemon)?);
    while last_change.elapsed() < QUIET {
        ensure!(start.elapsed().as_secs() < PATIENCE_SECS, "the daemon never came to rest");
        std::thread::sleep(POLL);
        let time = cpu_time(daemon)?;
        if time != last_time {
            (last_change, last_time) = (Instant::now(), time);
        }
    }
    Ok(last_change)
}
