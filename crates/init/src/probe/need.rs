//! Whether a terminal's foreground job can go on only with input.
//!
//! That a program reads its terminal does not show it. A relay always reads, and the answer is that of the terminal
//! behind it. An event loop reads while it waits for a timer, a child or a server.

use std::io;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::inspect::{Descriptor, Inspector, Thread, Wait};
use super::job::{InputWait, readers};
use crate::proc_stat::Stat;

/// How many relays are followed, one behind the other.
const MAX_RELAYS: u8 = 8;

/// In order from the weakest sign that input is needed to the strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum InputNeed {
    /// Nothing reads the terminal.
    No,
    Doubtful(Doubt),
    /// A process reads the terminal, and waits for nothing else.
    Certain,
}

/// What else a program that takes input may be waiting for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Doubt {
    /// A child that is at work.
    Child,
    /// It cannot be inspected, and may not be reading at all.
    Hidden,
    /// Another process or machine, as `ssh` does.
    Peer,
    /// A timer, another of its threads, or a child that is idle.
    Timer,
}

/// As [`super::input_wait`].
pub(crate) fn input_need(terminal: u64, group: Pid) -> InputNeed {
    let inspector = Inspector::new();
    let need =
        inspector.processes().and_then(|processes| Probe { inspector, processes }.job(terminal, group, MAX_RELAYS));
    need.unwrap_or(InputNeed::Doubtful(Doubt::Hidden))
}

struct Probe {
    inspector: Inspector,
    processes: Vec<(Pid, Stat)>,
}

impl Probe {
    fn job(&self, terminal: u64, group: Pid, relays: u8) -> io::Result<InputNeed> {
        let readers = readers(&self.inspector, &self.processes, terminal, group)?;
        let mut need =
            if readers.wait == InputWait::Unknown { InputNeed::Doubtful(Doubt::Hidden) } else { InputNeed::No };
        for (pid, threads) in &readers.found {
            need = need.max(match self.behind_relay(threads, relays)? {
                // It may have woken since, with output that it has yet to pass on.
                Some(_) if self.inspector.threads(*pid)?.iter().any(|it| it.wait == Wait::Running) => InputNeed::No,
                Some(need) => need,
                None => self.doubt(*pid, threads)?.map_or(InputNeed::Certain, InputNeed::Doubtful),
            });
        }
        Ok(need)
    }

    /// `None` if the threads read no other terminal's output.
    fn behind_relay(&self, threads: &[Thread], relays: u8) -> io::Result<Option<InputNeed>> {
        let unsure = InputNeed::Doubtful(Doubt::Peer);
        let mut answer = None;
        for (thread, fd) in sources(threads) {
            self.inspector.check_time()?;
            let Some(inner) = thread.slave_of(fd) else { continue };
            let mut jobs = self.processes.iter().filter_map(|(_, stat)| stat.foreground);
            let need = match jobs.find(|(terminal, _)| *terminal == inner) {
                Some((_, group)) if relays > 0 => self.job(inner, group, relays - 1)?,
                _ => unsure,
            };
            // The outer screen's modes are the relay's, so they cannot settle a doubt about a timer.
            let need = if need == InputNeed::Doubtful(Doubt::Timer) { unsure } else { need };
            // Of several terminals, we cannot tell which gets the keys.
            answer = Some(if answer.is_none_or(|other| other == need) { need } else { unsure });
        }
        Ok(answer)
    }

    /// The strongest doubt about a process that reads the terminal.
    fn doubt(&self, pid: Pid, threads: &[Thread]) -> io::Result<Option<Doubt>> {
        let mut doubts = Vec::new();
        // A shell's prompt waits for the terminal alone, whatever its children do.
        if threads.len() > 1 || sources(threads).count() > 1 {
            let children = self.children(pid)?;
            doubts.extend(children.first().map(|_| Doubt::Timer));
            let is_at_work = |thread: &Thread| matches!(thread.wait, Wait::Running | Wait::Sleep);
            doubts.extend(children.iter().any(is_at_work).then_some(Doubt::Child));
        }
        for (thread, fd) in sources(threads) {
            self.inspector.check_time()?;
            let target = thread.target(fd);
            if target == "anon_inode:[timerfd]" {
                doubts.push(Doubt::Timer);
            } else if (target.starts_with("pipe:") || target.starts_with("socket:"))
                && !self.inspector.has_descriptor(pid, |other| is_other_end(&target, other))?
            {
                doubts.push(Doubt::Peer);
                break;
            }
        }
        let has_timer = |(index, thread): (usize, &Thread)| match &thread.wait {
            // Beside the main thread and the reader, a runtime's threads keep timers for their housekeeping.
            Wait::Input { has_timeout, .. } | Wait::Other { has_timeout } => {
                *has_timeout && (index == 0 || reads_a_terminal(thread))
            }
            Wait::Sleep | Wait::Running => true,
            Wait::Read(_) | Wait::Stopped | Wait::Hidden => false,
        };
        doubts.extend(threads.iter().enumerate().any(has_timer).then_some(Doubt::Timer));
        Ok(doubts.into_iter().min())
    }

    /// The threads of a process's descendants in its own group. Those in another are background jobs.
    fn children(&self, pid: Pid) -> io::Result<Vec<Thread>> {
        let group = self.processes.iter().find(|(other, _)| *other == pid).and_then(|(_, stat)| stat.group);
        let (mut parents, mut threads) = (vec![pid], Vec::new());
        while let Some(parent) = parents.pop() {
            self.inspector.check_time()?;
            for (child, _) in self.processes.iter().filter(|(_, it)| it.parent == Some(parent) && it.group == group) {
                threads.extend(self.inspector.threads(*child)?);
                parents.push(*child);
            }
        }
        Ok(threads)
    }
}

fn sources(threads: &[Thread]) -> impl Iterator<Item = (&Thread, u64)> {
    threads.iter().flat_map(|thread| thread.fds().iter().map(move |fd| (thread, *fd)))
}

fn reads_a_terminal(thread: &Thread) -> bool {
    thread.fds().iter().map(|fd| thread.target(*fd)).any(|path| path == "/dev/tty" || path.starts_with("/dev/pts/"))
}

/// An event loop holds both ends of the pipe or socket through which it wakes itself. The two sockets of a pair are
/// made one after the other, which `/proc` shows no better than by their numbers.
fn is_other_end(target: &str, other: &Descriptor) -> bool {
    let number = |target: &str| target.strip_prefix("socket:[")?.strip_suffix(']')?.parse::<u64>().ok();
    match number(target).zip(number(&other.target)) {
        Some((socket, other_socket)) => socket.abs_diff(other_socket) == 1 && is_unnamed_unix_socket(socket),
        None => other.target == target && other.is_writable && target.starts_with("pipe:"),
    }
}

/// In the table, a connected socket has the state `03`, and one with no address ends with its inode number.
fn is_unnamed_unix_socket(socket: u64) -> bool {
    let (table, socket) = (super::inspect::read("/proc/net/unix").unwrap_or_default(), socket.to_string());
    table
        .lines()
        .any(|line| matches!(line.split_whitespace().collect::<Vec<_>>()[..], [.., "03", last] if last == socket))
}
