//! A [`Channel`] that waits on the runtime instead of blocking.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::channel::Channel;
use crate::{limits, sys};

pub struct AsyncChannel<S, R>(AsyncFd<Channel<S, R>>);

impl<S: Serialize, R: DeserializeOwned> AsyncChannel<S, R> {
    pub fn new(channel: Channel<S, R>) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&channel, true)?;
        sys::watch(channel, Interest::READABLE).map(Self)
    }

    pub async fn send(&self, message: &S, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        loop {
            match self.try_send(message, fds) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => self.writable().await,
                other => return other,
            }
        }
    }

    /// Safe to cancel. It gives other tasks a turn, however fast the messages come.
    pub async fn receive(&self) -> io::Result<Option<(R, Vec<OwnedFd>)>> {
        tokio::task::coop::consume_budget().await;
        self.0.async_io(Interest::READABLE, |channel| channel.receive_with(close_elsewhere)).await
    }

    /// The socket, for the next stage of a conversation.
    pub fn into_socket(self) -> OwnedFd {
        self.0.into_inner().into()
    }

    pub(crate) fn try_send(&self, message: &S, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.0.get_ref().send(message, fds)
    }

    /// There is nearly always room. Watching for it all the time would wake us whenever the other side reads.
    ///
    /// With no descriptor left to watch with, it returns after a pause, and the caller tries again.
    pub(crate) async fn writable(&self) {
        let watch =
            async { sys::watch(self.0.as_fd().try_clone_to_owned()?, Interest::WRITABLE)?.writable().await.map(drop) };
        if watch.await.is_err() {
            tokio::time::sleep(limits::SEND_RETRY).await;
        }
    }

    /// Makes both sides read the end of the channel.
    pub(crate) fn shut_down(&self) {
        // It fails only if the other side has gone already.
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }
}

/// Closes descriptors that came unasked on a thread of their own, since that can block for as long as their sender likes.
pub(crate) fn close_elsewhere(fds: Vec<OwnedFd>) {
    if fds.is_empty() {
        return;
    }
    let fds = std::mem::ManuallyDrop::new(fds);
    // With no thread to be had they stay open, which does less harm.
    let _ = std::thread::Builder::new().spawn(move || {
        for fd in std::mem::ManuallyDrop::into_inner(fds) {
            // A socket that lingers would keep this thread, and the descriptors after it. Other files refuse this.
            let _ = rustix::net::sockopt::set_socket_linger(&fd, None);
        }
    });
}
