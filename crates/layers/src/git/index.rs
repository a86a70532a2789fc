//! Parses git's index, as gitformat-index(5) describes it. No I/O, and no allocation is sized by a length
//! that the file states.

use std::collections::BTreeMap;

use super::bytes::{take, varint};
use super::objects::Id;
use crate::limits::MAX_TRACKED_PATH_BYTES;
use crate::path::RelPath;

/// Of SHA-1 and SHA-256.
const HASH_BYTES: [usize; 2] = [20, 32];
/// An entry's times, device, inode, mode, owner and size.
const STAT_BYTES: usize = 40;
const MODE_OFFSET: usize = 24;
const EXTENDED_FLAG: u16 = 0x4000;
const STAGE_MASK: u16 = 0x3000;
const LENGTH_MASK: u16 = 0xfff;

/// The mode and id of each staged file. `None` if this is no index, a split one, or one with an unresolved conflict.
pub fn staged(bytes: &[u8]) -> Option<BTreeMap<RelPath, (u32, Id)>> {
    HASH_BYTES.into_iter().find_map(|hash_bytes| {
        let mut files = BTreeMap::new();
        let shared = parse(bytes, hash_bytes, &mut |path, fixed, flags| {
            let mode = u32::from_be_bytes(take(&mut &fixed[MODE_OFFSET..])?);
            files.insert(RelPath::parse(path)?, (mode, Id::new(&fixed[STAT_BYTES..])?));
            (flags & STAGE_MASK == 0).then_some(())
        });
        shared?.is_empty().then_some(files)
    })
}

/// Calls `visit` with each path, until it returns `None`. A sparse index has directories too, with a closing slash.
///
/// Returns the names of the files that hold the rest of a split index, or `None` if this is no index.
pub fn read(bytes: &[u8], mut visit: impl FnMut(&[u8]) -> Option<()>) -> Option<Vec<String>> {
    // Only the repository's configuration names the hash. Bytes that parse both ways count both ways.
    let parsed =
        HASH_BYTES.into_iter().filter_map(|hash_bytes| parse(bytes, hash_bytes, &mut |path, _, _| visit(path)));
    parsed.reduce(|one, other| [one, other].concat())
}

/// `visit` gets an entry's path, its fields up to the id, and its flags.
fn parse(
    bytes: &[u8],
    hash_bytes: usize,
    visit: &mut impl FnMut(&[u8], &[u8], u16) -> Option<()>,
) -> Option<Vec<String>> {
    let mut rest = bytes.get(..bytes.len().checked_sub(hash_bytes)?)?.strip_prefix(b"DIRC")?;
    let version = Some(u32::from_be_bytes(take(&mut rest)?)).filter(|version| (2..=4).contains(version))?;
    let mut path = Vec::new();
    for _ in 0..u32::from_be_bytes(take(&mut rest)?) {
        let before = rest.len();
        let fixed = rest.split_off(..STAT_BYTES + hash_bytes)?;
        let flags = u16::from_be_bytes(take(&mut rest)?);
        if flags & EXTENDED_FLAG != 0 {
            rest.split_off(..2)?;
        }
        let shared = if version == 4 { path.len().checked_sub(varint(&mut rest)?)? } else { 0 };
        let length = rest.iter().take(MAX_TRACKED_PATH_BYTES + 1 - shared).position(|byte| *byte == 0)?;
        path.truncate(shared);
        path.extend(rest.split_off(..length)?);
        if path.len().min(LENGTH_MASK.into()) != usize::from(flags & LENGTH_MASK) {
            return None;
        }
        let padding = if version == 4 { 1 } else { 8 - (before - rest.len()) % 8 };
        rest.split_off(..padding)?;
        // In a split index, an entry without a path replaces one of the shared file's.
        if !path.is_empty() {
            visit(&path, fixed, flags)?;
        }
    }
    let mut shared = None;
    while !rest.is_empty() {
        let (signature, length) = (take::<4>(&mut rest)?, u32::from_be_bytes(take(&mut rest)?));
        let data = rest.split_off(..length as usize)?;
        match &signature {
            b"link" => shared = Some(data.get(..hash_bytes)?).filter(|hash| hash.iter().any(|byte| *byte != 0)),
            // An extension in capitals is optional.
            b"sdir" | [b'A'..=b'Z', ..] => {}
            _ => return None,
        }
    }
    Some(Vec::from_iter(shared.map(|hash| format!("sharedindex.{}", super::objects::hex(hash)))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_bytes_cause_no_panic_and_no_long_path() {
        let entry = |flags: u8, name: &[u8]| [&[0; 61][..], &[flags], name].concat();
        let whole =
            [b"DIRC\0\0\0\x04\0\0\0\x02".into(), entry(3, b"\0a/b\0"), entry(3, b"\x01c\0"), vec![0; 20]].concat();
        let mut paths = Vec::new();
        let note = |path: &[u8]| {
            paths.push(path.to_vec());
            Some(())
        };
        assert_eq!(read(&whole, note), Some(Vec::new()));
        assert_eq!(paths, [b"a/b", b"a/c"]);

        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..20_000 {
            let mut bytes = whole.clone();
            for _ in 0..rng.usize(1..4) {
                let (at, byte) = (rng.usize(..bytes.len()), [0, 2, 0x80, 0xff, rng.u8(..)][rng.usize(..5)]);
                bytes.splice(at..=at, vec![byte; [0, 1, 1, 1, 12, 5000][rng.usize(..6)]]);
            }
            read(&bytes, |path| {
                assert!(path.len() <= MAX_TRACKED_PATH_BYTES);
                Some(())
            });
        }
    }
}
