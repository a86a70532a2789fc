//! Follows the messages in an answer of gRPC, gRPC-Web or Connect: a byte of flags, four of length, and the content.
//!
//! No part of a whole message is held back, since the server may send no more until the client has answered it.

use std::io::{self, Read};

use flate2::read::MultiGzDecoder;
use hyper::header::{self, HeaderMap};

use crate::limits::MAX_MESSAGE;
use crate::secrets::scrub::Scrubber;

const HEADER: usize = 5;
const COMPRESSED: u8 = 1;

#[derive(Default)]
pub struct Envelopes {
    /// What has come of this message's header.
    header: Vec<u8>,
    /// How much of its content is still to come.
    left: usize,
    compressed: Vec<u8>,
}

impl Envelopes {
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let kind = headers.get(header::CONTENT_TYPE)?.to_str().ok()?.split(['+', ';']).next()?;
        ["application/grpc", "application/grpc-web", "application/connect"].contains(&kind).then(Self::default)
    }

    /// Takes bytes up to the end of a header or a message, and returns how many. A compressed message goes on unpacked.
    pub fn push(&mut self, bytes: &[u8], scrubber: &mut Scrubber, output: &mut Vec<u8>) -> io::Result<usize> {
        let is_header = self.header.len() < HEADER;
        let bytes = &bytes[..bytes.len().min(if is_header { HEADER - self.header.len() } else { self.left })];
        if is_header {
            self.header.extend_from_slice(bytes);
        }
        let Some(&[flags, a, b, c, d]) = self.header.first_chunk() else { return Ok(bytes.len()) };
        self.left = if is_header { u32::from_be_bytes([a, b, c, d]) as usize } else { self.left - bytes.len() };
        // Headers pass through the scrubber too, in case the answer only claims to have this form.
        match flags & COMPRESSED {
            0 => scrubber.push(if is_header { &self.header } else { bytes }, output),
            _ if self.left > MAX_MESSAGE => return Err(too_large()),
            _ if is_header => {}
            _ => self.compressed.extend_from_slice(bytes),
        }
        if self.left == 0 {
            if flags & COMPRESSED != 0 {
                let message = unpack(&std::mem::take(&mut self.compressed))?;
                output.extend([flags & !COMPRESSED].into_iter().chain((message.len() as u32).to_be_bytes()));
                scrubber.push(&message, output);
            }
            scrubber.flush(output);
            self.header.clear();
        }
        Ok(bytes.len())
    }
}

/// Any other compression than gzip fails here.
fn unpack(compressed: &[u8]) -> io::Result<Vec<u8>> {
    let mut message = Vec::new();
    if !compressed.is_empty() {
        MultiGzDecoder::new(compressed).take(MAX_MESSAGE as u64 + 1).read_to_end(&mut message)?;
    }
    if message.len() > MAX_MESSAGE { Err(too_large()) } else { Ok(message) }
}

fn too_large() -> io::Error {
    io::Error::other("a compressed message is too large")
}
