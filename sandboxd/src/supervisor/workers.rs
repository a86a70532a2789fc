//! The supervisor's side of one worker: starting it, and talking to it without ever blocking.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::rc::Rc;

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal};
use rustix::thread::CapabilitySet;
use sandbox_core::confine::privileges;
use sandbox_core::control::{Settings, ToSupervisor, ToWorker};
use sandbox_core::launcher::{Host, IdMap};
use sandbox_core::plan::{Caller, Privilege};
use sandbox_core::sys::{SingleThreaded, Untrusted};
use sandbox_core::system::{InsideIds, OVER_OWN_RANGE};
use sandboxd_ipc::Channel;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use super::socket::Listener;
use super::state::State;
use crate::config::Config;

/// Messages that may wait for room in a worker's channel before its user's connections are refused.
const BACKLOG: usize = 256;

/// Connections that may wait for a worker's `Taken` before further ones are refused. We hold a descriptor for each. An
/// honest worker owes at most about 800: those in the backlog, those in its channel, and those whose `Taken` is unread.
const UNTAKEN: usize = 1024;

pub struct Worker {
    pub caller: Caller,
    pub pid: Pid,
    /// Its reader of overlay attributes, until that is reaped.
    pub xattr_reader: Option<Pid>,
    /// What its launchers get as `Launcher::own_map`.
    pub own_map: Option<io::Result<IdMap>>,
    /// Those of its own systems, or why it can have none.
    pub ids: Result<InsideIds>,
    /// The directory that it runs in.
    pub state_dir: OwnedFd,
    channel: Channel<ToWorker, ToSupervisor>,
    /// A copy of `channel` that is closed after it, and so closes what the worker left in its queue.
    _last_to_close: Untrusted,
    alone: SingleThreaded,
    unsent: VecDeque<(ToWorker, Vec<Box<dyn AsFd>>)>,
    /// How many connections it has been handed.
    connections: u64,
    /// Our copies of those for which we have had no `Taken`, oldest first.
    untaken: VecDeque<Rc<Untrusted>>,
    is_serving: bool,
}

impl Worker {
    /// Runs this program afresh, so that a worker has no copy of the supervisor's memory.
    pub fn start(caller: Caller, config: &Config, host: &Host, state: &State, listener: &Listener) -> Result<Self> {
        let step = "start a worker";
        let state_dir = state.user_dir(&caller)?;
        let fds = vec![host.supervisor.try_clone().step(step)?, state_dir.try_clone().step(step)?];
        let (channel, far) = Channel::pair().step(step)?;
        rustix::io::ioctl_fionbio(&channel, true).step(step)?;
        let _last_to_close = Untrusted::new(host.alone, channel.as_fd().try_clone_to_owned().step(step)?);
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("sandboxd")
            .arg(sandbox_core::control::WORKER_ARGUMENT)
            .stdin(OwnedFd::from(far))
            .stdout(Stdio::null());
        if caller.uid != rustix::process::geteuid().as_raw() {
            command.env_clear();
        }
        let ids = inside_ids(&caller, config, host, state);
        let handed = match (host.privilege, &ids) {
            (Privilege::Rootless, Ok(InsideIds { range: Some(_), .. })) => OVER_OWN_RANGE,
            _ => CapabilitySet::empty(),
        };
        let pid = Pid::from_child(&privileges::handing_down(handed, || command.spawn()).step(step)?);
        let settings = Settings {
            ids: ids.clone(),
            caller: caller.clone(),
            privilege: host.privilege,
            reserved_id: config.reserved_id,
            socket: listener.path.clone(),
            state_dir: state.path.clone(),
            idle: config.worker_idle,
            sandboxes: config.ceilings(caller.uid).0,
            ready_sandboxes: config.ready_sandboxes,
            ready_for: config.ready_for,
        };
        let mut worker = Self {
            caller,
            pid,
            xattr_reader: None,
            own_map: None,
            ids,
            state_dir,
            channel,
            _last_to_close,
            alone: host.alone,
            unsent: VecDeque::new(),
            connections: 0,
            untaken: VecDeque::new(),
            is_serving: true,
        };
        worker.send(ToWorker::Settings(settings), fds);
        Ok(worker)
    }

    /// After a failure it tries again, as the cause may have passed.
    pub fn make_own_map(&mut self, host: &Host) {
        if host.privilege == Privilege::Privileged && self.caller.uid != 0 && !matches!(self.own_map, Some(Ok(_))) {
            let proc = std::fs::File::open("/proc");
            self.own_map = Some(proc.and_then(|proc| IdMap::only(host.alone, proc.as_fd(), &self.caller)));
        }
    }

    pub fn is_serving(&self) -> bool {
        self.is_serving
    }

    pub fn check_room(&self) -> Result<()> {
        let has_room = self.unsent.len() < BACKLOG && self.untaken.len() < UNTAKEN;
        if has_room { Ok(()) } else { Err(Error::busy("your worker is not answering; try again")) }
    }

