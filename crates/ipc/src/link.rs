//! Calls in both directions over one channel, many at once, each of which can be cancelled.
//!
//! A message that wants an answer holds a [`ReplyTo`], whose type says what the answer is.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::sync::{oneshot, watch};
use tokio::task::AbortHandle;

use crate::async_channel::AsyncChannel;
use crate::limits;

/// One end, which sends `S` and receives `R`. Some task must call [`Link::receive`] until it returns `None`.
pub struct Link<S, R> {
    channel: AsyncChannel<Packet<S>, Packet<R>>,
    state: Mutex<State<S>>,
    is_closed: watch::Sender<bool>,
}

/// The number of one side's call.
pub type CallId = u64;

/// The right to answer one call with a `T`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct ReplyTo<T>(CallId, PhantomData<fn(T)>);

pub enum Incoming<R> {
    Message(R, Vec<OwnedFd>),
    /// The caller gave up this call after it had been answered, and has not seen the answer.
    Unheard(CallId),
}

#[derive(Serialize, Deserialize)]
enum Packet<M> {
    /// With the id in its [`ReplyTo`], if it has one.
    Message(Option<CallId>, M),
    /// The answer, or the errno for why none can be sent.
    Reply(CallId, Result<ByteBuf, i32>),
    Cancel(CallId),
}

type Answer = io::Result<(ByteBuf, Vec<OwnedFd>)>;

struct State<S> {
    last_id: CallId,
    /// Our calls that have no answer yet.
    awaited: HashMap<CallId, oneshot::Sender<Answer>>,
    /// The other side's calls that a task is working on.
    serving: HashMap<CallId, AbortHandle>,
    /// What the socket had no room for. A task sends it while this is not empty.
    unsent: VecDeque<(Packet<S>, Vec<OwnedFd>)>,
}

impl<T> ReplyTo<T> {
    pub fn id(&self) -> CallId {
        self.0
    }
}

impl<S: Serialize + Send + 'static, R: DeserializeOwned + 'static> Link<S, R> {
    pub fn new(socket: OwnedFd) -> io::Result<Arc<Self>> {
        let (awaited, serving, unsent) = Default::default();
        let state = Mutex::new(State { last_id: 0, awaited, serving, unsent });
        Ok(Arc::new(Self { channel: AsyncChannel::new(socket.into())?, state, is_closed: watch::Sender::new(false) }))
    }

    /// Sends a message that has no answer. Messages, calls and answers all arrive in the order that they were sent in.
    pub fn notify(self: &Arc<Self>, message: S) {
        self.send(Packet::Message(None, message), Vec::new());
    }

    /// Sends a message and waits for its answer. Dropping the future cancels the other side's work on it.
    pub async fn call<T: DeserializeOwned>(self: &Arc<Self>, message: impl FnOnce(ReplyTo<T>) -> S) -> io::Result<T> {
        Ok(self.call_with(Vec::new(), message).await?.0)
    }

    /// As [`Self::call`], with descriptors in both directions.
    pub async fn call_with<T: DeserializeOwned>(
        self: &Arc<Self>,
        fds: Vec<OwnedFd>,
        message: impl FnOnce(ReplyTo<T>) -> S,
    ) -> io::Result<(T, Vec<OwnedFd>)> {
        if self.is_closed() {
            return Err(Errno::PIPE.into());
        }
        let (sender, answer) = oneshot::channel();
        let id = {
            let state = &mut *self.state.lock();
            state.last_id += 1;
            state.awaited.insert(state.last_id, sender);
            state.last_id
        };
        self.send(Packet::Message(Some(id), message(ReplyTo(id, PhantomData))), fds);
        let mut cancel = OnDrop(Some(|| {
            self.state.lock().awaited.remove(&id);
            self.send(Packet::Cancel(id), Vec::new());
        }));
        let answer = answer.await;
        cancel.0 = None;
        let (body, fds) = answer.map_err(|_| Errno::PIPE)??;
        Ok((postcard::from_bytes(&body).map_err(|_| Errno::BADMSG)?, fds))
    }

