//! The audit log: JSON Lines, appended to numbered files.
//!
//! A full file is never renamed; the next number is opened. So two workers need no lock, and a position in the log
//! stays good. An entry is one `write` to a file opened for appending. It is not synced: it outlives the daemon, but
//! the last few may not outlive a power cut.
//!
//! A discard is how a user frees a full disk, so its entries alone wait in memory until there is room.

pub mod limits;

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use parking_lot::Mutex;
use sandboxd_protocol::approval::{AuditEntry, AuditPage, ReadAudit};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use crate::limits::{
    FILE_BYTES, KEPT_FILES, MAX_LIST_ITEMS, MAX_PAGE_BYTES, MAX_PAGE_ENTRIES, MAX_TEXT_BYTES, MAX_WAITING_ENTRIES,
};

const VERSION: u32 = 1;
/// How every entry starts. These bytes cannot occur inside a JSON string, where the quotes would be escaped.
const START: &[u8] = br#"{"version":"#;
const DEFAULT_PAGE_ENTRIES: usize = 100;

pub struct AuditLog {
    directory: PathBuf,
    uid: u32,
    /// The open file, and its size after our last entry.
    current: Mutex<Option<(File, u64)>>,
    /// The entries that wait for disk space. They are written before any other.
    waiting: Mutex<VecDeque<AuditEntry>>,
}

impl AuditLog {
    /// The log of the user `uid`. `directory` is made when the first entry is written.
    pub fn new(directory: PathBuf, uid: u32) -> Self {
        Self { directory, uid, current: Mutex::default(), waiting: Mutex::default() }
    }

    /// Appends an entry, filling in its `version`, `time` and `uid` and cutting what is too long. It blocks.
    pub fn record(&self, mut entry: AuditEntry) -> Result<()> {
        (entry.version, entry.time, entry.uid) = (VERSION, timestamp(SystemTime::now()), self.uid);
        shorten(&mut entry);
        self.append_or_keep(entry).map_err(|cause| {
            Error::io(format_args!("write the audit log in {}", self.directory.display()), cause)
                .advise("nothing runs unrecorded, so make room there, as `sbx discard` may, or repair it")
        })
    }

    /// Reads one page on a blocking thread.
    pub async fn read(&self, query: ReadAudit) -> Result<AuditPage> {
        let directory = self.directory.clone();
        let page = tokio::task::spawn_blocking(move || read_page(&directory, &query)).await;
        page.map_err(|cause| Error::io("finish file work", io::Error::other(cause)))?
    }

    /// Tries once more to write the entries that wait for disk space, before the worker exits. The error says how many
    /// are lost.
    pub fn flush(&self) -> Result<()> {
        let mut waiting = self.waiting.lock();
        let written = self.append_waiting(&mut waiting);
        written.map_err(|cause| Error::io(format_args!("log {} entries of discards", waiting.len()), cause))
    }

    fn append_waiting(&self, waiting: &mut VecDeque<AuditEntry>) -> io::Result<()> {
        while let Some(first) = waiting.front() {
            self.append(first)?;
            waiting.pop_front();
        }
        Ok(())
    }

    fn append_or_keep(&self, entry: AuditEntry) -> io::Result<()> {
        let mut waiting = self.waiting.lock();
        let Err(cause) = self.append_waiting(&mut waiting).and_then(|()| self.append(&entry)) else { return Ok(()) };
        let is_full = matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
        let ends_one = entry.call_id.is_some() && waiting.iter().any(|other| other.call_id == entry.call_id);
        let may_wait = entry.method.as_deref() == Some("discard_changes") && waiting.len() < MAX_WAITING_ENTRIES;
        if is_full && (may_wait || ends_one) {
            waiting.push_back(entry);
            return Ok(());
        }
        Err(cause)
    }

    fn append(&self, entry: &AuditEntry) -> io::Result<()> {
        let mut line = serde_json::to_vec(entry)?;
        line.push(b'\n');
        let mut current = self.current.lock();
        // After a failure the file stays closed, and the next entry opens it afresh.
        let open = current.take().and_then(|(file, end)| Some((file.metadata().ok()?, file, end)));
        let (mut file, size, end) = match open {
            Some((found, file, end)) if found.nlink() > 0 && found.len() < FILE_BYTES => (file, found.len(), end),
            _ => self.open().map(|(file, size)| (file, size, 0))?,
        };
        let mut last = *b"\n";
        if size != end && size > 0 {
            file.read_at(&mut last, size - 1)?;
        }
        if last != *b"\n" {
            line.insert(0, b'\n');
        }
        file.write_all(&line)?;
        *current = Some((file, size + line.len() as u64));
        Ok(())
    }

    /// Opens the newest file, or the next if that is full, and removes those that are too old.
    fn open(&self) -> io::Result<(File, u64)> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        let numbers = numbers(&self.directory)?;
        let newest = numbers.first().copied().unwrap_or(1);
        let full = fs::metadata(path(&self.directory, newest)).is_ok_and(|file| file.len() >= FILE_BYTES);
        let number = newest.saturating_add(full.into());
        let file =
            OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path(&self.directory, number))?;
        for old in numbers.into_iter().filter(|old| number - old >= KEPT_FILES) {
            absent_is_empty(fs::remove_file(path(&self.directory, old)))?;
        }
        let size = file.metadata()?.len();
        Ok((file, size))
    }
}

