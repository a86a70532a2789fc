//! Keeps the *original* of each text file that the sandbox changed: the host's version that it started from, which is
//! the base of a merge.
//!
//! A scan keeps the host's file if that is not in conflict, for the host has then not touched it since the sandbox could
//! first see it. The original holds for as long as the sandbox's version hides the host's. So an apply or a discard
//! drops it, in the step that replaces the upper directory.
//!
//! They are all in one file, which only grows until it is replaced. A record is a NUL, a CRC-32 of the rest, a line
//! `1 MODE PATH` and the content. Text has no NUL, so a torn record spoils no other, and nothing needs to be synced.
//! The last record for a path counts. One whose mode is `-` says that the original is unknown.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::BorrowedFd;
use std::sync::{Mutex, PoisonError};

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;
use sandboxd_protocol::files::FileType;

use crate::entry::Entry;
use crate::limits::{MAX_MERGE_FILE_BYTES, MAX_ORIGINALS_BYTES, MAX_ORIGINALS_PER_SCAN};
use crate::path::RelPath;
use crate::tree::{self, Node, Tree};
use crate::view::View;

pub const ORIGINALS: &str = "originals";
/// Takes the place of [`ORIGINALS`] together with the next upper directory.
const NEXT: &str = "originals.next";
/// A copy on its way to [`ORIGINALS`].
const DRAFT: &str = "originals.draft";
/// Enough of a file to tell most binary ones, as in git.
const SNIFF_BYTES: u64 = 8000;

pub struct Original {
    pub mode: u32,
    pub content: Vec<u8>,
}

/// The paths that a scan need not look at again, as hashes.
#[derive(Default)]
pub struct Known {
    /// The file that this was true of.
    file: Option<Node>,
    paths: HashSet<u64>,
    hasher: RandomState,
}

/// Originals that have been read, and are not kept yet.
#[derive(Default)]
pub struct Gathered {
    /// As in [`Known`].
    paths: Vec<u64>,
    records: Vec<Vec<u8>>,
}

/// Reads the originals that these changes still lack, once their conflicts are known. It needs no lock of the layer's.
pub fn gather(layer: BorrowedFd, known: &Mutex<Known>, entries: &[Entry], host: &mut Tree) -> Gathered {
    let mut wanted = Vec::from_iter(entries.iter().filter(|entry| is_wanted(entry)));
    let mut known = known.lock().unwrap_or_else(PoisonError::into_inner);
    if wanted.is_empty() || known.refresh(layer).is_err() {
        return Gathered::default();
    }
    wanted.retain(|entry| !known.paths.contains(&known.hash(&entry.path)));
    let paths = wanted.iter().map(|entry| known.hash(&entry.path)).collect();
    let mut room = MAX_ORIGINALS_BYTES.saturating_sub(known.file.map_or(0, |file| file.size)) / 2;
    drop(known);
    // What people edit lies nearer the top than dependencies and what is built.
    wanted.sort_by_cached_key(|entry| entry.path.names().count());
    let records = wanted.iter().take(MAX_ORIGINALS_PER_SCAN).filter_map(|entry| {
        let old = entry.old.filter(|old| old.size < room)?;
        let content = read_hosts_text(host, &entry.path, &old).ok()??;
        let record = record(&entry.path, Some(&Original { mode: old.mode, content }));
        room = room.checked_sub(record.len() as u64)?;
        Some(record)
    });
    Gathered { paths, records: records.collect() }
}

/// The caller holds the layer's lock, and nothing has been applied, discarded or restored since [`gather`]. A failure,
/// such as a full disk, is no error: it leaves an original unknown, and a merge says so.
pub fn keep(layer: BorrowedFd, known: &Mutex<Known>, Gathered { paths, records }: Gathered) {
    if paths.is_empty() {
        return;
    }
    let mut known = known.lock().unwrap_or_else(PoisonError::into_inner);
    match unshare(layer).and_then(|()| append(layer, ORIGINALS, records.into_iter())) {
        Ok(file) => {
            known.file = Some(file);
            known.paths.extend(paths);
        }
        Err(_) => known.forget(),
    }
}