    pub fn reply<T: Serialize>(self: &Arc<Self>, to: ReplyTo<T>, answer: T) {
        self.send(Packet::Reply(to.0, encode(&answer)), Vec::new());
    }

    /// Runs `work` as a task and answers with its result. The task is dropped if the call is cancelled.
    pub fn serve<T: Serialize + 'static>(
        self: &Arc<Self>,
        to: ReplyTo<T>,
        work: impl Future<Output = T> + Send + 'static,
    ) {
        self.serve_with(to, async move { (work.await, Vec::new()) });
    }

    /// As [`Self::serve`], with descriptors in the answer.
    pub fn serve_with<T: Serialize + 'static>(
        self: &Arc<Self>,
        ReplyTo(id, _): ReplyTo<T>,
        work: impl Future<Output = (T, Vec<OwnedFd>)> + Send + 'static,
    ) {
        let link = self.clone();
        let task = async move {
            let finish = |answer, fds| {
                if link.state.lock().serving.remove(&id).is_some() {
                    link.send(Packet::Reply(id, answer), fds);
                }
            };
            // If `work` panics, the caller must not wait for ever.
            let _on_panic = OnDrop(Some(|| finish(Err(Errno::NOTRECOVERABLE.raw_os_error()), Vec::new())));
            let (answer, fds) = work.await;
            finish(encode(&answer), fds);
        };
        let mut state = self.state.lock();
        let is_refused = state.serving.len() >= limits::CALLS || state.serving.contains_key(&id);
        if is_refused {
            drop(state);
            self.close();
        } else {
            state.serving.insert(id, tokio::spawn(task).abort_handle());
        }
    }

    /// The next message. It passes on the answers to our calls meanwhile. `None` means that the link has closed.
    pub async fn receive(&self) -> Option<Incoming<R>> {
        while let Ok(Some((packet, fds))) = self.channel.receive().await {
            match packet {
                Packet::Message(_, message) => return Some(Incoming::Message(message, fds)),
                Packet::Reply(id, answer) => {
                    let answer = answer.map(|body| (body, fds)).map_err(io::Error::from_raw_os_error);
                    let waiter = self.state.lock().awaited.remove(&id);
                    waiter.map(|waiter| waiter.send(answer));
                }
                Packet::Cancel(id) => {
                    let task = self.state.lock().serving.remove(&id);
                    let Some(task) = task else { return Some(Incoming::Unheard(id)) };
                    task.abort();
                    // The task lets go of what it holds before the next message is acted on.
                    tokio::task::yield_now().await;
                }
            }
        }
        self.close();
        None
    }

    pub fn is_closed(&self) -> bool {
        *self.is_closed.borrow()
    }

    /// Returns once the other side has gone, or has broken a rule.
    pub async fn closed(&self) {
        // The sender is in `self`, so this cannot fail.
        let _ = self.is_closed.subscribe().wait_for(|is_closed| *is_closed).await;
    }

    /// Fails our calls with `EPIPE`, and drops the work on the other side's.
    fn close(&self) {
        self.channel.shut_down();
        self.is_closed.send_replace(true);
        let state = &mut *self.state.lock();
        state.awaited.clear();
        state.unsent.clear();
        state.serving.drain().for_each(|(_, task)| task.abort());
    }

    fn send(self: &Arc<Self>, packet: Packet<S>, fds: Vec<OwnedFd>) {
        let mut state = self.state.lock();
        state.unsent.push_back((packet, fds));
        if state.unsent.len() > limits::CALLS {
            drop(state);
            self.close();
        } else if state.unsent.len() == 1 && !self.flush(&mut state) {
            let link = self.clone();
            tokio::spawn(async move {
                while !link.flush(&mut link.state.lock()) {
                    if link.channel.writable().await.is_err() {
                        return link.close();
                    }
                }
            });
        }
    }

    /// Sends what the socket has room for, and returns whether that was all.
    fn flush(&self, state: &mut State<S>) -> bool {
        while let Some((packet, fds)) = state.unsent.pop_front() {
            let Err(cause) = self.channel.try_send(&packet, &Vec::from_iter(fds.iter().map(AsFd::as_fd))) else {
                continue;
            };
            match packet {
                _ if cause.kind() == io::ErrorKind::WouldBlock => {
                    state.unsent.push_front((packet, fds));
                    return false;
                }
                // A message that is too large, or whose descriptors cannot be sent, fails only its own call.
                Packet::Message(Some(id), _) => _ = state.awaited.remove(&id).map(|waiter| waiter.send(Err(cause))),
                Packet::Reply(id, Ok(_)) => {
                    let errno = cause.raw_os_error().unwrap_or(Errno::IO.raw_os_error());
                    state.unsent.push_front((Packet::Reply(id, Err(errno)), Vec::new()));
                }
                _ => {}
            }
        }
        true
    }
}

