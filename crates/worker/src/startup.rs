//! The worker's start and its main loop: it drops privilege, sets up what connections share, and serves them until it
//! is idle or let go.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::SigSet;
use rustix::thread::CapabilitySet;
use sandbox_core::confine::privileges;
use sandbox_core::control::{Settings, ToSupervisor, ToWorker};
use sandbox_core::plan::Privilege;
use sandbox_core::system::OVER_OWN_RANGE;
use sandboxd_approval::Gate;
use sandboxd_ipc::{AsyncChannel, Channel};
use sandboxd_policy::{Account, STATE};
use sandboxd_protocol::approval::ApprovalNotice;
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result, text};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::connection;
use crate::events::Events;
use crate::images::{ImageStore, Puller};
use crate::instance::Launcher;
use crate::methods::Services;
use crate::process::Registry;
use crate::sandbox::{Overlays, Sandboxes, Systems};
use crate::supervisor::Supervisor;

/// What root's worker keeps: root's access to files, which is what opening and applying to its paths needs.
const ROOT_CAPABILITIES: CapabilitySet = CapabilitySet::DAC_OVERRIDE
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::CHOWN);

/// How long clients get to hear that their commands ended, when the daemon stops.
const LAST_ANSWERS: Duration = Duration::from_millis(200);

/// Runs as a worker, on the channel that the supervisor gave as standard input.
pub fn run() -> Result<()> {
    privileges::forbid_tracing()?;
    let channel = std::io::stdin().as_fd().try_clone_to_owned().step("take the supervisor's channel")?;
    let channel = Channel::<ToSupervisor, ToWorker>::from(channel);
    let Ok(Some((ToWorker::Settings(settings), fds))) = channel.receive() else {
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
    match (settings.caller.uid, settings.privilege) {
        (0, _) => privileges::drop_capabilities(ROOT_CAPABILITIES),
        (_, Privilege::Rootless) => {
            privileges::drop_capabilities(OVER_OWN_RANGE).and_then(|()| privileges::raise_only(CapabilitySet::empty()))
        }
        (_, Privilege::Privileged) => privileges::drop_capabilities(CapabilitySet::empty()),
    }
}

async fn serve(settings: Settings, channel: Channel<ToSupervisor, ToWorker>) -> Result<()> {
    let supervisor = Supervisor::new(AsyncChannel::new(channel).step("watch the supervisor's channel")?);
    let (idle, services) = (settings.idle, Arc::new(services(settings, &supervisor)));
    services.sandboxes.reload().await;
    for (id, error) in services.sandboxes.unreadable() {
        tracing::warn!("stored sandbox {id}: {}", text::escape(error.message));
    }
    tokio::task::spawn_blocking(|| sandboxd_storage::caches::expire(Path::new(STATE)));
    let image_store = services.image_store.clone();
    tokio::spawn(async move { image_store.sweep().await });
    crate::snapshots::sweep_soon(&supervisor);
    let is_busy = |open: &JoinSet<()>| !open.is_empty() || services.sandboxes.table.any_running();
    let (mut open, mut connections, mut last_busy) = (JoinSet::new(), 0, Instant::now());
    let mut checks = tokio::time::interval((idle / 8).max(Duration::from_millis(1)));
    loop {
        tokio::select! {
            biased;
            Some(_) = open.join_next() => {}
            _ = checks.tick() => {
                if is_busy(&open) {
                    last_busy = Instant::now();
                } else if last_busy.elapsed() >= idle {
                    supervisor.tell(ToSupervisor::Idle(connections), None);
                }
            }
            socket = supervisor.next_connection() => {
                let Some(socket) = socket? else { break };
                (connections, last_busy) = (connections + 1, Instant::now());
                let (supervisor, services, others) = (supervisor.clone(), services.clone(), open.len());
                // Not in this loop: the send can wait for the supervisor, which reads nothing from us while it has
                // messages that we have no room for.
                open.spawn(async move {
                    if let (Ok(()), Some(socket)) = (supervisor.say_taken(connections).await, socket) {
                        connection::serve(services, socket, others).await;
                    }
                });
            }
        }
    }
    if is_busy(&open) {
        tokio::time::sleep(LAST_ANSWERS).await;
    }
    open.detach_all();
    services.gate.audit().flush()
}

fn services(settings: Settings, supervisor: &Arc<Supervisor>) -> Services {
    let variables = std::env::vars_os().map(|(name, value)| (name.into_string(), value.into_string()));
    let context = Arc::new(sandboxd_policy::Context {
        account: Account::of(settings.caller.uid, Some(settings.caller.gid)),
        caller: settings.caller.clone(),
        privilege: settings.privilege,
        reserved_id: settings.reserved_id,
        ids: settings.ids.clone(),
        daemon_paths: vec![settings.socket.clone(), settings.state_dir.clone()],
        default_env: variables.filter_map(|(name, value)| name.ok().zip(value.ok())).collect(),
    });
    let events = Events::default();
    let subscribers = events.clone();
    let notify = move |ApprovalNotice { approval, answer }| {
        subscribers.publish(|| match answer {
            None => Event::ApprovalRequired(approval),
            Some(decision) => {
                Event::ApprovalResolved { sandbox_id: approval.sandbox_id, approval_id: approval.approval_id, decision }
            }
        });
    };
    let gate = Arc::new(Gate::new(Path::new("."), settings.caller.uid, notify));
    let launcher = Launcher::new(&settings, context.clone(), supervisor.clone(), gate.clone(), events.clone());
    let overlays = Overlays::new(settings.privilege, supervisor.clone());
    let image_store = ImageStore { supervisor: supervisor.clone(), ids: settings.ids.clone() };
    let puller = Puller::new(image_store.clone(), context.clone(), events.clone());
    let sandboxes = Sandboxes::new(
        context,
        launcher,
        puller,
        (overlays, Systems::new(supervisor.clone())),
        gate.clone(),
        events.clone(),
    );
    Services { settings, sandboxes, registry: Registry::new(events.clone()), gate, events, image_store }
}