/// A time as the log writes it: RFC 3339 in UTC, to the millisecond. Such texts sort by time.
pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

fn path(directory: &Path, number: u64) -> PathBuf {
    directory.join(format!("{number:08}.jsonl"))
}

/// The files' numbers, newest first.
fn numbers(directory: &Path) -> io::Result<Vec<u64>> {
    let names = fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    let mut numbers: Vec<u64> =
        names.iter().filter_map(|name| name.to_str()?.strip_suffix(".jsonl")?.parse().ok()).collect();
    numbers.sort_unstable_by(|a, b| b.cmp(a));
    Ok(numbers)
}

/// Another worker may have removed an old file just now.
fn absent_is_empty<T: Default>(result: io::Result<T>) -> io::Result<T> {
    result.or_else(|cause| if cause.kind() == io::ErrorKind::NotFound { Ok(T::default()) } else { Err(cause) })
}

fn shorten(entry: &mut AuditEntry) {
    let mut truncated = entry.denials.len() > MAX_LIST_ITEMS;
    entry.denials.truncate(MAX_LIST_ITEMS);
    let mut cut = |text: &mut String, room: usize| {
        truncated |= text.len() > room;
        text.truncate(text.floor_char_boundary(room));
        room - text.len()
    };
    let AuditEntry { command, cwd, workspace, agent, session_id, approval_id, target, error, .. } = entry;
    for text in [command, cwd, workspace, agent, session_id, approval_id, target, error].into_iter().flatten() {
        cut(text, MAX_TEXT_BYTES);
    }
    let mut dropped = false;
    for list in [&mut entry.env_names, &mut entry.paths].into_iter().chain(&mut entry.args) {
        dropped |= list.len() > MAX_LIST_ITEMS;
        list.truncate(MAX_LIST_ITEMS);
        list.iter_mut().fold(MAX_TEXT_BYTES, |room, text| cut(text, room));
    }
    entry.truncated |= truncated || dropped;
}

fn read_page(directory: &Path, query: &ReadAudit) -> Result<AuditPage> {
    let limit = query.limit.unwrap_or(DEFAULT_PAGE_ENTRIES);
    if !(1..=MAX_PAGE_ENTRIES).contains(&limit) {
        return Err(Error::invalid(format!(
            "limit must be from 1 to {MAX_PAGE_ENTRIES}; pass `before` for more pages"
        )));
    }
    let since = query.since.as_deref().map(humantime::parse_rfc3339_weak).transpose();
    let since =
        since.map_err(|_| Error::invalid("since must be a time in UTC, such as 2026-01-31T09:00:00Z"))?.map(timestamp);
    let (last_number, last_end) = match &query.before {
        None => (u64::MAX, usize::MAX),
        Some(before) => (before.split_once('-'))
            .and_then(|(number, end)| number.parse().ok().zip(end.parse().ok()))
            .ok_or_else(|| Error::invalid("before must be the `earlier` of a previous result"))?,
    };
    let wanted = |entry: &AuditEntry| {
        (query.sandbox_id.is_none() || entry.sandbox_id == query.sandbox_id)
            && query.event.is_none_or(|event| entry.event == event)
            && (query.decision.is_none() || entry.decision == query.decision)
            && (query.pid.is_none() || entry.pid == query.pid)
            && since.as_ref().is_none_or(|since| entry.time >= *since)
    };
    let step = || format!("read the audit log in {}", directory.display());
    let (mut page, mut page_bytes) = (AuditPage { entries: Vec::new(), earlier: None, skipped: 0 }, 0);
    'files: for number in absent_is_empty(numbers(directory)).step_with(step)?.into_iter().filter(|n| *n <= last_number)
    {
        let mut bytes = absent_is_empty(fs::read(path(directory, number))).step_with(step)?;
        bytes.truncate(if number == last_number { last_end } else { usize::MAX });
        let mut end = bytes.len();
        for line in bytes.split_inclusive(|byte| *byte == b'\n').rev() {
            match parse(line) {
                Some(entry) if !wanted(&entry) => {}
                Some(_) if page.entries.len() == limit || page_bytes > MAX_PAGE_BYTES => {
                    page.earlier = Some(format!("{number}-{end}"));
                    break 'files;
                }
                Some(entry) => {
                    page.entries.push(entry);
                    page_bytes += line.len();
                }
                None => page.skipped += u64::from(line != b"\n"),
            }
            end -= line.len();
        }
    }
    page.entries.reverse();
    Ok(page)
}

/// The entry on a line, even if another writer's torn one came just before it.
fn parse(line: &[u8]) -> Option<AuditEntry> {
    let after_tear =
        || serde_json::from_slice(&line[line.windows(START.len()).rposition(|bytes| bytes == START)?..]).ok();
    serde_json::from_slice(line).ok().or_else(after_tear).filter(|entry: &AuditEntry| entry.version == VERSION)
}
