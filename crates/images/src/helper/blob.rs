//! Reads a blob: finds how it is compressed, and hashes and bounds what comes out.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::BorrowedFd;

use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;
use sandboxd_protocol::{Error, Result};

use super::errors::{damaged, unreadable};
use super::tar_reader::is_header;
use super::zstd::Frames;
use crate::digest::Hasher;
use crate::messages::Extent;
use crate::{Digest, limits};

/// It fits the processor's second cache, beside the decompressor's tables.
pub const BUFFER_BYTES: usize = 256 << 10;

/// A part of a file, or all that comes through a pipe.
#[derive(Clone, Copy)]
pub struct Blob<'a> {
    pub file: BorrowedFd<'a>,
    pub extent: Option<Extent>,
}

/// A blob's tar.
pub struct Decompressed<'a> {
    input: Box<dyn Read + 'a>,
    pub is_compressed: bool,
    hasher: Hasher,
    count: u64,
    room: u64,
    /// What [`limits::EXPANSION`] allows.
    expanded: u64,
}

impl<'a> Blob<'a> {
    pub fn check(self, expected: Digest) -> Result<()> {
        let (mut input, mut hasher) = (BufReader::with_capacity(BUFFER_BYTES, self), Hasher::new());
        while let bytes @ [_, ..] = input.fill_buf().map_err(unreadable)? {
            hasher.update(bytes);
            let count = bytes.len();
            input.consume(count);
        }
        match hasher.finish() {
            found if found == expected => Ok(()),
            found => Err(damaged(format!("its digest is {found}, and should be {expected}"))),
        }
    }

    /// Its media type is not asked, since archives have none and registries get it wrong. `room` bounds the result.
    pub fn decompress(self, room: u64) -> Result<Decompressed<'a>> {
        let mut start = Vec::new();
        if self.extent.is_some() {
            self.take(512).read_to_end(&mut start).map_err(unreadable)?;
        }
        let other = |name| {
            let message =
                format!("it is compressed with {name}, and only gzip, zstd and xz are read; decompress it first");
            Err(Error::unsupported(message))
        };
        let buffered = || BufReader::with_capacity(BUFFER_BYTES / 4, self);
        let decoder: Option<Box<dyn Read>> = match start[..] {
            _ if is_header(&start) => None,
            [0x1f, 0x8b, ..] => Some(Box::new(MultiGzDecoder::new(buffered()))),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Some(Box::new(Frames::new(buffered())))
            }
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
                Some(Box::new(XzReader::new_mem_limit(buffered(), true, limits::XZ_MEMORY_KIB)))
            }
            [b'B', b'Z', b'h', ..] => return other("bzip2"),
            [0x04, 0x22, 0x4d, 0x18, ..] => return other("lz4"),
            [b'L', b'Z', b'I', b'P', ..] => return other("lzip"),
            [b'P', b'K', 3, 4, ..] => return other("zip"),
            _ => None,
        };
        let length = self.extent.filter(|_| decoder.is_some()).map_or(u64::MAX, |extent| extent.length);
        Ok(Decompressed {
            is_compressed: decoder.is_some(),
            input: decoder.unwrap_or_else(|| Box::new(self)),
            hasher: Hasher::new(),
            count: 0,
            room,
            expanded: length.saturating_mul(limits::EXPANSION).saturating_add(limits::FREE_BYTES),
        })
    }
}

impl Read for Blob<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(Extent { offset, length }) = &mut self.extent else { return Ok(rustix::io::read(self.file, buffer)?) };
        let most = buffer.len().min(usize::try_from(*length).unwrap_or(usize::MAX));
        let count = rustix::io::pread(self.file, &mut buffer[..most], *offset)?;
        (*offset, *length) = (*offset + count as u64, *length - count as u64);
        Ok(count)
    }
}

impl Decompressed<'_> {
    /// Fails if the tar may not be this long.
    pub fn check_length(&self, length: u64) -> Result<()> {
        limits::check_room(length, self.room, self.expanded)
    }

    /// Of all that has been read.
    pub fn digest(self) -> Digest {
        self.hasher.finish()
    }
}

impl Read for Decompressed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.count += count as u64;
        self.check_length(self.count).map_err(io::Error::other)?;
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}
