//! The pipes that an attached client has asked for in place of frames, from its request until it uses them.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use parking_lot::Mutex;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use sandboxd_protocol::stream::{Direction, Down};
use sandboxd_protocol::{Error, Result};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use crate::process::ClientPipe;

/// One for each [`Direction`].
#[derive(Default)]
pub struct Offers(Mutex<[Offer; 2]>);

#[derive(Default)]
enum Offer {
    #[default]
    NotAsked,
    /// With the client's end.
    Queued(ClientPipe, OwnedFd),
    Sent(ClientPipe),
    /// Used, or there was no room for it.
    Over,
}

impl Offers {
    /// Queues a `Pipe` frame, if the worker has room for another pipe.
    pub fn ask(&self, direction: Direction, frames: &mpsc::Sender<Down>) -> Result<()> {
        let offer = &mut self.0.lock()[direction as usize];
        if !matches!(offer, Offer::NotAsked) {
            return Err(Error::invalid("a pipe can be asked for once in each direction"));
        }
        *offer = ClientPipe::open(direction).map_or(Offer::Over, |(pipe, for_client)| {
            // The client's signals must not wait until it reads its frames.
            let frames = frames.clone();
            tokio::spawn(async move { frames.send(Down::Pipe(direction)).await });
            Offer::Queued(pipe, for_client)
        });
        Ok(())
    }

    /// Sends the start of a `Pipe` frame's `header` with the client's end, and returns how many bytes that was.
    /// If the kernel refuses, that is none, and the client gets the frame alone.
    pub async fn send(&self, direction: Direction, header: &[u8], socket: &UnixStream) -> usize {
        let for_client = {
            let offer = &mut self.0.lock()[direction as usize];
            let Offer::Queued(pipe, for_client) = std::mem::replace(offer, Offer::Over) else { return 0 };
            *offer = Offer::Sent(pipe);
            for_client
        };
        let send = || {
            let (fds, mut space) = ([for_client.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&fds));
            Ok(rustix::net::sendmsg(socket, &[IoSlice::new(header)], &mut control, SendFlags::NOSIGNAL)?)
        };
        socket.async_io(Interest::WRITABLE, send).await.unwrap_or(0)
    }

    /// The worker's side of a pipe that the client says it has.
    pub fn take(&self, direction: Direction) -> Result<ClientPipe> {
        match std::mem::replace(&mut self.0.lock()[direction as usize], Offer::Over) {
            Offer::Sent(pipe) => Ok(pipe),
            _ => Err(Error::invalid("a pipe can be used once, after it has come")),
        }
    }
}
