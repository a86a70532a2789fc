//! Has launchers carry out plans, and keeps a spare one that has done all that needs no plan.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;

use parking_lot::Mutex;
use sandbox_core::claim::Claim;
use sandbox_core::control::{Child, StartFailure};
use sandbox_core::plan::{Answer, Failure, NetworkKind, Plan};
use sandboxd_init::messages::{Event, Order, Report, Request, Role};
use sandboxd_ipc::Channel;
use sandboxd_protocol::error::Context;

use super::init::FIRST_REAPER;
use super::launched::{Launched, STEP};
use crate::supervisor::{ChildProcess, Started, Supervisor};

/// Another launch may take the slot that we waited for under the ceiling, so retry.
const RETRIES_AT_THE_CEILING: usize = 3;

pub struct Launchers {
    pub supervisor: Arc<Supervisor>,
    spare: Mutex<Spare>,
}

/// The launcher that is kept for a sandbox with its own network.
enum Spare {
    /// Orders are ignored. A background task can run after the pool has expired, and nothing would drop its spare.
    Unwanted,
    Wanted(Option<Ordered>),
}

/// A launcher that the supervisor has been asked for.
struct Ordered {
    process: ChildProcess,
    started: Pin<Box<dyn Future<Output = Started> + Send>>,
}

/// A launcher that has had its plan.
pub struct Launching {
    process: ChildProcess,
    channel: Channel<Plan, Answer>,
    reaper: Channel<Request, Event>,
}

impl Launchers {
    pub fn new(supervisor: Arc<Supervisor>) -> Self {
        Self { supervisor, spare: Mutex::new(Spare::Unwanted) }
    }

    /// Lets spares be ordered until [`Self::drop_spare`]. The caller must make sure that that is called.
    pub fn want_spare(&self) {
        if let spare @ Spare::Unwanted = &mut *self.spare.lock() {
            *spare = Spare::Wanted(None);
        }
    }

    /// Orders a spare, if one is wanted and there is none.
    pub fn order_spare(&self) {
        if let Spare::Wanted(spare @ None) = &mut *self.spare.lock() {
            *spare = Some(self.order(Child::Spare(NetworkKind::Own)));
        }
    }

    pub fn drop_spare(&self) {
        *self.spare.lock() = Spare::Unwanted;
    }

    /// Launches a sandbox that is needed now. `sources` are the plan's descriptors.
    pub async fn launch(&self, plan: &Plan, sources: Vec<Arc<OwnedFd>>) -> Result<Launched, Failure> {
        let network = plan.network.into();
        // The spare may have been refused, or killed while it waited.
        if let Some(Ordered { process, started }) = self.take_spare(network)
            && let Ok((channel, Some(claim))) = started.await
            && claim.win()
            && let Ok(launching) = Launching::begin(process, channel, plan, &sources)
        {
            drop(sources);
            return launching.finish().await;
        }
        let mut retries = 0..RETRIES_AT_THE_CEILING;
        loop {
            let Ordered { process, started } = self.order(Child::Launcher(network));
            match started.await {
                Err(StartFailure::AtCeiling(_)) if retries.next().is_some() => self.supervisor.killed_are_gone().await,
                started => {
                    let (channel, _) = started.map_err(StartFailure::into_error)?;
                    let launching = Launching::begin(process, channel, plan, &sources).step(STEP)?;
                    drop(sources);
                    return launching.finish().await;
                }
            }
        }
    }

    /// Begins a sandbox for later. Nothing may run in it before its claim is won.
    pub async fn launch_ahead(&self, plan: &Plan, sources: Vec<Arc<OwnedFd>>) -> Option<(Launching, Claim)> {
        let network = plan.network.into();
        let spare = self.take_spare(network);
        let is_spare = spare.is_some();
        let begin = async |Ordered { process, started }| {
            let (channel, claim) = started.await.ok()?;
            Launching::begin(process, channel, plan, &sources).ok().zip(claim)
        };
        let first = spare.unwrap_or_else(|| self.order(Child::Spare(network)));
        // Its two halves can then be made at once, on two processors.
        self.order_spare();
        match begin(first).await {
            None if is_spare => begin(self.take_spare(network)?).await,
            begun => begun,
        }
    }

    fn take_spare(&self, network: NetworkKind) -> Option<Ordered> {
        match (&mut *self.spare.lock(), network) {
            (Spare::Wanted(spare), NetworkKind::Own) => spare.take(),
            _ => None,
        }
    }

    fn order(&self, child: Child) -> Ordered {
        let (process, started) = self.supervisor.start(child);
        Ordered { process, started: Box::pin(started) }
    }
}

impl Launching {
    /// Sends the plan, and behind it the first order for the init that the launcher will be. A new channel has room,
    /// so this does not wait.
    fn begin(process: ChildProcess, channel: OwnedFd, plan: &Plan, sources: &[Arc<OwnedFd>]) -> io::Result<Self> {
        let channel = Channel::<Plan, Answer>::from(channel);
        channel.send(plan, &Vec::from_iter(sources.iter().map(AsFd::as_fd)))?;
        let (init, (reaper, far)) = (Channel::<Order, Report>::from(OwnedFd::from(channel)), Channel::pair()?);
        match init.send(&Order::Start(FIRST_REAPER, Role::Reaper), &[far.as_fd()]) {
            // The launcher has refused the plan already, and its answer says why.
            Err(cause) if matches!(cause.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => {}
            sent => sent?,
        }
        Ok(Self { process, channel: OwnedFd::from(init).into(), reaper })
    }

    pub async fn finish(self) -> Result<Launched, Failure> {
        Launched::hear(self.process, self.channel, self.reaper).await
    }
}

#[cfg(test)]
mod tests {
    use sandboxd_ipc::AsyncChannel;

    use super::*;

    #[tokio::test]
    async fn no_spare_is_ordered_once_the_last_was_dropped() {
        let (channel, _supervisor) = Channel::pair().unwrap();
        let launchers = Launchers::new(Supervisor::new(AsyncChannel::new(channel).unwrap()));
        let gets_spare = || {
            launchers.order_spare();
            launchers.take_spare(NetworkKind::Own).is_some()
        };
        launchers.want_spare();
        assert!(gets_spare());
        launchers.drop_spare();
        assert!(!gets_spare());
    }
}
