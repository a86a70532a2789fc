//! Gets launchers from the supervisor, and keeps one ready while sandboxes are being started in quick succession.
//!
//! When two in a row have had the same plan, the spare gets that plan at once. It is a fresh sandbox like any other,
//! in which nothing has run, and it is used only if the next plan and the files beneath it are the same again.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use sandbox_core::control::{LaunchId, NoLauncher, ToSupervisor, ToWorker};
use sandbox_core::plan::{Answer, NetworkKind, Plan};
use sandboxd_init::messages::{Event, Key, Order, Report, Request, Role};
use sandboxd_ipc::{AsyncChannel, Channel};
use sandboxd_policy::MountFingerprint;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;

use crate::limits;

const STEP: &str = "launch the sandbox";

/// Another launch may take the slot that we freed under the ceiling, so retry.
const RETRIES_AT_THE_CEILING: usize = 3;

type Outbox = mpsc::UnboundedSender<(ToSupervisor, Option<OwnedFd>)>;

pub struct Launchers {
    /// It holds at most two messages for each launch.
    to_supervisor: Outbox,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last_id: LaunchId,
    awaited: HashMap<LaunchId, Awaited>,
    alive: HashMap<LaunchId, Life>,
    spare: Option<Ordered>,
    /// The latest launch, and when it last began or ended.
    last: Option<(Arc<Intent>, Instant)>,
}

struct Life {
    /// Dropping it says that the launch is gone.
    gone: watch::Sender<()>,
    is_killed: Arc<AtomicBool>,
}

/// What a sandbox is to be.
#[derive(PartialEq)]
pub struct Intent {
    pub plan: Plan,
    pub fingerprint: Option<MountFingerprint>,
}

/// A plan for a spare, with its descriptors.
type Ahead = (Arc<Intent>, Arc<[OwnedFd]>);

/// Who wants a launcher, and the plan to give it on arrival.
type Awaited = (oneshot::Sender<Result<Arrived, NoLauncher>>, Option<Ahead>);

/// A launcher's channel, and that of the reaper which was ordered behind its plan.
type Arrived = (Channel<Plan, Answer>, Option<Channel<Request, Event>>);

struct Ordered {
    launch: Launch,
    arrived: oneshot::Receiver<Result<Arrived, NoLauncher>>,
    /// What it is being made into already.
    intent: Option<Arc<Intent>>,
}

/// A launcher that has had its plan, with its answer.
pub struct Answered {
    pub launch: Launch,
    pub channel: AsyncChannel<Plan, Answer>,
    pub answer: (Answer, Vec<OwnedFd>),
    /// It has the key [`FIRST_REAPER`].
    pub reaper: Option<Channel<Request, Event>>,
}

pub const FIRST_REAPER: Key = 0;

/// A launcher, or the sandbox that it became. Dropping this kills it.
pub struct Launch {
    id: LaunchId,
    to_supervisor: Outbox,
    alive: watch::Receiver<()>,
    is_killed: Arc<AtomicBool>,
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
    pub fn order_ahead(self: &Arc<Self>, plan: Option<Ahead>) {
        let mut state = self.state.lock();
        if state.spare.is_none() {
            let network = plan.as_ref().map_or(NetworkKind::Own, |(intent, _)| intent.plan.network.into());
            state.spare = Some(self.order(&mut state, network, plan));
            let (launchers, id) = (self.clone(), state.last_id);
            tokio::spawn(async move {
                tokio::time::sleep(limits::SPARE_LAUNCHER_LIFE).await;
                launchers.state.lock().spare.take_if(|spare| spare.launch.id == id);
            });
        }
    }

    /// Has a launcher carry out a plan. `sources` are the plan's descriptors.
    pub async fn launch(self: &Arc<Self>, intent: Intent, sources: Vec<OwnedFd>) -> Result<Answered> {
        let (intent, sources) = (Arc::new(intent), Arc::<[OwnedFd]>::from(sources));
        let is_same = |other: &Option<Arc<Intent>>| intent.fingerprint.is_some() && other.as_ref() == Some(&intent);
        let (made, recent) = {
            let state = &mut *self.state.lock();
            let last = state.last.replace((intent.clone(), Instant::now()));
            let recent = last.filter(|(_, at)| at.elapsed() < limits::SPARE_LAUNCHER_LIFE).map(|(last, _)| last);
            (state.spare.take_if(|spare| is_same(&spare.intent)), recent)
        };
        // After a lone start, a spare would only slow its command down.
        let order_next = || {
            self.state.lock().last.iter_mut().for_each(|(_, at)| *at = Instant::now());
            if recent.is_some() {
                self.order_ahead(is_same(&recent).then(|| (intent.clone(), sources.clone())));
            }
        };
        made.iter().for_each(|_| order_next());
        // What went wrong a moment ago, such as the ceiling, may have passed.
        if let Some(made) = made
            && let Ok((launch, (channel, reaper))) = made.arrival().await
            && let Ok(answered @ Answered { answer: (Ok(_), _), .. }) = hear(launch, channel, reaper).await
        {
            return Ok(answered);
        }
        let carry_out = async |ordered: Ordered| {
            let (launch, (channel, _)) = ordered.arrival().await?;
            send_plan(&channel, &intent.plan, &sources).step(STEP)?;
            Ok::<_, NoLauncher>(hear(launch, channel, None).await?)
        };
        let network = intent.plan.network.into();
        let fresh = async || {
            let ordered = self.order(&mut self.state.lock(), network, None);
            carry_out(ordered).await
        };
        // The spare may have been killed while it waited.
        let mut result = if let Some(spare) = self.take_spare(network)
            && let Ok(answered) = carry_out(spare).await
        {
            Ok(answered)
        } else {
            fresh().await
        };
        for _ in 0..RETRIES_AT_THE_CEILING {
            if matches!(result, Err(NoLauncher::AtCeiling(_))) {
                self.make_room().await;
                result = fresh().await;
            }
        }
        result.inspect(|_| order_next()).map_err(|(NoLauncher::AtCeiling(error) | NoLauncher::Failed(error))| error)
    }

