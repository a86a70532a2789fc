//! A reaper: the subreaper above one command, so that all which the command starts stays one tree.
//!
//! When a command leaves nothing behind, its reaper takes the next one.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::sys::signal::SigSet;
use rustix::process::Pid;
use sandbox_core::sys::{self, SingleThreaded};
use sandboxd_ipc::Channel;

use crate::child_events::ChildEvents;
use crate::input_wait::{self, InputWait};
use crate::messages::{Event, Exit, Request, Spawn, Usage};
use crate::proc_stat::Stat;
use crate::{process_tree, spawn};

/// Serves the worker, and returns once it has gone and the tree is empty.
pub fn run(alone: SingleThreaded, channel: &Channel<Event, Request>) -> io::Result<()> {
    let child_events = ChildEvents::watch(SigSet::all())?;
    sys::set_title(alone, c"sbx-keeper")?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let mut reaper = Reaper { channel, command: None, used: Usage::default() };
    let mut connected = true;
    loop {
        if child_events.wait(connected.then(|| channel.as_fd()).as_slice(), None)?.contains(&true) {
            match channel.receive()? {
                Some((request, fds)) => reaper.serve(request, fds),
                None => connected = false,
            }
        }
        if reaper.reap() && !connected {
            return Ok(());
        }
    }
}

struct Reaper<'a> {
    channel: &'a Channel<Event, Request>,
    /// The running command, which leads its own session and process group.
    command: Option<Pid>,
    /// By the processes reaped since the command started.
    used: Usage,
}

impl Reaper<'_> {
    fn serve(&mut self, request: Request, fds: Vec<OwnedFd>) {
        match request {
            Request::Spawn(command) => self.spawn(&command, fds),
            Request::Signal(signal) => {
                if let Some(group) = self.command {
                    // It fails only if the group has just emptied.
                    let _ = crate::sys::signal_group(group, signal);
                }
            }
            Request::SignalForeground(signal) => {
                if let Some((_, group)) = self.command.and_then(process_tree::foreground_job) {
                    let _ = crate::sys::signal_group(group, signal);
                }
            }
            Request::ProbeInput => {
                let job = self.command.and_then(process_tree::foreground_job);
                let wait = job.map(|(terminal, group)| input_wait::probe(terminal, group));
                self.tell(&Event::Input(wait.unwrap_or(InputWait::NotReading)), &[]);
            }
            Request::ProbeStop => {
                let stat = self.command.and_then(|command| Stat::of(command).ok());
                let stops = stat.is_some_and(|stat| stat.handled_signals & 1 << (libc::SIGTSTP - 1) == 0);
                self.tell(&Event::StopsByDefault(stops), &[]);
            }
            Request::Measure => {
                let live = process_tree::usage_below(rustix::process::getpid());
                self.tell(&Event::Usage(Usage { cpu_ns: live.cpu_ns + self.used.cpu_ns, ..live }), &[]);
            }
        }
    }

    fn spawn(&mut self, command: &Spawn, streams: Vec<OwnedFd>) {
        self.used = Usage::default();
        match spawn::start(command, streams) {
            Ok(started) => {
                self.command = Some(started.pid);
                self.tell(&Event::Started, &started.terminal);
            }
            Err(failed) => self.tell(&Event::Failed(failed), &[]),
        }
    }

    /// Reaps what has ended, reports the command's end, and says whether the tree is empty.
    fn reap(&mut self) -> bool {
        let mut status = None;
        let left_nothing = loop {
            match sys::reap() {
                Ok(Some(child)) if libc::WIFSTOPPED(child.status) => {}
                Ok(Some(child)) => {
                    self.used.cpu_ns += child.cpu.as_nanos() as u64;
                    self.used.memory_bytes = self.used.memory_bytes.max(child.peak_bytes);
                    if self.command.take_if(|command| *command == child.pid).is_some() {
                        status = Some(child.status);
                    }
                }
                Ok(None) => break false,
                Err(_) => break true,
            }
        };
        if let Some(status) = status {
            self.tell(&Event::Exited(Exit { status, usage: self.used, left_nothing }), &[]);
        }
        left_nothing
    }

    /// A worker that has gone is noticed at the next receive, and the tree must still be kept.
    fn tell(&self, event: &Event, fds: &[OwnedFd]) {
        let sent = self.channel.send(event, &Vec::from_iter(fds.iter().map(AsFd::as_fd)));
        // With too many descriptors in flight, the worker is to hear at least that these are missing.
        let _ = sent.or_else(|_| self.channel.send(event, &[]));
    }
}
