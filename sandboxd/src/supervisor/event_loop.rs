//! The supervisor's loop: it waits for clients, workers and signals, and acts on each in turn.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::SendFlags;
use rustix::process::Pid;
use sandbox_core::control::{Child, ToSupervisor, ToWorker};
use sandbox_core::launcher::Host;
use sandbox_core::limits::{WORKERS, WORKERS_PER_USER};
use sandbox_core::sys::{self, Untrusted};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result, rpc};

use super::children::{Children, Purpose};
use super::limits::RETRY;
use super::socket::Listener;
use super::state::State;
use super::workers::Worker;
use super::{peer, startup, xattr_reader};
use crate::config::Config;

/// How often to see that the socket is still there. A daemon that is started in its place waits longer for the lock.
const SOCKET_CHECK: Duration = Duration::from_secs(1);

/// How long children get to leave when the daemon stops.
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(10);

pub fn run(config: Config, read_only_executable: Result<()>) -> Result<()> {
    // First, while nothing here owns a descriptor. An inherited pipe would be held open for as long as the daemon runs.
    sys::close_inherited().step("close inherited descriptors")?;
    let watched: SigSet = [Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP].into_iter().collect();
    watched.thread_block().step("block signals")?;
    SigSet::from(Signal::SIGALRM).thread_unblock().step("unblock SIGALRM")?;
    let signals =
        SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK).step("watch signals")?;
    let (host, cgroup) = startup::take_charge(&config, read_only_executable)?;
    // In the mount namespace that a rootless daemon has now: overlays are mounted from this directory.
    let state = State::open(&config.state_dir)?;
    let children = Children::new(cgroup, &state.path);
    let listener = Listener::bind(host.alone, &config, &state)?;
    tracing::info!("listening on {} ({:?})", listener.path.display(), host.privilege);
    if config.exit_when_idle || config.exit_with_stdin {
        // The program that started this daemon waits for its output to close.
        let null = std::fs::File::options().write(true).open("/dev/null").step("open /dev/null")?;
        rustix::stdio::dup2_stdout(null).step("close standard output")?;
    }
    startup::notify_ready();
    let mut supervisor =
        Supervisor { config, host, state, listener, signals, children, workers: Vec::new(), is_unreachable: false };
    let result = supervisor.serve();
    supervisor.shut_down();
    // Connections that were never accepted are `Untrusted` too. A process that is exiting waits for none of them.
    std::mem::forget(supervisor);
    result
}

struct Supervisor {
    config: Config,
    host: Host,
    state: State,
    listener: Listener,
    signals: SignalFd,
    children: Children,
    workers: Vec<Worker>,
    /// The socket is gone and cannot be put back, and the log says so.
    is_unreachable: bool,
}

impl Supervisor {
    fn serve(&mut self) -> Result<()> {
        // A worker has waited out its idle time before it leaves, so only a daemon that nobody calls waits here.
        let mut leave_at = self.config.exit_when_idle.then(|| Instant::now() + self.config.worker_idle);
        let mut check_at = Instant::now() + SOCKET_CHECK;
        loop {
            if Instant::now() >= check_at {
                self.restore_socket();
                self.children.kill_overdue_helpers();
                check_at = Instant::now() + SOCKET_CHECK;
            }
            let is_idle = self.workers.is_empty() && self.children.is_empty();
            let until_leaving = leave_at.filter(|_| is_idle).map(|at| at.saturating_duration_since(Instant::now()));
            let until_check = check_at.saturating_duration_since(Instant::now());
            let timeout = if self.children.has_leftovers() { Some(RETRY) } else { until_leaving };
            let ready = self.wait(timeout.map_or(until_check, |timeout| timeout.min(until_check)))?;
            // In this order, since each step can change the list of workers that `ready` refers to.
            (0..self.workers.len()).filter(|index| ready[3 + index]).for_each(|index| self.hear(index));
            if (ready[0] && self.is_told_to_stop()) || ready[2] {
                return Ok(());
            }
            self.reap().into_iter().for_each(|client| self.admit(client));
            let client = match until_leaving {
                _ if ready[1] => self.listener.accept(),
                Some(Duration::ZERO) => match self.listener.close_unless_called() {
                    None => return Ok(()),
                    client => client,
                },
                _ => None,
            };
            if let Some(client) = client {
                leave_at = leave_at.map(|_| Instant::now());
                self.admit(Rc::new(Untrusted::new(self.host.alone, client)));
            }
        }
    }