/// Whether the host's file is the original of this change, and may be small enough to merge.
fn is_wanted(entry: &Entry) -> bool {
    let is_file =
        |node: Option<Node>| node.is_some_and(|it| it.kind == FileType::File && it.size <= MAX_MERGE_FILE_BYTES);
    !entry.conflict && entry.is_own_file() && is_file(entry.old) && is_file(entry.new) && !is_git_data(&entry.path)
}

/// The originals of these changes, as far as they are known. `None` rules out any other source too.
pub fn load(layer: BorrowedFd, wanted: View) -> io::Result<BTreeMap<RelPath, Option<Original>>> {
    let mut found = BTreeMap::new();
    each_record(layer, |path, original| {
        if wanted.change(&path).is_some() {
            found.insert(path, original);
        }
    })?;
    Ok(found)
}

/// Sets aside the originals of the changes that remain after an apply or a discard, until [`swap`].
pub fn prepare(layer: BorrowedFd, remaining: &[&Entry]) -> io::Result<()> {
    abandon(layer)?;
    if tree::exists(layer, ORIGINALS)? {
        let kept = if remaining.is_empty() { BTreeMap::new() } else { load(layer, View(remaining))? };
        append(layer, NEXT, kept.iter().map(|(path, original)| record(path, original.as_ref())))?;
    }
    Ok(())
}

/// Replaces some of those that [`prepare`] has set aside.
pub fn amend(layer: BorrowedFd, originals: &[(RelPath, Option<Original>)]) -> io::Result<()> {
    if !originals.is_empty() {
        append(layer, NEXT, originals.iter().map(|(path, original)| record(path, original.as_ref())))?;
        // Were these lost, the earlier ones would count again.
        open(layer, NEXT, OFlags::RDONLY)?.sync_all()?;
    }
    Ok(())
}

/// It may be interrupted and run again. The caller syncs the directory.
pub fn swap(layer: BorrowedFd) -> io::Result<()> {
    unless_missing(fs::renameat(layer, NEXT, layer, ORIGINALS))
}

/// Undoes [`prepare`].
pub fn abandon(layer: BorrowedFd) -> io::Result<()> {
    unless_missing(fs::unlinkat(layer, NEXT, AtFlags::empty()))
}

/// Drops them all. It needs no free space.
pub fn clear(layer: BorrowedFd) -> io::Result<()> {
    unless_missing(fs::unlinkat(layer, ORIGINALS, AtFlags::empty()))
}

/// For a discard that has no room for [`prepare`]: the originals wait in memory while it runs, and those of the remaining
/// changes are put back if it has made room.
pub fn around<T>(layer: BorrowedFd, remaining: &[&Entry], discard: impl FnOnce() -> T) -> io::Result<T> {
    let kept = load(layer, View(remaining))?;
    clear(layer)?;
    let discarded = discard();
    // A failure leaves them unknown, as in `keep`.
    let _ = append(layer, ORIGINALS, kept.iter().map(|(path, original)| record(path, original.as_ref())));
    Ok(discarded)
}

/// The content of one of the host's files, which must still be exactly `node`. `None` if it is binary.
pub fn read_hosts_text(host: &mut Tree, path: &RelPath, node: &Node) -> io::Result<Option<Vec<u8>>> {
    let file = host.file(path)?;
    let content = read_text(&file, node.size)?;
    let now = Node::of(&file)?;
    if now.is_still(node) && now.changed == node.changed { Ok(content) } else { Err(Errno::STALE.into()) }
}

/// `None` if it is binary.
pub fn read_text(file: &File, size: u64) -> io::Result<Option<Vec<u8>>> {
    let mut content = Vec::with_capacity(size.min(MAX_MERGE_FILE_BYTES) as usize);
    for end in [SNIFF_BYTES.min(size), size] {
        file.take(end - content.len() as u64).read_to_end(&mut content)?;
        if content.contains(&0) {
            return Ok(None);
        }
    }
    Ok(Some(content))
}

