//! The worker's side of a sandbox's init: asking it for children, and for their end.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use sandboxd_egress::Family;
use sandboxd_init::messages::{Event, Key, Order, Report, Request, Role, Usage};
use sandboxd_ipc::{AsyncChannel, Channel};
use sandboxd_protocol::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{oneshot, watch};

use crate::launchers::{FIRST_REAPER, Launch};
use crate::{limits, patience};

pub struct Init {
    pub launch: Launch,
    pub link: Arc<Link>,
    /// Reapers whose last command left nothing behind: at most one of each role.
    idle: Mutex<Vec<Reaper>>,
}

/// The channel to init, with the orders that await a report. Holding this does not keep the sandbox alive.
pub struct Link {
    channel: AsyncChannel<Order, Report>,
    last_key: AtomicU64,
    /// `None` once init has died.
    awaited: watch::Sender<Option<Awaited>>,
}

type Awaited = Vec<(Key, oneshot::Sender<(Report, Vec<OwnedFd>)>)>;

/// One of init's children.
pub struct Child<S, R> {
    pub key: Key,
    pub role: Role,
    pub channel: AsyncChannel<S, R>,
}

pub type Reaper = Child<Request, Event>;

impl Init {
    pub fn new(launch: Launch, channel: AsyncChannel<Order, Report>) -> Self {
        let link = Arc::new(Link {
            channel,
            last_key: (FIRST_REAPER + 1).into(),
            awaited: watch::Sender::new(Some(Vec::new())),
        });
        tokio::spawn(link.clone().serve());
        Self { launch, link, idle: Mutex::default() }
    }

    pub async fn died(&self) {
        let _ = self.link.awaited.subscribe().wait_for(Option::is_none).await;
    }

    /// Whether it has died, or is being killed.
    pub fn is_ending(&self) -> bool {
        self.launch.is_killed() || self.link.awaited.borrow().is_none()
    }

    /// The child is usable at once: what is sent to it waits in the channel.
    pub async fn start<S: Serialize, R: DeserializeOwned>(&self, role: Role) -> io::Result<Child<S, R>> {
        let (near, far) = Channel::pair()?;
        let key = self.link.next_key();
        self.link.channel.send(&Order::Start(key, role), &[far.as_fd()]).await?;
        Ok(Child { key, role, channel: AsyncChannel::new(near)? })
    }

    pub fn take_idle(&self, role: Role) -> Option<Reaper> {
        self.idle.lock().extract_if(.., |reaper| reaper.role == role).next()
    }

    pub fn keep_idle(&self, reaper: Reaper) {
        let mut idle = self.idle.lock();
        if idle.iter().all(|other| other.role != reaper.role) {
            idle.push(reaper);
        }
    }

    /// What the processes below a child use now, or `None` if that child has gone.
    pub async fn measure(&self, child: Key) -> Option<Usage> {
        let key = self.link.next_key();
        match self.link.ask(key, Order::Measure { key, child }).await? {
            (Report::Measured(_, usage), _) => usage,
            _ => None,
        }
    }

    /// Kills a child and all below it, and returns what they had used once they are gone.
    ///
    /// If they do not go, the whole sandbox is killed: a timeout must not leave its command running.
    pub async fn end(&self, key: Key) -> Usage {
        match patience::within(limits::ANSWER_DEADLINE, self.link.ask(key, Order::End(key))).await {
            Some(Some((Report::Ended(_, usage), _))) => usage,
            _ => {
                self.launch.kill();
                Usage::default()
            }
        }
    }
}

impl Link {
    /// A new TCP socket in the sandbox's network.
    pub async fn socket(&self, family: Family) -> Result<OwnedFd> {
        let key = self.next_key();
        let errno = match self.ask(key, Order::Socket { key, is_v6: matches!(family, Family::V6) }).await {
            Some((Report::Socket(_, errno), mut fds)) => match fds.pop() {
                Some(socket) => return Ok(socket),
                None => errno.unwrap_or(libc::EMFILE),
            },
            _ => libc::ENETDOWN,
        };
        Err(Error::io("make a socket in the sandbox", io::Error::from_raw_os_error(errno)))
    }

    fn next_key(&self) -> Key {
        self.last_key.fetch_add(1, Ordering::Relaxed)
    }

    async fn ask(&self, key: Key, order: Order) -> Option<(Report, Vec<OwnedFd>)> {
        let (waiter, report) = oneshot::channel();
        self.edit(|awaited| awaited.push((key, waiter)));
        self.channel.send(&order, &[]).await.ok()?;
        report.await.ok()
    }

    /// Takes init's reports until it dies.
    async fn serve(self: Arc<Self>) {
        while let Ok(Some((report, fds))) = self.channel.receive().await {
            let (Report::Ended(key, _) | Report::Measured(key, _) | Report::Socket(key, _)) = report;
            self.edit(|awaited| {
                _ = awaited
                    .extract_if(.., |(awaited, _)| *awaited == key)
                    .next()
                    .map(|(_, waiter)| waiter.send((report, fds)))
            });
        }
        self.awaited.send_replace(None);
    }

    fn edit(&self, change: impl FnOnce(&mut Awaited)) {
        self.awaited.send_if_modified(|awaited| {
            awaited.as_mut().map(change);
            false
        });
    }
}
