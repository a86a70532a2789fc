//! A reaper: the subreaper above one command, so that all which the command starts stays one tree.
//!
//! When a command leaves nothing behind, its reaper takes the next one.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::sys::signal::SigSet;
use rustix::io::Errno;
use rustix::process::Pid;
use sandbox_core::sys::{self, SingleThreaded};
use sandboxd_ipc::Channel;

use crate::child_events::ChildEvents;
use crate::job_control::{self, ControllingTerminal};
use crate::listener::Listener;
use crate::messages::{Cut, Event, Exit, Failed, Grouping, Request, Spawn, Step, Usage};
use crate::probe::{self, InputNeed, InputWait};
use crate::proc_stat::Stat;
use crate::spawn::Descriptors;
use crate::{process_tree, read_only, resources, spawn};

/// What a reaper adds to init's confinement, for itself and its commands.
pub enum Confinement<'a> {
    /// With the listener of its filter, if it has one.
    Applied(Option<Listener<'a>>),
    /// It becomes read-only just before its first command, since it can open no terminal afterwards.
    ReadOnlyDue,
}

/// Serves the worker, and returns once it has gone and the tree is empty.
pub fn run(alone: SingleThreaded, channel: &Channel<Event, Request>, confinement: Confinement<'_>) -> io::Result<()> {
    let child_events = ChildEvents::watch(SigSet::all())?;
    sys::set_title(alone, c"sbx-keeper")?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let mut reaper = Reaper { alone, channel, confinement, command: None, job: None, used: Usage::default() };
    let mut connected = true;
    loop {
        let listener = reaper.confinement.listener();
        let terminal = reaper.job.as_ref().and_then(|job| job.terminal.as_ref());
        let sources = [
            connected.then(|| channel.as_fd()),
            listener.as_deref().map(AsFd::as_fd),
            terminal.map(ControllingTerminal::hang_ups),
        ];
        let mut readable = child_events.wait(&Vec::from_iter(sources.into_iter().flatten()), None)?.into_iter();
        let [has_request, has_call, has_hang_up] =
            sources.map(|source| source.and_then(|_| readable.next()) == Some(true));
        if let Some(listener) = listener.filter(|_| has_call) {
            listener.answer();
        }
        if has_hang_up && terminal.is_some_and(ControllingTerminal::take_hang_up) {
            [libc::SIGHUP, libc::SIGCONT].into_iter().for_each(|signal| reaper.signal(reaper.command, signal));
        }
        if has_request {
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

struct Reaper<'a, 'b> {
    alone: SingleThreaded,
    channel: &'a Channel<Event, Request>,
    confinement: Confinement<'b>,
    /// The running command, which leads its own process group.
    command: Option<Pid>,
    /// If that is a [`Grouping::Job`].
    job: Option<Job>,
    /// By the processes reaped since the command started.
    used: Usage,
}

struct Job {
    terminal: Option<ControllingTerminal>,
    /// From the worker's `SIGSTOP` to its `SIGCONT`.
    is_told_to_stop: bool,
}

impl<'a> Confinement<'a> {
    fn listener(&mut self) -> Option<&mut Listener<'a>> {
        if let Self::Applied(listener) = self { listener.as_mut() } else { None }
    }
}

impl Reaper<'_, '_> {
    fn serve(&mut self, request: Request, fds: Vec<OwnedFd>) {
        match request {
            Request::Spawn(command) => match self.spawn(&command, fds) {
                Ok((cuts, terminal)) => self.tell(&Event::Started(cuts), &terminal),
                Err(failed) => self.tell(&Event::Failed(failed), &[]),
            },
            Request::Signal(signal) => self.signal(self.command, signal),
            Request::SignalForeground(signal) => {
                let group = self.command.and_then(process_tree::foreground_job).map(|(_, group)| group);
                self.signal(group, signal);
                // A job can stop while a group of its own making has the terminal.
                if signal == libc::SIGCONT && self.job.is_some() && group != self.command {
                    self.signal(self.command, signal);
                }
            }
            Request::ProbeInput => {
                let job = self.command.and_then(process_tree::foreground_job);
                let wait = job.map(|(terminal, group)| probe::input_wait(terminal, group));
                self.tell(&Event::Input(wait.unwrap_or(InputWait::NotReading)), &[]);
            }
            Request::ProbeNeed => {
                let job = self.command.and_then(process_tree::foreground_job);
                let need = job.map(|(terminal, group)| probe::input_need(terminal, group));
                self.tell(&Event::Need(need.unwrap_or(InputNeed::No)), &[]);
            }
            Request::ProbeLeader => self.tell(&Event::Leader(self.command.and_then(probe::leader)), &[]),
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

    fn signal(&mut self, group: Option<Pid>, signal: i32) {
        if let (Some(job), libc::SIGSTOP | libc::SIGCONT) = (&mut self.job, signal) {
            job.is_told_to_stop = signal == libc::SIGSTOP;
        }
        // A job can give the terminal to its reaper's group.
        if let Some(group) = group.filter(|group| *group != rustix::process::getpid()) {
            // It fails only if the group has just emptied.
            let _ = crate::sys::signal_group(group, signal);
        }
    }

    /// Returns what the command did not get, and the master and the slave of its terminal, if it has one.
    fn spawn(&mut self, command: &Spawn, given: Vec<OwnedFd>) -> Result<(Vec<Cut>, Vec<OwnedFd>), Failed> {
        let unprepared = |error: io::Error| Failed::new(Step::Prepare, &error);
        self.used = Usage::default();
        let (descriptors, for_worker) = Descriptors::open(command, given).map_err(unprepared)?;
        if matches!(self.confinement, Confinement::ReadOnlyDue) {
            read_only::restrict(descriptors.terminal()).map_err(|_| unprepared(Errno::PERM.into()))?;
            self.confinement = Confinement::Applied(None);
        }
        let (granted, cuts) = resources::grant(&command.resources).map_err(|cause| unprepared(cause.into()))?;
        let terminal = (command.grouping == Grouping::Job).then(|| job_control::lead_session(descriptors.terminal()));
        let job = terminal.transpose().map_err(unprepared)?.map(|terminal| Job { terminal, is_told_to_stop: false });
        self.command = Some(spawn::start(self.alone, command, &descriptors, &granted)?);
        self.job = job;
        Ok((cuts, for_worker))
    }

    /// Reaps what has ended, reports the command's end, and says whether the tree is empty.
    fn reap(&mut self) -> bool {
        let mut status = None;
        let left_nothing = loop {
            match sys::reap() {
                Ok(Some(child)) if libc::WIFSTOPPED(child.status) => {
                    if self.command == Some(child.pid) && self.job.as_ref().is_some_and(|job| !job.is_told_to_stop) {
                        self.tell(&Event::Stopped, &[]);
                    }
                }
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
        if let Some(listener) = self.confinement.listener().filter(|_| left_nothing) {
            listener.release_setter();
        }
        if let Some(status) = status {
            self.job = None;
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
