//! Has launchers carry out plans, and keeps a spare one ready while sandboxes are being started in quick succession.
//!
//! When two in a row have had the same plan, the spare gets that plan at once. It is a fresh sandbox like any other,
//! in which nothing has run, and it is used only if the next plan and the files beneath it are the same again.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;

use parking_lot::Mutex;
use sandbox_core::control::{Child, StartFailure};
use sandbox_core::plan::{Answer, NetworkKind, Plan};
use sandboxd_init::messages::{Event, Key, Order, Report, Request, Role};
use sandboxd_ipc::{AsyncChannel, Channel};
use sandboxd_policy::MountFingerprint;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use tokio::time::Instant;

use crate::limits;
use crate::supervisor::{ChildProcess, Supervisor};

const STEP: &str = "launch the sandbox";

/// Another launch may take the slot that we freed under the ceiling, so retry.
const RETRIES_AT_THE_CEILING: usize = 3;

pub const FIRST_REAPER: Key = 0;

pub struct Launchers {
    supervisor: Arc<Supervisor>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    spare: Option<Ordered>,
    /// The latest launch, and when it last began or ended.
    last: Option<(Arc<Intent>, Instant)>,
}

/// What a sandbox is to be.
#[derive(PartialEq)]
pub struct Intent {
    pub plan: Plan,
    pub fingerprint: Option<MountFingerprint>,
}

/// A plan for a spare, with its descriptors.
type Ahead = (Arc<Intent>, Arc<[OwnedFd]>);

/// A launcher's channel, and that of the reaper which was ordered behind its plan.
type Arrived = (Channel<Plan, Answer>, Option<Channel<Request, Event>>);

/// A launcher that the supervisor has been asked for.
struct Ordered {
    process: ChildProcess,
    arrived: Pin<Box<dyn Future<Output = Result<Arrived, StartFailure>> + Send>>,
    /// What it is being made into already.
    intent: Option<Arc<Intent>>,
}

/// A launcher that has had its plan, with its answer.
pub struct Answered {
    pub process: ChildProcess,
    pub channel: AsyncChannel<Plan, Answer>,
    pub answer: (Answer, Vec<OwnedFd>),
    /// It has the key [`FIRST_REAPER`].
    pub reaper: Option<Channel<Request, Event>>,
}

impl Launchers {
    pub fn new(supervisor: Arc<Supervisor>) -> Arc<Self> {
        Arc::new(Self { supervisor, state: Mutex::default() })
    }

    /// Orders a launcher for the next sandbox, unless one is ready. It is killed if none comes soon.
    pub fn order_ahead(self: &Arc<Self>, plan: Option<Ahead>) {
        let mut state = self.state.lock();
        if state.spare.is_none() {
            let network = plan.as_ref().map_or(NetworkKind::Own, |(intent, _)| intent.plan.network.into());
            let (launchers, id) = (self.clone(), state.spare.insert(self.order(network, plan)).process.id);
            tokio::spawn(async move {
                tokio::time::sleep(limits::SPARE_LAUNCHER_LIFE).await;
                launchers.state.lock().spare.take_if(|spare| spare.process.id == id);
            });
        }
    }

    /// Has a launcher carry out a plan. `sources` are the plan's descriptors.
    pub async fn launch(self: &Arc<Self>, intent: &Arc<Intent>, sources: Vec<OwnedFd>) -> Result<Answered> {
        let sources = Arc::<[OwnedFd]>::from(sources);
        let is_same = |other: &Option<Arc<Intent>>| intent.fingerprint.is_some() && other.as_ref() == Some(intent);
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
        // If the spare failed, its cause may have passed, so a fresh launcher tries again.
        if let Some(made) = made
            && let Ok((channel, reaper)) = made.arrived.await
            && let Ok(answered @ Answered { answer: (Ok(_), _), .. }) = hear(made.process, channel, reaper).await
        {
            return Ok(answered);
        }
        let carry_out = async |ordered: Ordered| {
            let (channel, _) = ordered.arrived.await?;
            send_plan(&channel, &intent.plan, &sources).step(STEP)?;
            Ok::<_, StartFailure>(hear(ordered.process, channel, None).await?)
        };
        let network = intent.plan.network.into();
        // The spare may have been killed while it waited.
        let mut result = if let Some(spare) = self.take_spare(network)
            && let Ok(answered) = carry_out(spare).await
        {
            Ok(answered)
        } else {
            carry_out(self.order(network, None)).await
        };
        for _ in 0..RETRIES_AT_THE_CEILING {
            if matches!(result, Err(StartFailure::AtCeiling(_))) {
                self.state.lock().spare = None;
                self.supervisor.killed_are_gone().await;
                result = carry_out(self.order(network, None)).await;
            }
        }
        result.inspect(|_| order_next()).map_err(StartFailure::into_error)
    }

    /// The spare, if it has no plan yet and is of use. One that was made for another plan is killed.
    fn take_spare(&self, network: NetworkKind) -> Option<Ordered> {
        let is_taken = |spare: &mut Ordered| spare.intent.is_some() || network == NetworkKind::Own;
        self.state.lock().spare.take_if(is_taken).filter(|spare| spare.intent.is_none())
    }

    fn order(&self, network: NetworkKind, plan: Option<Ahead>) -> Ordered {
        let (process, started) = self.supervisor.start(Child::Launcher(network));
        let Some((intent, sources)) = plan else {
            return Ordered { process, arrived: Box::pin(async { Ok((started.await?.into(), None)) }), intent: None };
        };
        let plan = intent.clone();
        let begun =
            tokio::spawn(async move { Ok(begin_ahead(started.await?.into(), &plan.plan, &sources).step(STEP)?) });
        let arrived = Box::pin(async { begun.await.map_err(|_| Error::not_found("the daemon is stopping"))? });
        Ordered { process, arrived, intent: Some(intent) }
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
    process: ChildProcess,
    channel: Channel<Plan, Answer>,
    reaper: Option<Channel<Request, Event>>,
) -> Result<Answered> {
    let channel = AsyncChannel::new(channel).step(STEP)?;
    let died = || Error::limit("the sandbox died as it started; its memory limit may be too low");
    let answer = channel.receive().await.step(STEP)?.ok_or_else(died)?;
    Ok(Answered { process, channel, answer, reaper })
}
