//! The worker's side of its channel to the supervisor: asking for launchers and helpers, and learning of their end.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use sandbox_core::claim::Claim;
use sandbox_core::control::{Child, ChildId, StartFailure, ToSupervisor, ToWorker};
use sandboxd_ipc::AsyncChannel;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use tokio::sync::{mpsc, oneshot, watch};

type Outbox = mpsc::UnboundedSender<(ToSupervisor, Option<OwnedFd>)>;

/// A child's channel and a spare's claim, or why it was not started.
pub type Started = Result<(OwnedFd, Option<Claim>), StartFailure>;

pub struct Supervisor {
    channel: Arc<AsyncChannel<ToSupervisor, ToWorker>>,
    /// It holds at most two messages for each child.
    outbox: Outbox,
    children: Mutex<Children>,
}

#[derive(Default)]
struct Children {
    last_id: ChildId,
    awaited: HashMap<ChildId, oneshot::Sender<Started>>,
    alive: HashMap<ChildId, watch::Sender<Phase>>,
}

/// A helper, or a launcher and the sandbox that it becomes. Dropping this kills it.
pub struct ChildProcess {
    pub id: ChildId,
    outbox: Outbox,
    phase: watch::Sender<Phase>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Alive,
    Killed,
    /// A sandbox's init and commands are gone, but not its helpers.
    Exited,
    /// Nothing is left of it, not even a cgroup.
    Gone,
}

impl Supervisor {
    pub fn new(channel: AsyncChannel<ToSupervisor, ToWorker>) -> Arc<Self> {
        let (channel, (outbox, mut messages)): (_, (Outbox, _)) = (Arc::new(channel), mpsc::unbounded_channel());
        let sender = channel.clone();
        tokio::spawn(async move {
            while let Some((message, fd)) = messages.recv().await
                && sender.send(&message, fd.as_ref().map(AsFd::as_fd).as_slice()).await.is_ok()
            {}
        });
        Arc::new(Self { channel, outbox, children: Mutex::default() })
    }

    pub fn tell(&self, message: ToSupervisor, fd: Option<OwnedFd>) {
        // It fails only when the supervisor has gone, and then so does this process.
        let _ = self.outbox.send((message, fd));
    }

    /// Asks for a child at once. The future gives its channel.
    pub fn start(&self, child: Child) -> (ChildProcess, impl Future<Output = Started> + use<>) {
        let children = &mut *self.children.lock();
        children.last_id += 1;
        let (id, (sender, started), phase) = (children.last_id, oneshot::channel(), watch::Sender::new(Phase::Alive));
        children.awaited.insert(id, sender);
        children.alive.insert(id, phase.clone());
        self.tell(ToSupervisor::Start(id, child), None);
        let started = async { started.await.map_err(|_| Error::not_found("the daemon is stopping"))? };
        (ChildProcess { id, outbox: self.outbox.clone(), phase }, started)
    }

    /// Returns when all that has been killed so far is gone. Until then, a sandbox counts against the ceiling.
    pub async fn killed_are_gone(&self) {
        let phases: Vec<_> = self.children.lock().alive.values().map(watch::Sender::subscribe).collect();
        for mut phase in Vec::from_iter(phases.into_iter().filter(|phase| *phase.borrow() > Phase::Alive)) {
            let _ = phase.wait_for(|phase| *phase == Phase::Gone).await;
        }
    }

    /// Takes the supervisor's news until it hands over a client's connection. `None` means that the worker is to leave.
    /// The socket is missing if this process had no room for it. Safe to cancel.
    pub async fn next_connection(&self) -> Result<Option<Option<OwnedFd>>> {
        loop {
            let Some((message, mut fds)) = self.channel.receive().await.step("hear the supervisor")? else {
                return Ok(None);
            };
            match message {
                ToWorker::Connection => return Ok(Some(fds.pop())),
                ToWorker::Started(id, result) => self.started(id, result, fds),
                ToWorker::Exited(id) => self.advance(id, Phase::Exited),
                ToWorker::Gone(id) => self.advance(id, Phase::Gone),
                ToWorker::Settings(_) => return Ok(None),
            }
        }
    }

    /// Must succeed before anything is read from the `count`th connection.
    pub async fn say_taken(&self, count: u64) -> std::io::Result<()> {
        self.channel.send(&ToSupervisor::Taken(count), &[]).await
    }

    fn started(&self, id: ChildId, result: Result<(), StartFailure>, fds: Vec<OwnedFd>) {
        if result.is_err() {
            self.advance(id, Phase::Gone);
        }
        let no_room =
            || Error::limit("the daemon ran out of descriptors; end some sandboxes or raise its RLIMIT_NOFILE");
        if let Some(awaited) = self.children.lock().awaited.remove(&id) {
            let mut fds = fds.into_iter();
            let _ =
                awaited.send(result.and_then(|()| Ok((fds.next().ok_or_else(no_room)?, fds.next().map(Claim::from)))));
        }
    }

    fn advance(&self, id: ChildId, phase: Phase) {
        let alive = &mut self.children.lock().alive;
        alive.get(&id).map(|known| known.send_replace(phase));
        if phase == Phase::Gone {
            alive.remove(&id);
        }
    }
}

impl ChildProcess {
    pub fn kill(&self) {
        if !self.is_ending() {
            self.phase.send_replace(Phase::Killed);
            let _ = self.outbox.send((ToSupervisor::Kill(self.id), None));
        }
    }

    /// Whether it has been killed, or is known to have ended.
    pub fn is_ending(&self) -> bool {
        *self.phase.borrow() > Phase::Alive
    }

    /// Kills it, and returns when it has exited. For a sandbox, that is when no command is left.
    pub async fn end(&self) {
        self.kill();
        self.reached(Phase::Exited).await;
    }

    /// Returns when a sandbox's helpers and its cgroup are gone too.
    pub async fn gone(&self) {
        self.reached(Phase::Gone).await;
    }

    async fn reached(&self, wanted: Phase) {
        // The sender is in `self`, so this cannot fail.
        let _ = self.phase.subscribe().wait_for(|phase| *phase >= wanted).await;
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        self.kill();
    }
}