    /// Says, for the signals, the listener, standard input and then each worker, whether it has news.
    fn wait(&self, timeout: Duration) -> Result<Vec<bool>> {
        let own = [self.signals.as_fd(), self.listener.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        // Only a hang-up is reported of a descriptor that nothing is asked of, and the signals never hang up.
        let lifeline = if self.config.exit_with_stdin { rustix::stdio::stdin() } else { self.signals.as_fd() };
        let own = own.into_iter().chain([PollFd::from_borrowed_fd(lifeline, PollFlags::empty())]);
        let mut watched: Vec<_> = own.chain(self.workers.iter().map(Worker::poll_entry)).collect();
        let timeout = Timespec::try_from(timeout).ok();
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, timeout.as_ref())).step("wait for events")?;
        Ok(watched.iter().map(|entry| !entry.revents().is_empty()).collect())
    }

    fn is_told_to_stop(&self) -> bool {
        std::iter::from_fn(|| self.signals.read_signal().ok()?).any(|signal| signal.ssi_signo != Signal::SIGCHLD as u32)
    }

    fn restore_socket(&mut self) {
        if self.listener.is_in_place() {
            self.is_unreachable = false;
            return;
        }
        // A running sandbox has no cover over a new socket, and only the check of its PID namespace keeps it out.
        let restored = if self.config.allow_other_pid_namespaces && self.children.any_in_use(|_| true) {
            Err(std::io::Error::other("it comes back only when no sandbox runs"))
        } else {
            self.listener.restore(self.host.alone, &self.config)
        };
        let path = self.listener.path.display();
        match restored {
            Ok(()) => tracing::warn!("the socket {path} was removed, and has been made again"),
            Err(cause) if !std::mem::replace(&mut self.is_unreachable, true) => {
                let error = Error::io(format!("put the removed socket {path} back"), cause);
                tracing::warn!("{error}; no client can connect; {}", how_to_restart());
            }
            Err(_) => {}
        }
    }

    fn restore_state(&mut self) -> Result<()> {
        // A running sandbox would have no cover over the new directory.
        if self.children.any_in_use(|_| true) {
            let path = self.state.path.display();
            return Err(Error::busy(format!(
                "the state directory {path} was removed, and comes back when no sandbox runs"
            )));
        }
        self.state.restore().map(|()| self.state.link_to(&self.listener.path))
    }

    fn admit(&mut self, client: Rc<Untrusted>) {
        match self.worker_for(&client) {
            Ok(index) => self.workers[index].hand_over(client),
            Err(error) => {
                tracing::warn!("refused a connection: {error}");
                // A worker that had the socket may have filled it.
                let line = rpc::error_line(&serde_json::Value::Null, None, &error);
                let _ = rustix::net::send(&client, &line, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
        }
    }

    fn worker_for(&mut self, client: &Untrusted) -> Result<usize> {
        let caller = peer::identify(client, &self.config, self.host.privilege)?;
        self.state.check_caller(caller.uid)?;
        if let Some(index) = self.workers.iter().position(|worker| worker.caller == caller && worker.is_serving()) {
            let worker = &mut self.workers[index];
            // One that has lost its directory is kept for the sake of its sandboxes, and tells its clients.
            if self.state.holds(&caller, &worker.state_dir) || self.children.any_in_use(|(pid, _)| pid == worker.pid) {
                return worker.check_room().map(|()| index);
            }
            worker.let_go();
        }
        if !self.state.is_in_place() {
            self.restore_state().map_err(|error| error.advise(how_to_restart()))?;
        }
        let own = self.workers.iter().filter(|worker| worker.caller.uid == caller.uid).count();
        if self.workers.len() >= WORKERS || own >= WORKERS_PER_USER {
            return Err(Error::limit("the daemon has too many workers; try again when some have left"));
        }
        self.workers.push(Worker::start(caller, &self.config, &self.host, &self.state, &self.listener)?);
        Ok(self.workers.len() - 1)
    }

    fn hear(&mut self, index: usize) {
        let worker = &mut self.workers[index];
        match worker.receive() {
            Some((ToSupervisor::Start(id, child), _)) => {
                let alone = |channel: Result<OwnedFd>| Ok(vec![channel?]);
                let started = match child {
                    Child::Launcher(network) | Child::Spare(network) => {
                        let purpose = if matches!(child, Child::Spare(_)) { Purpose::Spare } else { Purpose::Now };
                        worker.make_own_map(&self.host);
                        self.children.start_launcher(id, worker, (network, purpose), &self.host, &self.config)
                    }
                    Child::Helper(kind, sandbox) => {
                        alone(self.children.start_helper(id, worker, (kind, sandbox), &self.host))
                    }
                    Child::Remounter(sandbox) => alone(self.children.start_remounter(id, worker, sandbox, &self.host)),
                };
                match started {
                    Ok(fds) => worker.send(ToWorker::Started(id, Ok(())), fds),
                    Err(failure) => worker.send(ToWorker::Started(id, Err(failure)), Vec::new()),
                }
            }
            Some((ToSupervisor::Kill(id), _)) => self.children.kill(|owner| owner == (worker.pid, id)),
            Some((ToSupervisor::ReadXattrs, mut fds)) => {
                worker.xattr_reader.take().into_iter().for_each(xattr_reader::stop);
                // If it cannot start, the worker sees the channel close.
                worker.xattr_reader =
                    fds.pop().and_then(|channel| xattr_reader::start(&self.host, &worker.caller, channel.as_fd()).ok());
            }
            Some((ToSupervisor::Idle(connections), _)) => worker.let_go_after(connections),
            Some((ToSupervisor::Taken(_), _)) | None => {}
        }
    }

    /// Reaps children, and tells workers which of their sandboxes are gone. Returns the clients that a dead worker
    /// had yet to take.
    fn reap(&mut self) -> Vec<Rc<Untrusted>> {
        let mut untaken = Vec::new();
        while let Ok(Some(child)) = sys::reap() {
            if libc::WIFSTOPPED(child.status) {
                continue;
            }
            if let Some(index) = self.workers.iter().position(|worker| worker.pid == child.pid) {
                let worker = self.workers.swap_remove(index);
                if child.status != 0 {
                    tracing::warn!("the worker of uid {} ended with wait status {}", worker.caller.uid, child.status);
                }
                worker.xattr_reader.into_iter().for_each(xattr_reader::stop);
                self.children.kill(|(owner, _)| owner == child.pid);
                untaken.extend(worker.into_untaken());
            } else {
                self.workers.iter_mut().for_each(|worker| _ = worker.xattr_reader.take_if(|pid| *pid == child.pid));
                if let Some((worker, news)) = self.children.reaped(child.pid) {
                    self.tell(worker, news);
                }
            }
        }
        for (worker, id) in self.children.remove_cgroups() {
            self.tell(worker, ToWorker::Gone(id));
        }
        untaken
    }

    fn tell(&mut self, worker: Pid, news: ToWorker) {
        if let Some(worker) = self.workers.iter_mut().find(|known| known.pid == worker) {
            worker.send(news, Vec::new());
        }
    }

    /// Stops listening, ends the sandboxes, and lets the workers report that before they go.
    fn shut_down(&mut self) {
        self.listener.withdraw();
        self.children.kill_sandboxes();
        let deadline = Instant::now() + SHUTDOWN_DEADLINE;
        while !(self.workers.is_empty() && self.children.is_empty()) && Instant::now() < deadline {
            if self.children.is_empty() {
                self.workers.iter_mut().for_each(Worker::let_go);
            }
            std::thread::sleep(RETRY);
            self.reap();
        }
        tracing::info!("stopped");
    }
}

fn how_to_restart() -> String {
    format!("stop the daemon with `kill {}`, which ends its sandboxes, and start it again", std::process::id())
}
