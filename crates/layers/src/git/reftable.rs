//! Reads and writes one table of git's reftable format, as <https://git-scm.com/docs/reftable> has it. No I/O.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use miniz_oxide::inflate::stream::{InflateState, inflate};
use miniz_oxide::{DataFormat, MZFlush, MZStatus};

use super::bytes::{put_varint, take, varint};
use super::objects::Id;
use super::reflog::LogEntry;

/// After the copy of the header: five positions, and a CRC-32.
const FOOTER_BYTES: usize = 5 * 8 + 4;
/// What a record is charged to the budget beside its bytes: about what it takes to keep.
const RECORD_BYTES: u64 = 64;

/// A stack of tables, merged.
#[derive(Default)]
pub struct Records {
    /// `None` for a symbolic ref.
    pub refs: BTreeMap<Vec<u8>, Option<Id>>,
    /// The names that the symbolic refs stand for.
    pub symbolic: BTreeMap<Vec<u8>, Vec<u8>>,
    /// By the ref's name and the number of the update.
    pub logs: BTreeMap<(Vec<u8>, u64), LogEntry>,
    pub last_update: u64,
    /// How many digits the tables' ids have.
    pub digits: BTreeSet<usize>,
}

impl Records {
    /// Lays the next table over the earlier ones. `None` if it is malformed, or unpacks to more than `budget`.
    pub fn add(&mut self, table: &[u8], budget: &mut u64) -> Option<()> {
        let (header_bytes, hash_bytes) = match table.strip_prefix(b"REFT")? {
            [1, ..] => (24, 20),
            [2, ..] if table.get(24..28)? == b"sha1" => (28, 20),
            [2, ..] if table.get(24..28)? == b"s256" => (28, 32),
            _ => return None,
        };
        let (body, footer) = table.split_at_checked(table.len().checked_sub(header_bytes + FOOTER_BYTES)?)?;
        let (summed, sum) = footer.split_last_chunk()?;
        let mut positions = summed.strip_prefix(body.get(..header_bytes)?)?;
        let [.., logs_at] = [(); 4].map(|()| take(&mut positions).map(u64::from_be_bytes));
        if crc32fast::hash(summed) != u32::from_be_bytes(*sum) {
            return None;
        }
        self.digits.insert(2 * hash_bytes);
        self.last_update = self.last_update.max(u64::from_be_bytes(take(&mut &table[16..])?));

        let mut at = header_bytes;
        // The first block's length counts the file's header too.
        let bounds = |at: usize| {
            let [_, length @ ..] = take::<4>(&mut body.get(at..)?)?;
            let length = length.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
            Some(at + 4..if at == header_bytes { length } else { at + length })
        };
        while body.get(at) == Some(&b'r') {
            let block = bounds(at)?;
            each_record(body.get(block.clone())?, budget, |key, kind, rest| self.add_ref(key, kind, rest, hash_bytes))?;
            at = block.end + body[block.end..].iter().take_while(|byte| **byte == 0).count();
        }
        at = at.max(logs_at?.try_into().ok()?);
        while body.get(at) == Some(&b'g') {
            let block = bounds(at)?;
            *budget = budget.checked_sub(block.len() as u64 + RECORD_BYTES)?;
            let (mut plain, mut state) = (vec![0; block.len()], InflateState::new_boxed(DataFormat::Zlib));
            let done = inflate(&mut state, &body[block.start..], &mut plain, MZFlush::Finish);
            (done.status == Ok(MZStatus::StreamEnd) && done.bytes_written == plain.len()).then_some(())?;
            each_record(&plain, budget, |key, kind, rest| self.add_log(key, kind, rest, hash_bytes))?;
            at = block.start + done.bytes_consumed;
        }
        Some(())
    }

    fn add_ref(&mut self, name: &[u8], kind: usize, rest: &mut &[u8], hash_bytes: usize) -> Option<()> {
        // Git would end the name at a NUL, and find a ref that we do not.
        let _update = varint(rest).filter(|_| !name.contains(&0))?;
        self.symbolic.remove(name);
        match kind {
            0 => self.refs.remove(name),
            // The second id is what a tag points to.
            1 | 2 => self.refs.insert(name.into(), Id::new(&rest.split_off(..kind * hash_bytes)?[..hash_bytes])),
            3 => {
                self.symbolic.insert(name.into(), string(rest)?.into());
                self.refs.insert(name.into(), None)
            }
            _ => return None,
        };
        Some(())
    }

    fn add_log(&mut self, key: &[u8], kind: usize, rest: &mut &[u8], hash_bytes: usize) -> Option<()> {
        let (name, update) = key.split_last_chunk()?;
        let key = (name.strip_suffix(b"\0")?.to_vec(), !u64::from_be_bytes(*update));
        match kind {
            0 => self.logs.remove(&key),
            1 => {
                let (old, new) = (Id::new(rest.split_off(..hash_bytes)?), Id::new(rest.split_off(..hash_bytes)?));
                let (name, email, time) = (string(rest)?.into(), string(rest)?.into(), varint(rest)? as u64);
                let (zone, message) = (i16::from_be_bytes(take(rest)?), string(rest)?.trim_ascii().into());
                self.logs.insert(key, LogEntry { old, new, name, email, time, zone, message })
            }
            _ => return None,
        };
        Some(())
    }
}

