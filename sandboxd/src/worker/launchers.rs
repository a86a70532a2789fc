//! Gets launchers from the supervisor, and keeps one ready while sandboxes are being started in quick succession.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use sandbox_core::channel::Channel;
use sandbox_core::launcher::NetworkKind;
use sandbox_core::plan::{Answer, Plan};
use sandboxd_protocol::{Error, ErrorKind, Result};
use tokio::sync::{mpsc, oneshot, watch};

use super::channel::AsyncChannel;
use crate::bounds;
use crate::link::{LaunchId, ToSupervisor, ToWorker};

type Outbox = mpsc::UnboundedSender<(ToSupervisor, Option<OwnedFd>)>;

pub struct Launchers {
    /// It holds at most two messages for each launch.
    to_supervisor: Outbox,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last_id: LaunchId,
    awaited: HashMap<LaunchId, oneshot::Sender<Result<Channel<Plan, Answer>>>>,
    /// Dropping one of these says that its launch is gone.
    alive: HashMap<LaunchId, watch::Sender<()>>,
    spare: Option<Ordered>,
}

struct Ordered {
    launch: Launch,
    channel: oneshot::Receiver<Result<Channel<Plan, Answer>>>,
}

/// A launcher, or the sandbox that it became. Dropping this kills it.
pub struct Launch {
    id: LaunchId,
    to_supervisor: Outbox,
    alive: watch::Receiver<()>,
}

impl Launchers {
    pub fn new(supervisor: Arc<AsyncChannel<ToSupervisor, ToWorker>>) -> Arc<Self> {
        let (to_supervisor, mut messages): (Outbox, _) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Some((message, fd)) = messages.recv().await
                && supervisor.send(&message, fd.as_ref().map(AsFd::as_fd).as_slice()).await.is_ok()
            {}
        });
        Arc::new(Self { to_supervisor, state: Mutex::default() })
    }

    /// Orders a launcher for the next sandbox, unless one is ready. It is killed if none comes soon.
    pub fn order_ahead(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if state.spare.is_none() {
            state.spare = Some(self.order(&mut state, NetworkKind::Own));
            let (launchers, id) = (self.clone(), state.last_id);
            tokio::spawn(async move {
                tokio::time::sleep(bounds::SPARE_LAUNCHER_LIFE).await;
                launchers.state.lock().spare.take_if(|spare| spare.launch.id == id);
            });
        }
    }

    pub async fn take(&self, network: NetworkKind) -> Result<(Launch, Channel<Plan, Answer>)> {
        let spare = self.state.lock().spare.take_if(|_| network == NetworkKind::Own);
        // What stopped a launcher that was ordered earlier, such as the ceiling, may have passed.
        if let Some(spare) = spare
            && let Ok(ready) = spare.arrival().await
        {
            return Ok(ready);
        }
        let ordered = self.order(&mut self.state.lock(), network);
        let result = ordered.arrival().await;
        let in_the_way = self.state.lock().spare.take_if(|_| is_limit(&result));
        let Some(spare) = in_the_way else { return result };
        spare.launch.end().await;
        let ordered = self.order(&mut self.state.lock(), network);
        ordered.arrival().await
    }

    fn order(&self, state: &mut State, network: NetworkKind) -> Ordered {
        state.last_id += 1;
        let (id, (sender, channel), (keeper, alive)) = (state.last_id, oneshot::channel(), watch::channel(()));
        state.awaited.insert(id, sender);
        state.alive.insert(id, keeper);
        self.tell_supervisor(ToSupervisor::Prepare(id, network), None);
        Ordered { launch: Launch { id, to_supervisor: self.to_supervisor.clone(), alive }, channel }
    }

    pub fn tell_supervisor(&self, message: ToSupervisor, fd: Option<OwnedFd>) {
        // It fails only when the supervisor has gone, and then so does this process.
        let _ = self.to_supervisor.send((message, fd));
    }

    pub fn prepared(&self, id: LaunchId, result: Result<()>, mut fds: Vec<OwnedFd>) {
        let mut state = self.state.lock();
        if result.is_err() {
            state.alive.remove(&id);
        }
        let no_room =
            || Error::limit("the daemon ran out of descriptors; end some sandboxes or raise its RLIMIT_NOFILE");
        let channel = result.and_then(|()| fds.pop().map(Channel::from).ok_or_else(no_room));
        state.awaited.remove(&id).map(|awaited| awaited.send(channel));
    }

    pub fn gone(&self, id: LaunchId) {
        self.state.lock().alive.remove(&id);
    }
}

fn is_limit<T>(result: &Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.kind == ErrorKind::LimitExceeded)
}

impl Ordered {
    async fn arrival(self) -> Result<(Launch, Channel<Plan, Answer>)> {
        let channel = self.channel.await.map_err(|_| Error::not_found("the daemon is stopping"))??;
        Ok((self.launch, channel))
    }
}

impl Launch {
    pub fn kill(&self) {
        if self.alive.has_changed().is_ok() {
            let _ = self.to_supervisor.send((ToSupervisor::Kill(self.id), None));
        }
    }

    /// Kills it, and returns when its processes and its cgroup are gone.
    pub async fn end(&self) {
        self.kill();
        let _ = self.alive.clone().changed().await;
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        self.kill();
    }
}
