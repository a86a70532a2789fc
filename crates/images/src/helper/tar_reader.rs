//! Reads the entries of a tar: ustar, pax and GNU's, with each form of sparse file.
//!
//! The `tar` crate gives the layout of headers. Its own reader puts no bound on extended headers, and lacks pax's
//! sparse files.

use std::io::{BufRead, Read};

use rustix::fs::Timespec;
use sandboxd_protocol::{Error, Result};
use tar::{GnuExtSparseHeader, GnuHeader, GnuSparseHeader, Header};

use super::errors::{cut_short, damaged, unreadable};
use super::pax::{self, Extensions};
use crate::limits;
use crate::messages::Extent;

pub const BLOCK: u64 = 512;

pub struct Reader<R> {
    pub input: R,
    /// How much of the input has been consumed.
    pub position: u64,
    /// Where the current entry's content ends.
    pub content_end: u64,
    /// Whether the last entry was followed by the block of zeros that ends a tar.
    pub has_end_marker: bool,
}

pub struct Entry {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub mode: u32,
    pub owner: (u64, u64),
    pub modified: Timespec,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

pub enum Kind {
    File,
    /// The content is these parts, one after another.
    SparseFile {
        size: u64,
        parts: Vec<Extent>,
    },
    Directory,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    Fifo,
    Device,
}

pub fn is_header(block: &[u8]) -> bool {
    const CHECKSUM: std::ops::Range<usize> = 148..156;
    let sum = |value: fn(u8) -> i64| {
        let bytes = block[..CHECKSUM.start].iter().chain(b"        ").chain(&block[CHECKSUM.end..]);
        bytes.map(|byte| value(*byte)).sum::<i64>()
    };
    // Some old programs added signed bytes.
    block.len() as u64 == BLOCK
        && signed(&block[CHECKSUM]).is_ok_and(|it| it == sum(i64::from) || it == sum(|byte| byte.cast_signed().into()))
}

impl<R: BufRead> Reader<R> {
    pub fn new(input: R) -> Self {
        Self { input, position: 0, content_end: 0, has_end_marker: false }
    }

    /// Skips what is left of the last entry.
    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        let (mut extensions, mut extension_bytes) = (Extensions::default(), 0);
        loop {
            let Some(header) = self.next_header()? else { return Ok(None) };
            let (flag, size) = (header.as_old().linkflag[0], unsigned(&header.as_old().size)?);
            if !b"xLKgV".contains(&flag) {
                return self.entry(&header, extensions).map(Some);
            }
            extension_bytes += size + BLOCK;
            check_header_size(extension_bytes)?;
            self.content_end = self.position + size;
            let mut content = vec![0; size as usize];
            self.read_exact(&mut content)?;
            let name = || content.split(|byte| *byte == 0).next().map(<[u8]>::to_vec);
            match flag {
                b'x' => extensions.parse(&content)?,
                b'L' => extensions.path = name(),
                b'K' => extensions.link = name(),
                // Other unpackers of images ignore global headers and labels too.
                _ => {}
            }
        }
    }

    /// Passes on the next `length` bytes of the entry's content.
    pub fn copy(&mut self, mut length: u64, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        while length > 0 {
            let bytes = self.input.fill_buf().map_err(unreadable)?;
            let count = bytes.len().min(usize::try_from(length).unwrap_or(usize::MAX));
            if count == 0 {
                return Err(cut_short());
            }
            write(&bytes[..count])?;
            self.input.consume(count);
            (self.position, length) = (self.position + count as u64, length - count as u64);
        }
        Ok(())
    }

    pub fn content_left(&self) -> u64 {
        self.content_end.saturating_sub(self.position)
    }

    fn next_header(&mut self) -> Result<Option<Header>> {
        self.copy(self.content_left(), |_| Ok(()))?;
        // `umoci insert` writes neither the last entry's padding nor an end marker.
        let padding = self.position.next_multiple_of(BLOCK) - self.position;
        let mut bytes = Vec::with_capacity(2 * BLOCK as usize);
        self.position += (&mut self.input).take(padding + BLOCK).read_to_end(&mut bytes).map_err(unreadable)? as u64;
        match bytes.get(padding as usize..).unwrap_or_default() {
            [] => Ok(None),
            block if is_header(block) => Ok(Some(Header::from_byte_slice(block).clone())),
            block if block == [0; BLOCK as usize] => {
                self.has_end_marker = true;
                Ok(None)
            }
            _ if self.position <= BLOCK => Err(Error::invalid("it is not a tar file")),
            block if block.len() < BLOCK as usize => Err(cut_short()),
            _ => Err(damaged("a tar header has the wrong checksum")),
        }
    }