impl Known {
    /// Reads the file again if it has been replaced.
    fn refresh(&mut self, layer: BorrowedFd) -> io::Result<()> {
        let now = Node::at(layer, ORIGINALS.as_bytes())?;
        if !now.zip(self.file).is_some_and(|(now, then)| now.is_still(&then)) {
            self.forget();
            each_record(layer, |path, _| _ = self.paths.insert(self.hash(&path)))?;
            self.file = now;
        }
        Ok(())
    }

    /// The hasher stays, for what has been gathered with it.
    fn forget(&mut self) {
        (self.file, self.paths) = Default::default();
    }

    fn hash(&self, path: &RelPath) -> u64 {
        self.hasher.hash_one(path)
    }
}

/// Refs and reflogs are text, but are never merged as text.
fn is_git_data(path: &RelPath) -> bool {
    path.names().any(|name| name == b".git")
        && !matches!(path.name(), b"config" | b"exclude")
        && path.parent().name() != b"hooks"
}

fn record(path: &RelPath, original: Option<&Original>) -> Vec<u8> {
    let (mode, content) = original.map_or(("-".into(), &[][..]), |it| (format!("{:o}", it.mode), &it.content));
    let body = [format!("1 {mode} {}\n", String::from(path.clone())).as_bytes(), content].concat();
    [format!("\0{:08x}", crc32fast::hash(&body)).as_bytes(), &body].concat()
}

fn parse(record: &[u8]) -> Option<(RelPath, Option<Original>)> {
    let (sum, body) = record.split_at_checked(8)?;
    (sum == format!("{:08x}", crc32fast::hash(body)).as_bytes()).then_some(())?;
    let (line, content) = body.split_at(body.iter().position(|byte| *byte == b'\n')?);
    let (mode, path) = str::from_utf8(line).ok()?.strip_prefix("1 ")?.split_once(' ')?;
    let original = u32::from_str_radix(mode, 8).ok().map(|mode| Original { mode, content: content[1..].into() });
    Some((path.to_owned().try_into().ok()?, original))
}

fn each_record(layer: BorrowedFd, mut visit: impl FnMut(RelPath, Option<Original>)) -> io::Result<()> {
    let file = match open(layer, ORIGINALS, OFlags::RDONLY) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
        file => file?,
    };
    for record in BufReader::with_capacity(64 << 10, file).split(0) {
        parse(&record?).into_iter().for_each(|(path, original)| visit(path, original));
    }
    Ok(())
}

/// Adds all of the records, or none.
fn append(layer: BorrowedFd, name: &str, mut records: impl Iterator<Item = Vec<u8>>) -> io::Result<Node> {
    let file = open(layer, name, OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE)?;
    let (before, mut writer) = (file.metadata()?.len(), io::BufWriter::with_capacity(64 << 10, &file));
    let written = records.try_for_each(|record| writer.write_all(&record)).and_then(|()| writer.flush());
    drop(writer);
    // A part would only keep the last free space of a full disk.
    written.inspect_err(|_| drop(file.set_len(before))).and_then(|()| Node::of(&file))
}

/// A snapshot holds the file by a hard link, and what is added from now on is not true of that snapshot.
fn unshare(layer: BorrowedFd) -> io::Result<()> {
    let shared = match open(layer, ORIGINALS, OFlags::RDONLY) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
        file => file?,
    };
    if Node::of(&shared)?.links == 1 {
        return Ok(());
    }
    let remove_draft = || unless_missing(fs::unlinkat(layer, DRAFT, AtFlags::empty()));
    remove_draft()?;
    let copied =
        tree::create(layer, DRAFT).and_then(|draft| tree::copy(&shared, &draft).and_then(|()| draft.sync_all()));
    copied.and_then(|()| Ok(fs::renameat(layer, DRAFT, layer, ORIGINALS)?)).inspect_err(|_| drop(remove_draft()))
}

fn open(layer: BorrowedFd, name: &str, flags: OFlags) -> io::Result<File> {
    Ok(fs::openat(layer, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)?.into())
}

fn unless_missing(result: rustix::io::Result<()>) -> io::Result<()> {
    Ok(result.or_else(|errno| if errno == Errno::NOENT { Ok(()) } else { Err(errno) })?)
}
