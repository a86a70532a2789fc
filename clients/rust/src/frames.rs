//! The two directions of an attached connection. Each can have a thread of its own.

use std::io::{BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use sandboxd_protocol::stream::{self, Down, Frame, Up};

use crate::{Error, Result};

#[derive(Debug)]
pub struct FrameReader(pub(crate) BufReader<UnixStream>);

#[derive(Debug)]
pub struct FrameWriter(pub(crate) UnixStream);

impl FrameReader {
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
        self.0.write_all(&header).and_then(|()| self.0.write_all(&payload)).map_err(|_| Error::Lost)
    }
}
