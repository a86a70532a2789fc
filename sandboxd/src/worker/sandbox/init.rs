//! The worker's side of a sandbox's init: asking it for children, and for their end.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;

use parking_lot::Mutex;
use sandbox_core::channel::Channel;
use sandbox_core::init::messages::{Event, Key, Order, Report, Request, Role, Usage};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use crate::bounds;
use crate::worker::channel::AsyncChannel;
use crate::worker::launchers::Launch;

pub struct Init {
    pub launch: Launch,
    channel: AsyncChannel<Order, Report>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last_key: Key,
    /// `None` once init has died.
    ending: Option<HashMap<Key, oneshot::Sender<Usage>>>,
    /// Keepers whose last command left nothing behind: at most one of each role.
    idle: Vec<Keeper>,
}

/// One of init's children.
pub struct Child<S, R> {
    pub key: Key,
    pub role: Role,
    pub channel: AsyncChannel<S, R>,
}

pub type Keeper = Child<Request, Event>;

impl Init {
    pub fn new(launch: Launch, channel: AsyncChannel<Order, Report>) -> Self {
        Self { launch, channel, state: Mutex::new(State { ending: Some(HashMap::new()), ..State::default() }) }
    }

    /// Takes init's reports until it dies.
    pub async fn serve(&self) {
        struct Dead<'a>(&'a Init);
        impl Drop for Dead<'_> {
            fn drop(&mut self) {
                *self.0.state.lock() = State::default();
            }
        }
        let _dead = Dead(self);
        while let Ok(Some((Report::Ended(key, usage), _))) = self.channel.receive().await {
            let waiter = self.state.lock().ending.as_mut().and_then(|ending| ending.remove(&key));
            waiter.map(|waiter| waiter.send(usage));
        }
    }

    /// The child is usable at once: what is sent to it waits in the channel.
    pub async fn start<S: Serialize, R: DeserializeOwned>(&self, role: Role) -> io::Result<Child<S, R>> {
        let (near, far) = Channel::pair()?;
        let key = {
            let mut state = self.state.lock();
            state.last_key += 1;
            state.last_key
        };
        self.channel.send(&Order::Start(key, role), &[far.as_fd()]).await?;
        Ok(Child { key, role, channel: AsyncChannel::new(near)? })
    }

    pub fn take_idle(&self, role: Role) -> Option<Keeper> {
        self.state.lock().idle.extract_if(.., |keeper| keeper.role == role).next()
    }

    pub fn keep_idle(&self, keeper: Keeper) {
        let idle = &mut self.state.lock().idle;
        if idle.iter().all(|other| other.role != keeper.role) {
            idle.push(keeper);
        }
    }

    /// Kills a child and all below it, and returns what they had used once they are gone.
    ///
    /// If they do not go, the whole sandbox is killed: a timeout must not leave its command running.
    pub async fn end(&self, key: Key) -> Usage {
        let (waiter, ended) = oneshot::channel();
        self.state.lock().ending.as_mut().map(|ending| ending.insert(key, waiter));
        let end = async {
            self.channel.send(&Order::End(key), &[]).await.ok()?;
            ended.await.ok()
        };
        tokio::time::timeout(bounds::ANSWER_DEADLINE, end).await.ok().flatten().unwrap_or_else(|| {
            self.launch.kill();
            Usage::default()
        })
    }
}
