//! A terminal's own program: what it is now, and whether the pipes that it writes to have been emptied.

use std::collections::VecDeque;
use std::io;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::inspect::{self, CONTROLLING_TERMINAL, Descriptor, Inspector, Wait};
use super::job::{InputWait, without_reader};
use crate::proc_stat::Stat;

/// How much of a command line is told. An interactive shell's is short.
const MAX_ARGUMENT_BYTES: usize = 4096;

#[derive(Debug, Serialize, Deserialize)]
pub struct Leader {
    /// The start of its stack, which is placed at random by each `execve`.
    pub image: u64,
    /// Empty if they are too long.
    pub arguments: Vec<String>,
    /// If it is itself blocked reading the terminal, which is also its standard input.
    pub reading: Option<Reading>,
    /// While it or its subshell is stopped, what the readers of its output and errors are doing. `Reading` means that
    /// they, and the readers of their own output, have passed on all that they were given.
    pub pipes: Option<InputWait>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reading {
    /// In a `read` with room for more than a byte.
    Lines,
    Keys,
}

pub(crate) fn leader(pid: Pid) -> Option<Leader> {
    let (stat, line) = (Stat::of(pid).ok()?, inspect::read(&format!("/proc/{pid}/cmdline")).ok()?);
    let line = if line.len() <= MAX_ARGUMENT_BYTES { line.trim_end_matches('\0') } else { "" };
    Some(Leader {
        image: stat.stack_start,
        arguments: line.split_terminator('\0').map(str::to_owned).collect(),
        reading: stat.foreground.and_then(|(terminal, _)| reading(pid, terminal).ok()?),
        pipes: readers_of_output(pid).unwrap_or(Some(InputWait::Unknown)),
    })
}

fn reading(pid: Pid, terminal: u64) -> io::Result<Option<Reading>> {
    let (inspector, devices) = (Inspector::new(), [terminal, CONTROLLING_TERMINAL]);
    for thread in inspector.threads(pid)? {
        if thread.device(0).is_some_and(|input| devices.contains(&input)) && inspector.reads_from(&thread, &devices)? {
            return Ok(Some(if matches!(thread.wait, Wait::Read(_)) { Reading::Lines } else { Reading::Keys }));
        }
    }
    Ok(None)
}

/// Looks at each reader after the writer before it, so that no output passes unseen from one to the next.
fn readers_of_output(first: Pid) -> io::Result<Option<InputWait>> {
    let inspector = Inspector::new();
    let mut others = inspector.processes()?;
    if others.extract_if(.., |(_, stat)| stat.group == Some(first) && stat.state == 'T').count() == 0 {
        return Ok(None);
    }
    others.retain(|(pid, _)| *pid != first);
    let mut writers = VecDeque::from([first]);
    while let Some(writer) = writers.pop_front() {
        let outputs = [1, 2].map(|fd| inspect::target(&format!("/proc/{writer}"), fd));
        let is_read =
            |file: &Descriptor| file.is_readable && outputs.contains(&file.target) && !is_device(&file.target);
        let (mut unrelated, mut asleep, mut parents) = (Vec::new(), Vec::new(), Vec::new());
        for (pid, stat) in others {
            if !inspector.has_descriptor(pid, is_read)? {
                unrelated.push((pid, stat));
                continue;
            }
            let threads = inspector.threads(pid)?;
            match without_reader(&threads, stat.processor_time()) {
                InputWait::NotReading if threads.iter().any(|thread| !thread.fds().is_empty()) => {
                    writers.push_back(pid);
                    parents.extend(stat.parent);
                }
                InputWait::NotReading => asleep.push((pid, stat.parent)),
                _ if threads.is_empty() => {}
                wait => return Ok(Some(wait)),
            }
        }
        // A subshell that waits for the reader below it holds the pipe too.
        while let Some(parent) = parents.pop() {
            parents.extend(asleep.extract_if(.., |(pid, _)| *pid == parent).filter_map(|(_, above)| above));
        }
        if !asleep.is_empty() {
            return Ok(Some(InputWait::NotReading));
        }
        others = unrelated;
    }
    Ok(Some(InputWait::Reading))
}

fn is_device(path: &str) -> bool {
    path.starts_with("/dev/") && !path.starts_with("/dev/shm/")
}
