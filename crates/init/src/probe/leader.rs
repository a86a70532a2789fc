//! A terminal's own program: what it is now, and whether the pipes that it writes to have been emptied.

use std::collections::VecDeque;
use std::io;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::inspect::{self, Inspector, Wait};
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
    /// While it or its subshell is stopped, what the readers of its output and errors are doing. `Reading` means that all, and those
    /// behind them, have passed on what they were given.
    pub pipes: Option<InputWait>,
}

pub(crate) fn leader(pid: Pid) -> Option<Leader> {
    let (stat, line) = (Stat::of(pid).ok()?, inspect::read(&format!("/proc/{pid}/cmdline")).ok()?);
    let line = if line.len() <= MAX_ARGUMENT_BYTES { line.trim_end_matches('\0') } else { "" };
    Some(Leader {
        image: stat.stack_start,
        arguments: line.split_terminator('\0').map(str::to_owned).collect(),
        pipes: readers_of_output(pid).unwrap_or(Some(InputWait::Unknown)),
    })
}

/// Looks at each reader after the writer before it, so that no output passes unseen from one to the next.
fn readers_of_output(first: Pid) -> io::Result<Option<InputWait>> {
    let inspector = Inspector::new();
    let (processes, mut others) = (inspector.processes()?, Vec::new());
    let is_waiting = |stat: &Stat| stat.group == Some(first) && stat.state == 'T';
    if !processes.iter().any(|(_, stat)| is_waiting(stat)) {
        return Ok(None);
    }
    for (pid, stat) in processes.into_iter().filter(|(pid, stat)| *pid != first && !is_waiting(stat)) {
        others.push((pid, stat, inspector.descriptors(pid)?));
    }
    let mut writers = VecDeque::from([first]);
    while let Some(writer) = writers.pop_front() {
        inspector.check_time()?;
        let outputs = [1, 2].map(|fd| inspect::target(&format!("/proc/{writer}"), fd));
        let is_output = |target: &String| outputs.contains(target) && !target.starts_with("/dev/");
        for (pid, stat, _) in
            others.extract_if(.., |(.., files)| files.iter().any(|file| file.is_readable && is_output(&file.target)))
        {
            let threads = inspector.threads(pid)?;
            let reads = threads.iter().any(|thread| matches!(thread.wait, Wait::Input { .. }));
            match without_reader(&threads, stat.processor_time()) {
                InputWait::NotReading if reads => writers.push_back(pid),
                _ if threads.is_empty() => {}
                wait => return Ok(Some(wait)),
            }
        }
    }
    Ok(Some(InputWait::Reading))
}
