//! The two directions of an attached connection. Each can have a thread of its own.

use std::io::{BufReader, ErrorKind, IoSlice, Read, Write};
use std::os::unix::net::UnixStream;

use sandboxd_protocol::stream::{self, Down, Frame, Up};

use crate::{Error, Result};

#[derive(Debug)]
pub struct FrameReader(pub(crate) BufReader<UnixStream>);

#[derive(Debug)]
pub struct FrameWriter(pub(crate) UnixStream);

impl FrameReader {
    /// The socket to wait on, or `None` if part of a frame has been read from it already.
    pub fn idle_socket(&self) -> Option<&UnixStream> {
        self.0.buffer().is_empty().then(|| self.0.get_ref())
    }

    /// The next frame. [`Down::Failed`] comes as an error.
    pub fn receive(&mut self) -> Result<Down> {
        let mut header = [0; stream::HEADER_BYTES];
        self.0.read_exact(&mut header).map_err(|_| Error::Lost)?;
        let length = stream::payload_length(header)?;
        let mut payload = Vec::with_capacity(length);
        if (&mut self.0).take(length as u64).read_to_end(&mut payload).ok() != Some(length) {
            return Err(Error::Lost);
        }
        match Down::decode(header, payload)? {
            Down::Failed(error) => Err(error.into()),
            frame => Ok(frame),
        }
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
