//! Stops every process in the sandbox while its files are copied, and lets them go on.
//!
//! It needs no cgroup. Parents stop before their children and go on after them, so no shell sees its job stop. A command
//! that undoes this, as with a timer that sends `SIGCONT`, spoils only the copy of its own files.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use crate::proc_stat::{self, Stat};
use crate::process_tree;

/// How long a process has to stop. Only one that is in a long system call, such as a large write, takes any time.
const PATIENCE: Duration = Duration::from_secs(2);

const PAUSE: Duration = Duration::from_micros(100);

/// Dropping it lets the processes go on.
pub struct Frozen {
    /// Those that were not stopped already, parents first.
    stopped: Vec<Pid>,
    /// How many living processes there are beside init's helpers. If they did not all stop, it is not 0.
    pub commands: usize,
}

impl Frozen {
    /// `is_helper` knows the children that init started.
    pub fn new(is_helper: impl Fn(&Pid) -> bool) -> Self {
        let (mut frozen, mut seen) = (Self { stopped: Vec::new(), commands: 0 }, HashSet::from([Pid::INIT]));
        let give_up_at = Instant::now() + PATIENCE;
        // Each round takes one generation. A stopped parent has no further children, so the rounds end.
        loop {
            let (is_late, mut next) = (Instant::now() > give_up_at, process_tree::below(Pid::INIT, |_| false));
            next.retain(|(pid, stat)| {
                !seen.contains(pid) && (is_late || stat.parent.is_some_and(|parent| seen.contains(&parent)))
            });
            let first = frozen.stopped.len();
            for (pid, _) in &next {
                seen.insert(*pid);
                let states = states(*pid);
                frozen.commands += usize::from(!is_helper(pid) && !states.iter().all(is_dead));
                if !states.iter().all(is_at_rest) && rustix::process::kill_process(*pid, Signal::STOP).is_ok() {
                    frozen.stopped.push(*pid);
                }
            }
            if next.is_empty() || is_late {
                frozen.commands = frozen.commands.max(is_late.into());
                return frozen;
            }
            for pid in &frozen.stopped[first..] {
                while !states(*pid).iter().all(is_at_rest) && Instant::now() <= give_up_at {
                    std::thread::sleep(PAUSE);
                }
            }
        }
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        // It fails for one that has been killed meanwhile.
        self.stopped.iter().rev().for_each(|pid| _ = rustix::process::kill_process(*pid, Signal::CONT));
    }
}

/// Those of each of a process's threads.
fn states(pid: Pid) -> Vec<char> {
    let threads = format!("/proc/{}/task", pid.as_raw_nonzero());
    let state = |thread: Pid| Some(Stat::read(&format!("{threads}/{}", thread.as_raw_nonzero())).ok()?.state);
    proc_stat::tasks(&threads).into_iter().flatten().filter_map(state).collect()
}

fn is_dead(state: &char) -> bool {
    matches!(state, 'Z' | 'X')
}

fn is_at_rest(state: &char) -> bool {
    is_dead(state) || matches!(state, 'T' | 't')
}
