//! A [`Channel`] that waits on the runtime instead of blocking.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::channel::Channel;

pub struct AsyncChannel<S, R>(AsyncFd<Channel<S, R>>);

impl<S: Serialize, R: DeserializeOwned> AsyncChannel<S, R> {
    pub fn new(channel: Channel<S, R>) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&channel, true)?;
        crate::sys::watch(channel, Interest::READABLE | Interest::WRITABLE).map(Self)
    }

    pub async fn send(&self, message: &S, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        // There is nearly always room, which the runtime would take a turn to learn.
        match self.0.get_ref().send(message, fds) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                self.0.async_io(Interest::WRITABLE, |channel| channel.send(message, fds)).await
            }
            other => other,
        }
    }

    /// Safe to cancel.
    pub async fn receive(&self) -> io::Result<Option<(R, Vec<OwnedFd>)>> {
        self.0.async_io(Interest::READABLE, Channel::receive).await
    }

    /// The same socket, for the next stage of a conversation.
    pub fn into_next<NextS: Serialize, NextR: DeserializeOwned>(self) -> io::Result<AsyncChannel<NextS, NextR>> {
        AsyncChannel::new(OwnedFd::from(self.0.into_inner()).into())
    }
}