    pub fn hand_over(&mut self, client: Rc<Untrusted>) {
        self.connections += 1;
        self.untaken.push_back(client.clone());
        self.unsent.push_back((ToWorker::Connection, vec![Box::new(client)]));
        self.flush();
    }

    /// Closes our copies of the first `count` connections. Returns whether there were any.
    fn note_taken(&mut self, count: u64) -> bool {
        let newly_taken = (self.untaken.len() as u64).saturating_sub(self.connections.saturating_sub(count));
        self.untaken.drain(..newly_taken as usize).count() > 0
    }

    /// The connections that a worker which has ended never read from. Its clients can learn of its death before we do,
    /// and connect again.
    ///
    /// One that it did read from must never be among them: the next worker would not know that it is restricted.
    pub fn into_untaken(mut self) -> VecDeque<Rc<Untrusted>> {
        // Nothing can be added now, whoever holds the other end.
        let _ = rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Read);
        loop {
            match self.next_message() {
                // A worker's descriptors can each be slow to close, so stop reading. Without every `Taken`, no
                // connection is known to be unread.
                Ok(Some((_, fds))) if !fds.is_empty() => return VecDeque::new(),
                Ok(Some((ToSupervisor::Taken(count), _))) => _ = self.note_taken(count),
                Ok(Some(_)) => {}
                // If it took none, its successor might die as well, and so on for ever.
                Ok(None) if self.connections > self.untaken.len() as u64 => return self.untaken,
                Ok(None) | Err(_) => return VecDeque::new(),
            }
        }
    }

    /// A worker is heard only while it takes what it is sent, so it cannot make its queue grow.
    pub fn poll_entry(&self) -> PollFd<'_> {
        PollFd::new(&self.channel, if self.unsent.is_empty() { PollFlags::IN } else { PollFlags::OUT })
    }

    /// Call this when the poll entry is ready.
    pub fn receive(&mut self) -> Option<(ToSupervisor, Vec<Untrusted>)> {
        if !self.unsent.is_empty() {
            self.flush();
            return None;
        }
        loop {
            match self.next_message() {
                // The event loop accepts one connection a turn, so reading one `Taken` a turn would never catch up.
                Ok(Some((ToSupervisor::Taken(count), fds))) if fds.is_empty() && self.note_taken(count) => continue,
                Ok(Some(received)) => return Some(received),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                Ok(None) | Err(_) => self.kill(),
            }
            return None;
        }
    }

    fn next_message(&self) -> io::Result<Option<(ToSupervisor, Vec<Untrusted>)>> {
        let wrap = |fds: Vec<OwnedFd>| Vec::from_iter(fds.into_iter().map(|fd| Untrusted::new(self.alone, fd)));
        let received = self.channel.receive_with(|fds| drop(wrap(fds)))?;
        Ok(received.map(|(message, fds)| (message, wrap(fds))))
    }

    pub fn send(&mut self, message: ToWorker, fds: Vec<OwnedFd>) {
        self.unsent.push_back((message, fds.into_iter().map(|fd| Box::new(fd) as _).collect()));
        self.flush();
    }

    fn flush(&mut self) {
        while let Some((message, fds)) = self.unsent.front() {
            match self.channel.send(message, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>()) {
                Ok(()) => drop(self.unsent.pop_front()),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) if !self.is_serving => self.unsent.clear(),
                Err(_) => self.kill(),
            }
        }
    }

    /// Lets an idle worker go, unless a connection that it has not counted is on its way.
    pub fn let_go_after(&mut self, connections: u64) {
        if connections == self.connections {
            self.let_go();
        }
    }

    /// The worker reads end of file, finishes what it is writing, and exits.
    pub fn let_go(&mut self) {
        self.is_serving = false;
        let _ = rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Write);
    }

    fn kill(&mut self) {
        self.is_serving = false;
        self.unsent.clear();
        // It is not reaped yet, so the pid is still its own.
        let _ = rustix::process::kill_process(self.pid, Signal::KILL);
    }
}

fn inside_ids(caller: &Caller, config: &Config, host: &Host, state: &State) -> Result<InsideIds> {
    let Caller { uid, gid, .. } = host.helper_user(caller);
    if !config.may_be_root_inside(caller.uid) {
        return Err(Error::denied(
            "this daemon's configuration forbids images and `root`; ask the administrator to set `root = true` for you",
        ));
    }
    if uid == 0 || gid == 0 {
        return Err(Error::unsupported(
            "root inside would have the host's uid or gid 0; use another group or account, or as root a daemon that has \
            CAP_SYS_ADMIN",
        ));
    }
    let range = match host.privilege {
        Privilege::Privileged => state.id_range(caller.uid, config.first_range_id)?.map(|first| (first, first)),
        Privilege::Rootless => host.own_range,
    };
    Ok(InsideIds { root: (uid, gid), range })
}
