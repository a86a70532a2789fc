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

use crate::async_channel::{AsyncChannel, close_elsewhere};
use crate::limits;

/// One end, which sends `S` and receives `R`. Some task must call [`Link::receive`] until it returns `None`.
pub struct Link<S, R> {
    channel: AsyncChannel<Packet, Packet>,
    /// Declared after `channel`, so it is dropped after that.
    _last_to_close: Option<LastToClose>,
    peer: Peer,
    state: Mutex<State>,
    is_closed: watch::Sender<bool>,
    messages: PhantomData<fn(S) -> R>,
}

/// Who is at the other end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Worker,
    /// It has no reason to send a descriptor, and the link is closed if it does.
    Helper,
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
enum Packet {
    /// With the id in its [`ReplyTo`], if it has one.
    Message(Option<CallId>, ByteBuf),
    /// The answer, or the errno for why none can be sent.
    Reply(CallId, Result<ByteBuf, i32>),
    Cancel(CallId),
}

type Answer = io::Result<(ByteBuf, Vec<OwnedFd>)>;

#[derive(Default)]
struct State {
    last_id: CallId,
    /// Our calls that have no answer yet.
    awaited: HashMap<CallId, oneshot::Sender<Answer>>,
    /// The other side's calls that a task is working on.
    serving: HashMap<CallId, AbortHandle>,
    /// What the socket had no room for, and its weight in all.
    unsent: VecDeque<Unsent>,
    unsent_bytes: usize,
    /// Whether a task is waiting to send that.
    is_flushing: bool,
    /// What has been received since other tasks last had a turn.
    bytes_this_turn: usize,
}

/// A copy of the socket to a helper. Whoever closes a socket last also closes the descriptors left in its queue.
struct LastToClose(Vec<OwnedFd>);

impl Drop for LastToClose {
    fn drop(&mut self) {
        close_elsewhere(std::mem::take(&mut self.0));
    }
}

impl Packet {
    fn body_bytes(&self) -> usize {
        if let Self::Message(_, body) | Self::Reply(_, Ok(body)) = self { body.len() } else { 0 }
    }
}

struct Unsent(Packet, Vec<OwnedFd>);

impl Unsent {
    /// What it counts as against [`limits::UNSENT_BYTES`].
    fn weight(&self) -> usize {
        self.0.body_bytes() + self.1.len() * limits::DESCRIPTOR_BYTES
    }
}

impl State {
    /// A message that is too large, or that there is no room for, fails only its own call. Returns what to send instead.
    fn give_up(&mut self, packet: Packet, errno: i32) -> Option<Unsent> {
        match packet {
            Packet::Message(Some(id), _) => {
                let _ = self.awaited.remove(&id)?.send(Err(io::Error::from_raw_os_error(errno)));
                None
            }
            Packet::Reply(id, Ok(_)) => Some(Unsent(Packet::Reply(id, Err(errno)), Vec::new())),
            _ => None,
        }
    }
}

impl<T> ReplyTo<T> {
    pub fn id(&self) -> CallId {
        self.0
    }
}

impl<S: Serialize + Send + 'static, R: DeserializeOwned + 'static> Link<S, R> {
    pub fn new(socket: OwnedFd, peer: Peer) -> io::Result<Arc<Self>> {
        let copy = (peer == Peer::Helper).then(|| socket.try_clone()).transpose()?;
        let _last_to_close = copy.map(|copy| LastToClose(vec![copy]));
        let (channel, (state, is_closed, messages)) = (AsyncChannel::new(socket.into())?, Default::default());
        Ok(Arc::new(Self { channel, _last_to_close, peer, state, is_closed, messages }))
    }

