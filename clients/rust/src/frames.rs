//! The two directions of an attached connection. Each can have a thread of its own.

use std::io::{self, BufReader, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::fs::OFlags;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use sandboxd_protocol::stream::{self, Direction, Down, Frame, Up};

use crate::{Error, Result};

#[derive(Debug)]
pub struct FrameReader(pub(crate) BufReader<Socket>);

#[derive(Debug)]
pub struct FrameWriter(pub(crate) UnixStream);

/// A socket that keeps the pipes that come with its bytes.
#[derive(Debug)]
pub(crate) struct Socket {
    pub stream: UnixStream,
    /// One for each [`Direction`]. The second can come before the frame of the first has been read to its end.
    pub pipes: [Option<OwnedFd>; 2],
}

impl FrameReader {
    /// The socket to wait on, or `None` if part of a frame has been read from it already.
    pub fn idle_socket(&self) -> Option<&UnixStream> {
        self.0.buffer().is_empty().then(|| &self.0.get_ref().stream)
    }

    /// The pipe of the [`Down::Pipe`] that was just received. `None` if it was lost on the way, as it is through `ssh`.
    pub fn take_pipe(&mut self, direction: Direction) -> Option<OwnedFd> {
        self.0.get_mut().pipes[direction as usize].take()
    }

    /// The next frame. [`Down::Failed`] comes as an error.
    pub fn receive(&mut self) -> Result<Down> {
        let mut header = [0; stream::HEADER_BYTES];
        self.0.read_exact(&mut header).map_err(|_| Error::Lost)?;
        let mut payload = vec![0; stream::payload_length(header)?];
        self.0.read_exact(&mut payload).map_err(|_| Error::Lost)?;
        match Down::decode(header, payload)? {
            Down::Failed(error) => Err(error.into()),
            frame => Ok(frame),
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, parts) = (RecvAncillaryBuffer::new(&mut space), &mut [IoSliceMut::new(buffer)]);
        let received = rustix::net::recvmsg(&self.stream, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        if let Some(RecvAncillaryMessage::ScmRights(descriptors)) = control.drain().next() {
            for pipe in descriptors {
                let is_writable = rustix::fs::fcntl_getfl(&pipe)?.contains(OFlags::WRONLY);
                self.pipes[if is_writable { Direction::Input } else { Direction::Output } as usize] = Some(pipe);
            }
        }
        Ok(received.bytes)
    }
}

impl FrameWriter {
    pub fn send(&mut self, frame: Up) -> Result<()> {
        let (header, payload) = frame.encode();
        let mut parts = &mut [IoSlice::new(&header), IoSlice::new(&payload)][..];
        while !parts.is_empty() {
            match self.0.write_vectored(parts) {
                Ok(count @ 1..) => IoSlice::advance_slices(&mut parts, count),
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                _ => return Err(Error::Lost),
            }
        }
        Ok(())
    }
}
