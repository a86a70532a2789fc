//! Whether a terminal's foreground job would take input now, and which process it is that reads.

use std::io;
use std::time::Duration;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::inspect::{CONTROLLING_TERMINAL, Inspector, Thread, Wait};
use crate::proc_stat::Stat;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum InputWait {
    /// A thread is blocked until the terminal has input.
    Reading,
    /// No thread is reading the terminal: all are asleep in other system calls.
    NotReading,
    /// No thread is reading the terminal, but one is runnable, stopped or waiting for a disk, or the job has ended and
    /// its shell has yet to notice. The value is the job's CPU time so far, which tells work from a stall.
    Busy(Duration),
    /// No thread was seen reading the terminal, but some could not be inspected, as when a process is not dumpable.
    Unknown,
}

/// The processes that are blocked until a terminal has input, each with all its threads.
pub(super) struct Readers {
    pub found: Vec<(Pid, Vec<Thread>)>,
    pub wait: InputWait,
}

/// `terminal` is the `st_rdev` of the PTY's slave side, and `group` is in its foreground.
///
/// The caller must be allowed to trace the processes, and `/proc` must be that of its PID namespace.
pub(crate) fn input_wait(terminal: u64, group: Pid) -> InputWait {
    let inspector = Inspector::new();
    let readers = inspector.processes().and_then(|processes| readers(&inspector, &processes, terminal, group));
    readers.map_or(InputWait::Unknown, |readers| readers.wait)
}

pub(super) fn readers(
    inspector: &Inspector,
    processes: &[(Pid, Stat)],
    terminal: u64,
    group: Pid,
) -> io::Result<Readers> {
    let reads = |threads: &[Thread], devices: &[u64]| {
        threads.iter().try_fold(false, |found, thread| io::Result::Ok(found || inspector.reads_from(thread, devices)?))
    };
    let (mut found, mut others, mut time) = (Vec::new(), Vec::new(), Duration::ZERO);
    for (pid, stat) in processes.iter().filter(|(_, stat)| stat.group == Some(group)) {
        let threads = inspector.threads(*pid)?;
        time += stat.processor_time();
        if reads(&threads, &[terminal, CONTROLLING_TERMINAL])? {
            found.push((*pid, threads));
        } else {
            others.extend(threads);
        }
    }
    let wait = without_reader(&others, time);
    // A client of tmux, screen or a shared ssh connection hands the terminal to its server, which has none of its own.
    if found.is_empty() && wait == InputWait::NotReading {
        for (pid, _) in processes.iter().filter(|(pid, stat)| stat.foreground.is_none() && stat.group == Some(*pid)) {
            let threads = inspector.threads(*pid)?;
            if reads(&threads, &[terminal])? {
                found.push((*pid, threads));
            }
        }
    }
    Ok(Readers { wait: if found.is_empty() { wait } else { InputWait::Reading }, found })
}

/// What threads are doing, none of which reads. `time` is the processor time of their processes.
pub(super) fn without_reader(threads: &[Thread], time: Duration) -> InputWait {
    if threads.iter().any(|thread| thread.wait == Wait::Hidden) {
        InputWait::Unknown
    } else if threads.is_empty() || threads.iter().any(|thread| matches!(thread.wait, Wait::Running | Wait::Stopped)) {
        InputWait::Busy(time)
    } else {
        InputWait::NotReading
    }
}
