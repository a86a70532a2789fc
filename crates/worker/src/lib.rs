//! The worker: one for each caller, running as that caller. It speaks the protocol and owns that user's sandboxes.
//!
//! All that comes from a sandbox is untrusted here. One thread runs every task, so none may block.

mod attach;
mod client;
mod connection;
mod inotify;
mod launchers;
mod limits;
mod logged;
mod lookers;
mod methods;
mod patience;
mod process;
mod sandbox;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use nix::sys::signal::SigSet;
use rustix::thread::CapabilitySet;
use sandbox_core::confine::privileges;
use sandbox_core::control::{Settings, ToSupervisor, ToWorker};
use sandbox_core::plan::Privilege;
use sandboxd_approval::Gate;
use sandboxd_ipc::{AsyncChannel, Channel};
use sandboxd_policy::{self as policy, Account};
use sandboxd_protocol::approval::{ApprovalNotice, AuditEntry};
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use tokio::sync::broadcast;
use tokio::time::Instant;

use self::inotify::Inotify;
use self::launchers::Launchers;
use self::process::Registry;
use self::sandbox::{Copies, Sandboxes};

/// What root's worker keeps: root's access to files, which is what opening and applying to its paths needs.
const ROOT_CAPABILITIES: CapabilitySet = CapabilitySet::DAC_OVERRIDE
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::CHOWN);

/// How long clients get to hear that their commands ended, when the daemon stops.
const FAREWELL: Duration = Duration::from_millis(200);

pub struct Worker {
    settings: Settings,
    context: Arc<policy::Context>,
    launchers: Arc<Launchers>,
    sandboxes: Sandboxes,
    registry: Registry,
    gate: Gate,
    copies: Arc<Copies>,
    inotify: Arc<Inotify>,
    events: broadcast::Sender<Arc<Event>>,
    connections: AtomicUsize,
}

/// Runs as a worker, on the channel that the supervisor gave as standard input.
pub fn run() -> Result<()> {
    privileges::forbid_tracing()?;
    let channel = std::io::stdin().as_fd().try_clone_to_owned().step("take the supervisor's channel")?;
    let channel = Channel::<ToSupervisor, ToWorker>::from(channel);
    let Ok(Some((ToWorker::Start(settings), fds))) = channel.receive() else {
        return Err(Error::invalid(format!("{} is for the daemon's own use", sandbox_core::control::WORKER_ARGUMENT)));
    };
    let [supervisor, state] = <[OwnedFd; 2]>::try_from(fds).map_err(|_| Error::limit("out of descriptors"))?;
    // The state directory has no path that this user could follow, so stored files have relative names.
    rustix::process::fchdir(state).step("enter the state directory")?;
    rustix::process::umask(rustix::fs::Mode::from(0o077));
    drop_privilege(&settings)?;
    privileges::die_with(supervisor.as_fd())?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().step("start the runtime")?;
    let result = runtime.block_on(serve(settings, channel));
    runtime.shutdown_background();
    result
}

fn drop_privilege(settings: &Settings) -> Result<()> {
    rustix::process::setsid().step("start a session")?;
    rustix::thread::set_name(c"sandboxd-worker").step("name the worker")?;
    SigSet::empty().thread_set_mask().step("unblock signals")?;
    if settings.privilege == Privilege::Privileged {
        privileges::empty_bounding_set()?;
        privileges::become_user(&settings.caller)?;
    }
    privileges::drop_capabilities(if settings.caller.uid == 0 { ROOT_CAPABILITIES } else { CapabilitySet::empty() })
}