/// A table that adds these refs, each with its log, to a stack whose last update is `after`. Also returns the number
/// of its own last update. `None` if it is empty, or too large for one block of each kind.
pub fn write(refs: &BTreeMap<Vec<u8>, (Id, Vec<LogEntry>)>, after: u64) -> Option<(Vec<u8>, u64)> {
    let hash_bytes = refs.values().next()?.0.bytes().len();
    let last = after.checked_add(refs.values().map(|(_, log)| log.len().max(1) as u64).max()?)?;
    let (version, hash): (_, &[u8]) = if hash_bytes == 20 { (1, b"") } else { (2, b"s256") };
    // A block size of 0 says that blocks are not padded.
    let header = [b"REFT", &[version, 0, 0, 0][..], &(after + 1).to_be_bytes(), &last.to_be_bytes(), hash].concat();

    let (mut ref_records, mut logs) = (Vec::new(), BTreeMap::new());
    for (name, (id, log)) in refs {
        put_key(&mut ref_records, name);
        put_varint(&mut ref_records, (last - after - 1) as usize);
        ref_records.extend(id.bytes());
        logs.extend((after + 1..=last).zip(log).map(|(update, entry)| ((name, Reverse(update)), entry)));
    }
    let mut log_records = Vec::new();
    for ((name, Reverse(update)), entry) in logs {
        put_key(&mut log_records, &[name, &[0][..], &(!update).to_be_bytes()].concat());
        for id in [&entry.old, &entry.new] {
            log_records.extend(id.as_ref().map_or(&[0; 32][..hash_bytes], Id::bytes));
        }
        put_string(&mut log_records, &entry.name);
        put_string(&mut log_records, &entry.email);
        put_varint(&mut log_records, entry.time as usize);
        log_records.extend(entry.zone.to_be_bytes());
        put_string(&mut log_records, &[&entry.message[..], b"\n"].concat());
    }

    let (head, content) = block(b'r', header.len(), ref_records)?;
    let mut table = [&header, &head[..], &content].concat();
    let logs_at = if log_records.is_empty() { 0 } else { table.len() as u64 };
    if logs_at > 0 {
        let (head, content) = block(b'g', 0, log_records)?;
        table.extend([&head[..], &miniz_oxide::deflate::compress_to_vec_zlib(&content, 6)].concat());
    }
    let footer = [header, [0, 0, 0, logs_at, 0].map(u64::to_be_bytes).concat()].concat();
    table.extend([&footer[..], &crc32fast::hash(&footer).to_be_bytes()].concat());
    Some((table, last))
}

/// Calls `read` with each key of a block, the kind of its value, and the bytes to take that value from.
fn each_record(
    block: &[u8],
    budget: &mut u64,
    mut read: impl FnMut(&[u8], usize, &mut &[u8]) -> Option<()>,
) -> Option<()> {
    let (rest, restarts) = block.split_last_chunk()?;
    let mut rest = rest.get(..rest.len().checked_sub(3 * usize::from(u16::from_be_bytes(*restarts)))?)?;
    let mut key = Vec::new();
    while !rest.is_empty() {
        let (shared, packed) = (varint(&mut rest).filter(|shared| *shared <= key.len())?, varint(&mut rest)?);
        key.truncate(shared);
        key.extend(rest.split_off(..packed >> 3)?);
        *budget = budget.checked_sub(key.len() as u64 + RECORD_BYTES)?;
        read(&key, packed & 7, &mut rest)?;
    }
    Some(())
}

/// The head and the content of a block that starts after `before` bytes of the file's header.
fn block(kind: u8, before: usize, mut records: Vec<u8>) -> Option<([u8; 4], Vec<u8>)> {
    // The one place at which a search can restart is the first record.
    records.extend([0, 0, before as u8 + 4, 0, 1]);
    match u32::try_from(before + 4 + records.len()).ok()?.to_be_bytes() {
        [0, high, middle, low] => Some(([kind, high, middle, low], records)),
        _ => None,
    }
}

/// A key that shares nothing with the one before it, for a value of kind 1.
fn put_key(records: &mut Vec<u8>, key: &[u8]) {
    [0, key.len() << 3 | 1].into_iter().for_each(|number| put_varint(records, number));
    records.extend(key);
}

fn string<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = varint(rest)?;
    rest.split_off(..length)
}

fn put_string(records: &mut Vec<u8>, text: &[u8]) {
    put_varint(records, text.len());
    records.extend(text);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_reads_back_and_damaged_bytes_cause_no_panic() {
        let line = format!("{} {} A B <a@example.test> 1700000000 -0130\twhy\n", "0".repeat(40), "1".repeat(40));
        let entry = LogEntry::parse(line.as_bytes()).unwrap();
        let id = entry.new.clone().unwrap();
        let (table, last) = write(&[(b"refs/a".into(), (id.clone(), vec![entry; 200]))].into(), 7).unwrap();
        let mut records = Records::default();
        records.add(&table, &mut { 1 << 20 }).unwrap();
        assert_eq!((last, records.last_update, &records.refs[&b"refs/a"[..]]), (207, 207, &Some(id.clone())));
        assert!(records.logs.len() == 200 && records.logs.values().all(|entry| entry.line() == line.as_bytes()));
        assert_eq!(Records::default().add(&table, &mut { table.len() as u64 }), None);

        assert_eq!(write(&[(b"refs/a".into(), (id.clone(), Vec::new()))].into(), u64::MAX - 1).unwrap().1, u64::MAX);

        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let mut bytes = table.clone();
            let at = rng.usize(..bytes.len());
            bytes.splice(at..=at, vec![[0, 0xff, rng.u8(..)][rng.usize(..3)]; [0, 1, 1, 1, 12][rng.usize(..5)]]);
            Records::default().add(&bytes, &mut { 1 << 20 });
        }
    }
}