    /// Sends a message that has no answer. Messages, calls and answers all arrive in the order that they were sent in.
    pub fn notify(self: &Arc<Self>, message: S) {
        encode(&message).into_iter().for_each(|body| self.send(Packet::Message(None, body), Vec::new()));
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
        let id = {
            let state = &mut *self.state.lock();
            state.last_id += 1;
            state.last_id
        };
        let body = encode(&message(ReplyTo(id, PhantomData))).map_err(io::Error::from_raw_os_error)?;
        let (sender, answer) = oneshot::channel();
        self.state.lock().awaited.insert(id, sender);
        self.send(Packet::Message(Some(id), body), fds);
        let mut cancel = OnDrop(Some(|| self.cancel(id)));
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
        while let Ok(Some((packet, fds))) = self.next_packet().await {
            if self.is_closed() || (self.peer == Peer::Helper && !fds.is_empty()) {
                close_elsewhere(fds);
                break;
            }
            match packet {
                Packet::Message(_, body) => match postcard::from_bytes(&body) {
                    Ok(message) => return Some(Incoming::Message(message, fds)),
                    Err(_) => break,
                },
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
    pub fn close(&self) {
        self.channel.shut_down();
        self.is_closed.send_replace(true);
        let state = &mut *self.state.lock();
        state.awaited.clear();
        state.unsent.clear();
        state.unsent_bytes = 0;
        state.serving.drain().for_each(|(_, task)| task.abort());
    }

    /// The runtime counts messages to decide when other tasks get a turn, which is too seldom for large ones.
    async fn next_packet(&self) -> io::Result<Option<(Packet, Vec<OwnedFd>)>> {
        if self.state.lock().bytes_this_turn > limits::TURN_BYTES {
            tokio::task::yield_now().await;
            self.state.lock().bytes_this_turn = 0;
        }
        let received = self.channel.receive().await?;
        Ok(received.inspect(|(packet, _)| self.state.lock().bytes_this_turn += packet.body_bytes()))
    }

    fn cancel(self: &Arc<Self>, id: CallId) {
        let mut state = self.state.lock();
        state.awaited.remove(&id);
        let index =
            state.unsent.iter().position(|unsent| matches!(unsent.0, Packet::Message(Some(call), _) if call == id));
        match index.and_then(|index| state.unsent.remove(index)) {
            Some(never_sent) => state.unsent_bytes -= never_sent.weight(),
            None => {
                drop(state);
                self.send(Packet::Cancel(id), Vec::new());
            }
        }
    }

    fn send(self: &Arc<Self>, packet: Packet, fds: Vec<OwnedFd>) {
        let (mut state, unsent) = (self.state.lock(), Unsent(packet, fds));
        let fits = state.unsent_bytes + unsent.weight() <= limits::UNSENT_BYTES;
        let Some(unsent) = (if fits { Some(unsent) } else { state.give_up(unsent.0, Errno::NOBUFS.raw_os_error()) })
        else {
            return;
        };
        state.unsent_bytes += unsent.weight();
        state.unsent.push_back(unsent);
        if state.unsent.len() > limits::CALLS {
            drop(state);
            self.close();
        } else if !state.is_flushing && !self.flush(&mut state) {
            let link = self.clone();
            tokio::spawn(async move {
                while !link.flush(&mut link.state.lock()) {
                    link.channel.writable().await;
                }
            });
        }
    }

    /// Sends what the socket has room for, and returns whether that was all.
    fn flush(&self, state: &mut State) -> bool {
        while let Some(unsent) = state.unsent.pop_front() {
            let sent = self.channel.try_send(&unsent.0, &Vec::from_iter(unsent.1.iter().map(AsFd::as_fd)));
            if sent.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock) {
                state.unsent.push_front(unsent);
                break;
            }
            state.unsent_bytes -= unsent.weight();
            let errno = sent.err().map(|cause| cause.raw_os_error().unwrap_or(Errno::IO.raw_os_error()));
            if let Some(instead) = errno.and_then(|errno| state.give_up(unsent.0, errno)) {
                state.unsent.push_front(instead);
            }
        }
        state.is_flushing = !state.unsent.is_empty();
        !state.is_flushing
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

    type Callee = Link<(), Request>;

    fn pair() -> (Arc<Link<Request, ()>>, Arc<Callee>) {
        let (near, far) = Channel::<(), ()>::pair().unwrap();
        let (caller, callee) =
            (Link::new(near.into(), Peer::Helper).unwrap(), Link::new(far.into(), Peer::Worker).unwrap());
        let reader = Arc::clone(&caller);
        tokio::spawn(async move { while reader.receive().await.is_some() {} });
        (caller, callee)
    }

    async fn next(link: &Callee) -> Request {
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

    #[tokio::test]
    async fn a_side_that_does_not_read_is_owed_only_so_much() {
        let (caller, callee) = pair();
        let mut calls = tokio::task::JoinSet::new();
        for _ in 0..40 {
            let caller = caller.clone();
            calls.spawn(async move { caller.call(|to| Request::Repeat(8 << 20, to)).await });
        }
        let mut asked = Vec::new();
        while asked.len() < calls.len() {
            let Request::Repeat(count, to) = next(&callee).await else { panic!("another message came") };
            asked.push((count, to));
        }
        // The caller gets no turn meanwhile.
        asked.into_iter().for_each(|(count, to)| callee.reply(to, "x".repeat(count)));
        let results = calls.join_all().await;
        let refused = results.iter().filter_map(|result| result.as_ref().err());
        assert!(refused.clone().all(|cause| cause.raw_os_error() == Some(Errno::NOBUFS.raw_os_error())));
        assert!((10..30).contains(&refused.count()) && !caller.is_closed());
    }

    #[tokio::test]
    async fn a_helper_that_sends_a_descriptor_is_cut_off() {
        let (caller, callee) = pair();
        let answer = async {
            let Request::Panic(to) = next(&callee).await else { panic!("another message came") };
            callee.serve_with(to, async { ((), vec![std::io::pipe().unwrap().0.into()]) });
        };
        assert_eq!(tokio::join!(caller.call(Request::Panic), answer).0.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    }
}
