//! Typed, bounded messages with descriptors, between two of our processes.
//!
//! A message arrives whole or not at all, so neither side ever holds half of one.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::fs::MemfdFlags;
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::limits;

/// One end of a socket pair, which sends `S` and receives `R`.
#[derive(Debug)]
pub struct Channel<S, R> {
    socket: OwnedFd,
    messages: PhantomData<fn(S) -> R>,
}

/// A larger message travels in a memfd, since a datagram must fit the socket's buffer.
const DATAGRAM_BYTES: usize = 16 << 10;
const PADDED_ABOVE: usize = 256 << 10;
const INLINE: u8 = 0;
const SPILLED: u8 = 1;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(253));

thread_local! {
    /// Clearing a new one for each message would touch four pages, where most messages need part of one.
    static DATAGRAM: RefCell<Vec<u8>> = RefCell::new(vec![0; DATAGRAM_BYTES]);
}

impl<S: Serialize, R: DeserializeOwned> Channel<S, R> {
    /// Sends a message with copies of `fds`. It blocks unless the socket is non-blocking.
    pub fn send(&self, message: &S, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
        if body.len() > limits::MESSAGE_BYTES {
            return Err(rustix::io::Errno::TOOBIG.into());
        }
        if body.len() < DATAGRAM_BYTES {
            return self.send_datagram(INLINE, &body, fds);
        }
        let mut spill = File::from(rustix::fs::memfd_create("message", MemfdFlags::CLOEXEC)?);
        spill.write_all(&body)?;
        // A socket's buffer counts only the datagram. Padding keeps a reader that stalls from being sent hundreds of these.
        let padding = vec![0; if body.len() > PADDED_ABOVE { DATAGRAM_BYTES - 1 } else { 0 }];
        self.send_datagram(SPILLED, &padding, &[fds, &[spill.as_fd()]].concat())
    }

    fn send_datagram(&self, tag: u8, body: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(rustix::io::Errno::TOOMANYREFS.into());
        }
        let tag = [tag];
        let parts = [IoSlice::new(&tag), IoSlice::new(body)];
        retry_on_intr(|| rustix::net::sendmsg(&self.socket, &parts, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    /// The next message and its descriptors, or `None` once the other end has closed.
    ///
    /// If this process has no room for the descriptors, the message comes with none.
    pub fn receive(&self) -> io::Result<Option<(R, Vec<OwnedFd>)>> {
        self.receive_with(drop)
    }

    /// As [`Self::receive`], but `discard` gets the descriptors of a message that is refused. Closing a stranger's
    /// descriptor can block, as for a socket that is set to linger.
    pub fn receive_with(&self, discard: impl FnOnce(Vec<OwnedFd>)) -> io::Result<Option<(R, Vec<OwnedFd>)>> {
        DATAGRAM.with_borrow_mut(|datagram| self.receive_into(datagram, discard))
    }

    fn receive_into(
        &self,
        datagram: &mut [u8],
        discard: impl FnOnce(Vec<OwnedFd>),
    ) -> io::Result<Option<(R, Vec<OwnedFd>)>> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = loop {
            let mut parts = [IoSliceMut::new(datagram)];
            match rustix::net::recvmsg(&self.socket, &mut parts, &mut control, RecvFlags::CMSG_CLOEXEC) {
                // A peer that closes with messages unread causes one reset. What it sent is still queued.
                Err(rustix::io::Errno::INTR | rustix::io::Errno::CONNRESET) => {}
                other => break other?,
            }
        };
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        let has_all_fds = !received.flags.contains(ReturnFlags::CTRUNC);
        let decode = |body: &[u8]| postcard::from_bytes(body).map(Some).map_err(|_| malformed());
        let message = match (&datagram[..received.bytes], fds.last()) {
            ([], _) => Ok(None),
            _ if received.flags.contains(ReturnFlags::TRUNC) => Err(malformed()),
            ([INLINE, body @ ..], _) => decode(body),
            ([SPILLED, ..], Some(spill)) if has_all_fds => {
                read_spill(spill).inspect(|_| drop(fds.pop())).and_then(|body| decode(&body))
            }
            _ => Err(malformed()),
        };
        // It may be a secret, and this process may fork.
        datagram[..received.bytes].fill(0);
        if !(fds.is_empty() || has_all_fds && matches!(message, Ok(Some(_)))) {
            discard(std::mem::take(&mut fds));
        }
        Ok(message?.map(|message| (message, fds)))
    }
}

impl<S, R> Channel<S, R> {
    pub fn pair() -> io::Result<(Self, Channel<R, S>)> {
        let (near, far) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((near.into(), far.into()))
    }
}

impl<S, R> From<OwnedFd> for Channel<S, R> {
    fn from(socket: OwnedFd) -> Self {
        Self { socket, messages: PhantomData }
    }
}

impl<S, R> From<Channel<S, R>> for OwnedFd {
    fn from(channel: Channel<S, R>) -> Self {
        channel.socket
    }
}

impl<S, R> AsFd for Channel<S, R> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<S, R> AsRawFd for Channel<S, R> {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

fn read_spill(fd: &OwnedFd) -> io::Result<Vec<u8>> {
    // Only memory-backed files have seals. Reading anything else could block for ever.
    rustix::fs::fcntl_get_seals(fd)?;
    // Not `metadata`, whose system call also takes a path, and so is in no helper's filter.
    let size = usize::try_from(rustix::fs::fstat(fd)?.st_size).ok().filter(|size| *size <= limits::MESSAGE_BYTES);
    let mut body = vec![0; size.ok_or_else(malformed)?];
    // One read takes all of a file in memory.
    let count = retry_on_intr(|| rustix::io::pread(fd, &mut body[..], 0))?;
    if count == body.len() { Ok(body) } else { Err(malformed()) }
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "malformed message")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_and_large_messages_keep_their_descriptors() {
        let (near, far) = Channel::<String, ()>::pair().unwrap();
        for size in [0, DATAGRAM_BYTES - 3, DATAGRAM_BYTES, 1 << 20] {
            near.send(&"x".repeat(size), &[near.as_fd()]).unwrap();
            let (message, fds) = far.receive().unwrap().unwrap();
            assert_eq!((message.len(), fds.len()), (size, 1));
        }
        assert!(near.send(&"x".repeat(limits::MESSAGE_BYTES), &[]).is_err());
    }

    #[test]
    fn last_words_survive_a_close_with_messages_unread() {
        let (near, far) = Channel::<u8, u8>::pair().unwrap();
        near.send(&1, &[]).unwrap();
        far.send(&2, &[]).unwrap();
        drop(far);
        assert_eq!(near.receive().unwrap().unwrap().0, 2);
        assert!(near.receive().unwrap().is_none());
    }

    #[test]
    fn a_spill_that_could_block_is_refused() {
        let (near, far) = Channel::<u8, u8>::pair().unwrap();
        let (reader, _writer) = std::io::pipe().unwrap();
        near.send_datagram(SPILLED, &[], &[reader.as_fd()]).unwrap();
        assert!(far.receive().is_err());
    }
}