    /// The spare, if it has no plan yet and is of use. One that was made for another plan is killed.
    fn take_spare(&self, network: NetworkKind) -> Option<Ordered> {
        let is_taken = |spare: &mut Ordered| spare.intent.is_some() || network == NetworkKind::Own;
        self.state.lock().spare.take_if(is_taken).filter(|spare| spare.intent.is_none())
    }

    /// Gives up the spare, and waits for all that was killed: until it is gone, it counts against the ceiling.
    async fn make_room(&self) {
        let dying: Vec<_> = {
            let state = &mut *self.state.lock();
            state.spare = None;
            let killed = state.alive.values().filter(|life| life.is_killed.load(Ordering::Relaxed));
            killed.map(|life| life.gone.subscribe()).collect()
        };
        for mut gone in dying {
            let _ = gone.changed().await;
        }
    }

    fn order(&self, state: &mut State, network: NetworkKind, plan: Option<Ahead>) -> Ordered {
        state.last_id += 1;
        let (id, (sender, arrived), (gone, alive)) = (state.last_id, oneshot::channel(), watch::channel(()));
        let intent = plan.as_ref().map(|(intent, _)| intent.clone());
        state.awaited.insert(id, (sender, plan));
        let is_killed = Arc::<AtomicBool>::default();
        state.alive.insert(id, Life { gone, is_killed: is_killed.clone() });
        self.tell_supervisor(ToSupervisor::Prepare(id, network), None);
        Ordered { launch: Launch { id, to_supervisor: self.to_supervisor.clone(), alive, is_killed }, arrived, intent }
    }

    pub fn tell_supervisor(&self, message: ToSupervisor, fd: Option<OwnedFd>) {
        // It fails only when the supervisor has gone, and then so does this process.
        let _ = self.to_supervisor.send((message, fd));
    }

    pub fn prepared(&self, id: LaunchId, result: Result<(), NoLauncher>, mut fds: Vec<OwnedFd>) {
        let mut state = self.state.lock();
        if result.is_err() {
            state.alive.remove(&id);
        }
        let no_room =
            || Error::limit("the daemon ran out of descriptors; end some sandboxes or raise its RLIMIT_NOFILE");
        let channel = result.and_then(|()| Ok(fds.pop().map(Channel::from).ok_or_else(no_room)?));
        if let Some((awaited, plan)) = state.awaited.remove(&id) {
            let begin = |channel| match plan {
                Some((intent, sources)) => Ok(begin_ahead(channel, &intent.plan, &sources).step(STEP)?),
                None => Ok((channel, None)),
            };
            let _ = awaited.send(channel.and_then(begin));
        }
    }

    pub fn gone(&self, id: LaunchId) {
        self.state.lock().alive.remove(&id);
    }
}

/// A new channel has room, so this does not wait.
fn send_plan(channel: &Channel<Plan, Answer>, plan: &Plan, sources: &[OwnedFd]) -> io::Result<()> {
    channel.send(plan, &sources.iter().map(AsFd::as_fd).collect::<Vec<_>>())
}

/// Sends the plan, and behind it the first order for the init that the launcher will be.
fn begin_ahead(channel: Channel<Plan, Answer>, plan: &Plan, sources: &[OwnedFd]) -> io::Result<Arrived> {
    send_plan(&channel, plan, sources)?;
    let (init, (reaper, far)) = (Channel::<Order, Report>::from(OwnedFd::from(channel)), Channel::pair()?);
    init.send(&Order::Start(FIRST_REAPER, Role::Reaper), &[far.as_fd()])?;
    Ok((OwnedFd::from(init).into(), Some(reaper)))
}

async fn hear(
    launch: Launch,
    channel: Channel<Plan, Answer>,
    reaper: Option<Channel<Request, Event>>,
) -> Result<Answered> {
    let channel = AsyncChannel::new(channel).step(STEP)?;
    let died = || Error::limit("the sandbox died as it started; its memory limit may be too low");
    let answer = channel.receive().await.step(STEP)?.ok_or_else(died)?;
    Ok(Answered { launch, channel, answer, reaper })
}

impl Ordered {
    async fn arrival(self) -> Result<(Launch, Arrived), NoLauncher> {
        let arrived = self.arrived.await.map_err(|_| Error::not_found("the daemon is stopping"))??;
        Ok((self.launch, arrived))
    }
}

impl Launch {
    pub fn kill(&self) {
        if self.alive.has_changed().is_ok() && !self.is_killed.swap(true, Ordering::Relaxed) {
            let _ = self.to_supervisor.send((ToSupervisor::Kill(self.id), None));
        }
    }

    pub fn is_killed(&self) -> bool {
        self.is_killed.load(Ordering::Relaxed)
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