    fn entry(&mut self, header: &Header, extensions: Extensions) -> Result<Entry> {
        let (fields, Extensions { path, link, size, uid, gid, modified, xattrs, sparse }) =
            (header.as_old(), extensions);
        let path = sparse.name.or(path).unwrap_or_else(|| header.path_bytes().into_owned());
        let link = || link.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into_owned());
        let or_field = |extended: Option<u64>, field: &[u8]| extended.map_or_else(|| unsigned(field), Ok);
        let size = or_field(size, &fields.size)?;
        self.content_end = self.position;
        let kind = match (fields.linkflag[0], header.as_gnu()) {
            (b'0' | 0, _) if path.ends_with(b"/") && size == 0 => Kind::Directory,
            (b'0' | 0 | b'7', _) => {
                self.content_end += size;
                match sparse.size {
                    None => Kind::File,
                    Some(size) if sparse.is_map_in_content => {
                        self.read_map().and_then(|map| self.sparse(size, &map))?
                    }
                    Some(size) => self.sparse(size, &sparse.map)?,
                }
            }
            (b'S', Some(header)) => {
                let map = self.read_gnu_map(header)?;
                self.content_end = self.position + size;
                self.sparse(unsigned(&header.realsize)?, &map)?
            }
            (b'1', _) => Kind::HardLink(link()),
            (b'2', _) => Kind::Symlink(link()),
            (b'3' | b'4', _) => Kind::Device,
            (b'5', _) => Kind::Directory,
            (b'6', _) => Kind::Fifo,
            (flag, _) => {
                return Err(Error::unsupported(format!("it has a tar entry of type `{}`", flag.escape_ascii())));
            }
        };
        Ok(Entry {
            path,
            kind,
            mode: (unsigned(&fields.mode)? & 0o7777) as u32,
            owner: (or_field(uid, &fields.uid)?, or_field(gid, &fields.gid)?),
            modified: modified.unwrap_or(Timespec { tv_sec: signed(&fields.mtime)?, tv_nsec: 0 }),
            xattrs,
        })
    }

    /// `map` has the offset and the length of each part.
    fn sparse(&self, size: u64, map: &[u64]) -> Result<Kind> {
        let ((pairs, rest), mut end) = (map.as_chunks(), 0);
        let parts = Vec::from_iter(pairs.iter().map(|&[offset, length]| Extent { offset, length }));
        let is_in_order =
            parts.iter().all(|part| part.offset >= std::mem::replace(&mut end, part.offset + part.length));
        let stored = || parts.iter().map(|part| part.length).sum::<u64>();
        if is_in_order && rest.is_empty() && end <= size && stored() == self.content_left() {
            return Ok(Kind::SparseFile { size, parts });
        }
        Err(damaged("the map of a sparse file does not match its content"))
    }

    /// A count of parts and then the map, a number on each line, in whole blocks.
    fn read_map(&mut self) -> Result<Vec<u64>> {
        let (start, mut numbers, mut digits) = (self.position, Vec::new(), Vec::new());
        let is_whole = |numbers: &[u64]| numbers.first().is_some_and(|count| (numbers.len() as u64 - 1) / 2 == *count);
        while !is_whole(&numbers) {
            let mut block = [0; BLOCK as usize];
            check_header_size(self.position - start)?;
            self.read_exact(&mut block)?;
            for byte in block {
                match byte {
                    _ if is_whole(&numbers) => break,
                    b'\n' => numbers.push(pax::decimal(&std::mem::take(&mut digits))?),
                    _ => digits.push(byte),
                }
            }
        }
        Ok(numbers.split_off(1))
    }

    /// It starts in the header, and may go on in further blocks.
    fn read_gnu_map(&mut self, header: &GnuHeader) -> Result<Vec<u64>> {
        let numbers = |parts: &[GnuSparseHeader]| {
            let parts = parts.iter().take_while(|part| !part.is_empty());
            parts.flat_map(|part| [unsigned(&part.offset), unsigned(&part.numbytes)]).collect::<Result<Vec<_>>>()
        };
        let (start, mut map, mut goes_on) = (self.position, numbers(&header.sparse)?, header.is_extended());
        while goes_on {
            let mut block = GnuExtSparseHeader::new();
            check_header_size(self.position - start)?;
            self.read_exact(block.as_mut_bytes())?;
            map.extend(numbers(block.sparse())?);
            goes_on = block.is_extended();
        }
        Ok(map)
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.position += buffer.len() as u64;
        self.input.read_exact(buffer).map_err(unreadable)
    }
}

fn check_header_size(bytes: u64) -> Result<()> {
    if bytes <= limits::HEADER_BYTES {
        return Ok(());
    }
    Err(Error::limit(format!("a tar entry's headers are larger than the limit of {} MiB", limits::HEADER_BYTES >> 20)))
}

/// It is below 2⁶³, so two can be added.
fn unsigned(field: &[u8]) -> Result<u64> {
    u64::try_from(signed(field)?).map_err(|_| damaged("a tar header has a negative number"))
}

/// Octal digits, of which there may be none, or after a set top bit a binary number.
fn signed(field: &[u8]) -> Result<i64> {
    let number = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            rest.iter().try_fold(i64::from((first << 1).cast_signed() >> 1), |sum, byte| {
                sum.checked_mul(256)?.checked_add(i64::from(*byte))
            })
        }
        _ => {
            let mut digits = field.trim_ascii_start().iter().take_while(|byte| !matches!(byte, 0 | b' '));
            digits.try_fold(0, |sum, digit| Some(sum * 8 + i64::from(char::from(*digit).to_digit(8)?)))
        }
    };
    number.ok_or_else(|| damaged("a tar header has a malformed number"))
}
