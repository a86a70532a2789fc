//! Reads objects from a pack, as gitformat-pack(5) describes it.
//!
//! Gitoxide's reader maps the file into memory, where a sandbox that truncates it would kill the worker with `SIGBUS`.
//! This one uses `pread`, and sizes no allocation by a length that the file states.

use std::cmp::Ordering;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use miniz_oxide::inflate::stream::{self, InflateState};
use miniz_oxide::{DataFormat, MZError, MZFlush, MZStatus};

use super::bytes::{take, varint};
use crate::limits::{MAX_DELTA_BYTES, MAX_DELTA_DEPTH, MAX_OBJECT_BYTES};

/// The signature, the version, and a running count of objects for each first byte of an id.
const INDEX_HEAD_BYTES: u64 = 8 + 256 * 4;
/// In an index, an offset with this bit is a position in the table of 64-bit offsets.
const LARGE_OFFSET: u32 = 1 << 31;
const OFFSET_DELTA: u8 = 6;
const ID_DELTA: u8 = 7;

/// Searches a pack's index, version 2, and returns where in the pack an object starts.
pub fn find(index: &File, id: &[u8]) -> io::Result<Option<u64>> {
    let head: [u8; INDEX_HEAD_BYTES as usize] = read_at(index, 0)?;
    let counts = head.strip_prefix(b"\xfftOc\0\0\0\x02").ok_or_else(damaged)?.as_chunks().0;
    let count = |first_byte: usize| u64::from(u32::from_be_bytes(counts[first_byte]));
    let (first_byte, total, id_bytes) = (usize::from(id[0]), count(255), id.len() as u64);
    let (mut low, mut high) = (first_byte.checked_sub(1).map_or(0, count), count(first_byte));
    let mut found = id.to_vec();
    while low < high {
        let middle = low.midpoint(high);
        index.read_exact_at(&mut found, INDEX_HEAD_BYTES + middle * id_bytes)?;
        match found[..].cmp(id) {
            Ordering::Less => low = middle + 1,
            Ordering::Greater => high = middle,
            Ordering::Equal => {
                // After the ids come a checksum for each object, the offsets, and the large offsets.
                let offsets = INDEX_HEAD_BYTES + total * (id_bytes + 4);
                let offset = u32::from_be_bytes(read_at(index, offsets + middle * 4)?);
                return Ok(Some(match offset.checked_sub(LARGE_OFFSET) {
                    Some(large) => u64::from_be_bytes(read_at(index, offsets + total * 4 + u64::from(large) * 8)?),
                    None => offset.into(),
                }));
            }
        }
    }
    Ok(None)
}

/// The type and the content of the object at `offset`. The base of a delta is always in the same pack.
pub fn read(
    pack: &File,
    index: &File,
    mut offset: u64,
    id_bytes: usize,
    deadline: Instant,
) -> io::Result<(&'static str, Vec<u8>)> {
    let (mut deltas, mut held) = (Vec::<Vec<u8>>::new(), 0);
    while deltas.len() <= MAX_DELTA_DEPTH && held <= MAX_DELTA_BYTES {
        let mut head = [0; 64];
        let length = pack.read_at(&mut head, offset)?;
        let mut rest = &head[..length];
        let [first] = take(&mut rest).ok_or_else(damaged)?;
        // The size is passed over: the caller checks the content against its id.
        if first & 0x80 != 0 {
            size(&mut rest).ok_or_else(damaged)?;
        }
        let kind = first >> 4 & 7;
        let base = match kind {
            OFFSET_DELTA => varint(&mut rest).and_then(|distance| offset.checked_sub(distance as u64)),
            ID_DELTA => find(index, rest.split_off(..id_bytes).ok_or_else(damaged)?)?,
            _ => None,
        };
        let mut content = inflate(pack, offset + (length - rest.len()) as u64, deadline)?;
        if let Some(base) = base {
            (offset, held) = (base, held + content.len());
            deltas.push(content);
            continue;
        }
        let kind = match kind {
            1 => "commit",
            2 => "tree",
            3 => "blob",
            4 => "tag",
            _ => return Err(damaged()),
        };
        for delta in deltas.iter().rev() {
            check_time(deadline)?;
            content = apply_delta(&content, delta).ok_or_else(damaged)?;
        }
        return Ok((kind, content));
    }
    Err(damaged())
}

