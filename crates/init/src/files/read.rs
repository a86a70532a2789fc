//! `read_file`: a piece of a file, chosen by bytes or by lines. A line ends with `\n`.

use std::fs::File;
use std::io::{BufRead, BufReader, Read as _, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;

use memchr::memchr_iter;
use rustix::fs::OFlags;
use rustix::io::Errno;
use sandboxd_protocol::Encoding;
use sandboxd_protocol::files::MAX_CHUNK_BYTES;
use sandboxd_protocol::text::is_continuation;

use super::excerpt::refuse_utf16;
use super::messages::{Content, Read, Start};
use crate::limits;
use crate::resolve::{Failure, Last, Parents, Result, resolve};

pub fn read(path: &[u8], read: &Read) -> Result<Content> {
    let file = resolve(path, Last::Follow, Parents::Require)?.open_file(OFlags::RDONLY)?;
    let mut reader = BufReader::with_capacity(64 << 10, &file);
    let (offset, lines_before) = match read.start {
        Start::Byte(0) => (0, None),
        Start::Byte(offset) => (reader.seek(SeekFrom::Start(offset))?, None),
        Start::Line(line) => {
            if read.encoding == Encoding::Utf8 {
                refuse_utf16(reader.fill_buf()?)?;
            }
            skip_lines(&mut reader, line.saturating_sub(1)).map(|(offset, lines)| (offset, Some(lines)))?
        }
    };
    // Reading one extra byte shows whether the file goes on. Its size cannot: in /proc every size is 0.
    let mut bytes = Vec::new();
    reader.take(read.max_bytes.min(MAX_CHUNK_BYTES) as u64 + 1).read_to_end(&mut bytes)?;
    let length = length_to_return(&bytes, read);
    let truncated = length < bytes.len();
    bytes.truncate(length);

    let is_whole = bytes.last().is_none_or(|last| *last == b'\n');
    let lines = lines_before.map(|before| before + memchr_iter(b'\n', &bytes).count() as u64 + u64::from(!is_whole));
    let stat = file.metadata()?;
    let next_offset = offset + bytes.len() as u64;
    Ok(Content {
        encoding: read.encoding,
        size: if bytes.is_empty() { stat.size() } else { stat.size().max(next_offset) },
        truncated,
        next_offset,
        next_line: lines.filter(|_| truncated && is_whole).map(|lines| lines + 1),
        total_lines: lines.filter(|_| !truncated),
        version: format!("{:x}-{:x}-{:x}.{:x}", stat.ino(), stat.size(), stat.ctime(), stat.ctime_nsec()),
        bytes: bytes.into(),
    })
}

/// Returns the bytes and the lines that it passed, which are fewer than `wanted` if the file ends first.
fn skip_lines(reader: &mut BufReader<&File>, wanted: u64) -> Result<(u64, u64)> {
    let mut reader = reader.take(limits::LINE_SCAN_BYTES);
    let (mut offset, mut lines) = (0, 0);
    while lines < wanted {
        match reader.skip_until(b'\n')? {
            0 => break,
            length => (offset, lines) = (offset + length as u64, lines + 1),
        }
    }
    if reader.limit() == 0 {
        let advice = format!("lines are counted only in the first {} GiB, so use `offset`", offset >> 30);
        return Err(Failure::new(Errno::FBIG, advice));
    }
    Ok((offset, lines))
}

/// Cuts after a line if lines were asked for and one fits, and else between characters.
fn length_to_return(bytes: &[u8], read: &Read) -> usize {
    let max_bytes = read.max_bytes.min(MAX_CHUNK_BYTES);
    let line_ends = || memchr_iter(b'\n', &bytes[..bytes.len().min(max_bytes)]).map(|newline| newline + 1);
    if let Some(end) = read.max_lines.and_then(|lines| line_ends().nth(lines.saturating_sub(1) as usize)) {
        return end;
    } else if bytes.len() <= max_bytes {
        return bytes.len();
    }
    let is_by_line = read.max_lines.is_some() || matches!(read.start, Start::Line(_));
    let after_line = is_by_line.then(|| line_ends().next_back()).flatten();
    let starts_character = |end: &usize| !is_continuation(bytes[*end]);
    let between_characters = (max_bytes.saturating_sub(3).max(1)..=max_bytes).rev().find(starts_character);
    after_line.or(between_characters.filter(|_| read.encoding == Encoding::Utf8)).unwrap_or(max_bytes)
}