fn encode(answer: &impl Serialize) -> Result<ByteBuf, i32> {
    postcard::to_stdvec(answer).map(ByteBuf::from).map_err(|_| Errno::BADMSG.raw_os_error())
}

struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|action| action());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::channel::Channel;

    #[derive(Serialize, Deserialize)]
    enum Request {
        Repeat(usize, ReplyTo<String>),
        Panic(ReplyTo<()>),
        Note(usize),
    }

    fn pair() -> (Arc<Link<Request, ()>>, Arc<Link<(), Request>>) {
        let (near, far) = Channel::<(), ()>::pair().unwrap();
        let (caller, callee) = (Link::new(near.into()).unwrap(), Link::new(far.into()).unwrap());
        let reader = Arc::clone(&caller);
        tokio::spawn(async move { while reader.receive().await.is_some() {} });
        (caller, callee)
    }

    async fn next(link: &Link<(), Request>) -> Request {
        let Some(Incoming::Message(request, _)) = link.receive().await else { panic!("no message came") };
        request
    }

    #[tokio::test]
    async fn a_call_that_cannot_be_answered_fails_alone() {
        let (caller, callee) = pair();
        tokio::spawn(async move {
            loop {
                match next(&callee).await {
                    Request::Repeat(count, to) => callee.serve(to, async move { "x".repeat(count) }),
                    Request::Panic(to) => callee.serve(to, async { panic!("as asked") }),
                    Request::Note(_) => return callee.close(),
                }
            }
        });
        let repeat = async |count| caller.call(|to| Request::Repeat(count, to)).await.map(|text| text.len());
        assert_eq!(repeat(limits::MESSAGE_BYTES).await.unwrap_err().raw_os_error(), Some(Errno::TOOBIG.raw_os_error()));
        assert!(caller.call(Request::Panic).await.is_err());
        assert_eq!(repeat(1 << 20).await.unwrap(), 1 << 20);
        caller.notify(Request::Note(0));
        assert_eq!(repeat(1).await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    }

    #[tokio::test]
    async fn a_cancelled_call_is_dropped_or_reported_as_unheard() {
        let (caller, callee) = pair();
        let (held, released) = oneshot::channel::<()>();
        let Request::Panic(to) = (tokio::select! {
            _ = caller.call(Request::Panic) => panic!("nobody has answered"),
            request = next(&callee) => request,
        }) else {
            panic!("another message came")
        };
        callee.serve(to, async move {
            std::future::pending::<()>().await;
            drop(held)
        });
        caller.notify(Request::Note(1));
        assert!(matches!(next(&callee).await, Request::Note(1)) && released.await.is_err());

        let Request::Panic(to) = (tokio::select! {
            _ = caller.call(Request::Panic) => panic!("nobody has answered"),
            request = next(&callee) => request,
        }) else {
            panic!("another message came")
        };
        let id = to.id();
        callee.reply(to, ());
        assert!(matches!(callee.receive().await, Some(Incoming::Unheard(unheard)) if unheard == id));
    }

    #[tokio::test]
    async fn a_backlog_keeps_its_order_and_has_a_bound() {
        let (caller, callee) = pair();
        (0..5000).for_each(|number| caller.notify(Request::Note(number)));
        for number in 0..5000 {
            assert!(matches!(next(&callee).await, Request::Note(heard) if heard == number));
        }
        (0..2 * limits::CALLS).for_each(|number| caller.notify(Request::Note(number)));
        assert!(caller.is_closed());
    }
}