/// Unpacks the zlib stream that starts at `offset`.
pub fn inflate(file: &File, mut offset: u64, deadline: Instant) -> io::Result<Vec<u8>> {
    let (mut state, mut content) = (InflateState::new_boxed(DataFormat::Zlib), Vec::new());
    let (mut input, mut output) = ([0; 4 << 10], [0; 16 << 10]);
    while content.len() <= MAX_OBJECT_BYTES {
        check_time(deadline)?;
        let length = file.read_at(&mut input, offset)?;
        let step = stream::inflate(&mut state, &input[..length], &mut output, MZFlush::None);
        content.extend(&output[..step.bytes_written]);
        offset += step.bytes_consumed as u64;
        match step.status {
            Ok(MZStatus::StreamEnd) => return Ok(content),
            Ok(MZStatus::Ok) | Err(MZError::Buf) if step.bytes_consumed + step.bytes_written > 0 => {}
            _ => break,
        }
    }
    Err(damaged())
}

pub fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "an object is damaged or too large")
}

pub fn check_time(deadline: Instant) -> io::Result<()> {
    if Instant::now() > deadline { Err(io::Error::new(io::ErrorKind::TimedOut, "it takes too long")) } else { Ok(()) }
}

fn apply_delta(base: &[u8], mut delta: &[u8]) -> Option<Vec<u8>> {
    let (base_bytes, bytes) = (size(&mut delta)?, size(&mut delta).filter(|bytes| *bytes <= MAX_OBJECT_BYTES)?);
    let mut content = Vec::new();
    while let Some([instruction]) = take(&mut delta) {
        let part = if instruction & 0x80 == 0 {
            delta.split_off(..usize::from(instruction))?
        } else {
            // Each of the seven low bits says whether a byte follows: four of the start, and three of the length.
            let mut fields = [0; 8];
            for bit in (0..7).filter(|bit| instruction >> bit & 1 == 1) {
                [fields[bit]] = take(&mut delta)?;
            }
            let fields = u64::from_le_bytes(fields);
            let (start, length) = (fields as u32 as usize, (fields >> 32) as usize);
            base.get(start..)?.get(..if length == 0 { 0x10000 } else { length })?
        };
        (content.len() + part.len() <= bytes).then(|| content.extend(part))?;
    }
    (base_bytes == base.len() && bytes == content.len()).then_some(content)
}

/// Seven bits in each byte, the lowest first.
fn size(rest: &mut &[u8]) -> Option<usize> {
    let mut value = 0;
    for shift in (0..usize::BITS).step_by(7) {
        let [byte] = take(rest)?;
        value |= usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

fn read_at<const N: usize>(file: &File, offset: u64) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset).map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::time::Duration;

    use miniz_oxide::deflate::compress_to_vec_zlib;

    use super::*;

    /// Reads the object that follows a blob of 64 KiB.
    fn read_second(second: impl Fn(usize) -> Vec<u8>) -> io::Result<Vec<u8>> {
        let first = [vec![0x30], compress_to_vec_zlib(&[b'x'; 0x10000], 1)].concat();
        let mut pack = tempfile::tempfile().unwrap();
        pack.write_all(&[&first[..], &second(first.len())].concat()).unwrap();
        read(&pack, &pack, first.len() as u64, 20, Instant::now() + Duration::from_secs(600))
            .map(|(_, content)| content)
    }

    fn delta(distance: usize, instructions: &[u8]) -> Vec<u8> {
        let mut entry = vec![OFFSET_DELTA << 4];
        crate::git::bytes::put_varint(&mut entry, distance);
        [entry, compress_to_vec_zlib(&[b"\x80\x80\x04", instructions].concat(), 1)].concat()
    }

    #[test]
    fn a_loop_of_deltas_a_bomb_and_damaged_bytes_are_errors() {
        let sound = b"\x05\x91\x01\x03\x02ab";
        assert_eq!(read_second(|distance| delta(distance, sound)).unwrap(), b"xxxab");
        assert!(read_second(|_| delta(0, sound)).is_err());
        // Each 0x80 copies the whole base.
        let bomb = [&b"\x80\x80\x80\x80\x04"[..], &[0x80; 0x4000]].concat();
        assert!(read_second(|distance| delta(distance, &bomb)).is_err());

        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..20_000 {
            let mut bytes = [b"\x04", &sound[..]].concat();
            let at = rng.usize(..bytes.len());
            bytes.splice(at..=at, vec![[0, 0x80, 0xff, rng.u8(..)][rng.usize(..4)]; [0, 1, 1, 12][rng.usize(..4)]]);
            assert!(apply_delta(b"base", &bytes).is_none_or(|content| content.len() < 100));
        }
    }
}