async fn serve(settings: Settings, channel: Channel<ToSupervisor, ToWorker>) -> Result<()> {
    let channel = Arc::new(AsyncChannel::new(channel).step("watch the supervisor's channel")?);
    let worker = Arc::new(Worker::new(settings, &channel));
    sandbox::restore(&worker).await;
    for (id, error) in worker.copies.unreadable() {
        tracing::warn!("stored sandbox {id}: {}", sandboxd_protocol::text::escape(error.message));
    }
    let (mut connections, mut last_busy) = (0, Instant::now());
    let mut checks = tokio::time::interval((worker.settings.idle / 8).max(Duration::from_millis(1)));
    loop {
        tokio::select! {
            message = channel.receive() => match message.step("hear the supervisor")? {
                Some((ToWorker::Connection, fds)) => {
                    (connections, last_busy) = (connections + 1, Instant::now());
                    fds.into_iter().for_each(|socket| drop(tokio::spawn(connection::serve(worker.clone(), socket))));
                }
                Some((ToWorker::Prepared(id, result), fds)) => worker.launchers.prepared(id, result, fds),
                Some((ToWorker::Gone(id), _)) => worker.launchers.gone(id),
                Some((ToWorker::Start(_), _)) | None => break,
            },
            _ = checks.tick() => {
                if worker.is_busy() {
                    last_busy = Instant::now();
                } else if last_busy.elapsed() >= worker.settings.idle {
                    worker.launchers.tell_supervisor(ToSupervisor::Idle(connections), None);
                }
            }
        }
    }
    if worker.is_busy() {
        tokio::time::sleep(FAREWELL).await;
    }
    worker.gate.audit().flush()
}

impl Worker {
    fn new(settings: Settings, supervisor: &Arc<AsyncChannel<ToSupervisor, ToWorker>>) -> Self {
        let variables = std::env::vars_os().map(|(name, value)| (name.into_string(), value.into_string()));
        let context = policy::Context {
            account: Account::of(settings.caller.uid, Some(settings.caller.gid)),
            caller: settings.caller.clone(),
            reserved_id: settings.reserved_id,
            daemon_paths: vec![settings.socket.clone(), settings.state_dir.clone()],
            default_env: variables.filter_map(|(name, value)| name.ok().zip(value.ok())).collect(),
        };
        let (launchers, events) = (Launchers::new(supervisor.clone()), broadcast::Sender::new(limits::EVENTS));
        let subscribers = events.clone();
        let notify = move |ApprovalNotice { approval, answer }| {
            let _ = subscribers.send(Arc::new(match answer {
                None => Event::ApprovalRequired(approval),
                Some(decision) => Event::ApprovalResolved {
                    sandbox_id: approval.sandbox_id,
                    approval_id: approval.approval_id,
                    decision,
                },
            }));
        };
        Self {
            gate: Gate::new(std::path::Path::new("."), settings.caller.uid, notify),
            copies: Arc::new(Copies::new(settings.privilege, launchers.clone())),
            inotify: Arc::default(),
            settings,
            context: Arc::new(context),
            launchers,
            sandboxes: Sandboxes::default(),
            registry: Registry::default(),
            events,
            connections: AtomicUsize::new(0),
        }
    }

    fn is_busy(&self) -> bool {
        self.connections.load(Ordering::Relaxed) > 0 || self.sandboxes.any_running()
    }

    /// Adds the cause and the way out, if a file is missing because the state directory has been removed.
    fn blame_lost_state(&self, mut error: Error) -> Error {
        if !error.is_errno("ENOENT") || !rustix::fs::stat(".").is_ok_and(|own| own.st_nlink == 0) {
            return error;
        }
        // Any other advice would mislead.
        error.message.truncate(error.message.find("; ").unwrap_or(error.message.len()));
        error.advise(format!(
            "the state directory {} was removed, and is made again once your sandboxes have ended; \
            end them with `sbx rm`, or stop the daemon with `kill {}`",
            self.settings.state_dir.display(),
            std::os::unix::process::parent_id()
        ))
    }

    /// Logs what has happened already, and so cannot be refused any more.
    fn log(&self, entry: AuditEntry) {
        if let Err(error) = self.gate.audit().record(entry) {
            tracing::warn!("{error}");
        }
    }

    /// Tells subscribers. The event is made only if there is one.
    fn publish(&self, event: impl FnOnce() -> Event) {
        if self.events.receiver_count() > 0 {
            let _ = self.events.send(Arc::new(event()));
        }
    }
}

/// Runs `work` to its end, even if the request that waits for it is cancelled.
async fn uncancelled<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work).await.map_err(|cause| Error::io("finish the work", std::io::Error::from(cause)))?
}

/// Runs code that may block on a filesystem, off the thread that serves everyone.
async fn blocking<T: Send + 'static>(body: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(body)
        .await
        .map_err(|cause| Error::io("finish the work", std::io::Error::from(cause)))?
}
