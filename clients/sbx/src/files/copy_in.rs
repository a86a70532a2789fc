//! Copies from this machine into a sandbox. No link in the source is followed: a sandbox may have planted it.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, bail, ensure};
use rustix::fs::{self, OFlags};
use sandboxd_protocol::error::Context as _;
use sandboxd_protocol::files::{FileInfo, FileType, Mode};

use super::remote::{CHUNK_BYTES, Link, Write};
use super::transfer::{Totals, Transfer, check_replacement, join, shown, split};

/// Something on this machine, held by a descriptor that neither reads nor blocks.
struct Source {
    handle: File,
    path: Vec<u8>,
    kind: FileType,
    mode: u32,
    size: u64,
    depth: usize,
}

pub fn copy(mut transfer: Transfer, source: &[u8], link: Link, destination: &[u8]) -> Result<Totals> {
    let name = split(source).map(|(_, name)| name);
    let source = Source::open(fs::CWD, source, link, source.into(), 0)?;
    transfer.admit(&source.path, source.kind, 0)?;
    let found = transfer.remote.find(destination, Link::Follow)?;
    match (found.is_some_and(|found| found.file_type == FileType::Directory), name) {
        (true, Some(name)) => place(&mut transfer, &source, destination, name)?,
        (true, None) => merge(&mut transfer, &source, destination)?,
        (false, _) => match split(destination) {
            Some((directory, name)) if source.kind != FileType::Directory && destination.ends_with(b"/") => {
                place(&mut transfer, &source, &join(directory, name), split(&source.path).map_or(name, |last| last.1))?;
            }
            Some((directory, name)) => place(&mut transfer, &source, directory, name)?,
            None => bail!("{} is not a directory in the sandbox", shown(destination)),
        },
    }
    Ok(transfer.totals)
}

/// Copies to a name that may be taken.
fn place(transfer: &mut Transfer, source: &Source, directory: &[u8], name: &[u8]) -> Result<()> {
    let path = join(directory, name);
    let old = transfer.remote.find(&path, Link::Keep)?;
    old.as_ref().map(|old| check_replacement(&path, old.file_type, source.kind)).transpose()?;
    let is_file = |old: &&FileInfo| old.file_type == FileType::File;
    let mode = old.as_ref().filter(is_file).map_or(source.mode, |old| old.mode.bits() & 0o777);
    if old.is_some() && source.kind == FileType::Directory {
        return merge(transfer, source, &path);
    }
    // One `write_file` is atomic by itself, but it follows a link and leaves a read-only file alone.
    let is_writable = old.as_ref().is_none_or(|old| is_file(&old) && mode & 0o200 != 0);
    if source.kind == FileType::File && source.size < CHUNK_BYTES as u64 && is_writable {
        return create(transfer, source, &path, mode);
    }
    let temp_name = join(directory, &transfer.temp_name);
    let placed = create(transfer, source, &temp_name, mode).and_then(|()| transfer.remote.replace(&temp_name, &path));
    if placed.is_err() && transfer.remote.stat(&temp_name, Link::Keep).is_ok() {
        // The first error is the one to report.
        let _ = transfer.remote.remove_all(&temp_name);
    }
    placed.map_err(|error| error.context(format!("copy to {}", shown(&path))))
}

fn merge(transfer: &mut Transfer, source: &Source, directory: &[u8]) -> Result<()> {
    each_child(transfer, source, |transfer, child, name| place(transfer, child, directory, name))
}

/// Copies to a name that is free.
fn create(transfer: &mut Transfer, source: &Source, path: &[u8], mode: u32) -> Result<()> {
    match source.kind {
        FileType::Directory => {
            transfer.remote.make_dir(path, Mode::from_bits(mode | 0o700))?;
            each_child(transfer, source, |transfer, child, name| create(transfer, child, &join(path, name), child.mode))
        }
        FileType::Symlink => {
            let target = fs::readlinkat(&source.handle, "", Vec::new()).step_with(|| source.step())?;
            transfer.remote.make_link(path, target.as_bytes())
        }
        _ => send(transfer, source, path, mode),
    }
}

fn send(transfer: &mut Transfer, source: &Source, path: &[u8], mode: u32) -> Result<()> {
    let file = source.reopen()?;
    let version = || file.metadata().map(|stat| (stat.size(), stat.mtime(), stat.mtime_nsec()));
    let first_version = version().step_with(|| source.step())?;
    let (mut chunk, mut how) = (Vec::new(), Write::Replace);
    loop {
        chunk.clear();
        (&file).take(CHUNK_BYTES as u64).read_to_end(&mut chunk).step_with(|| source.step())?;
        let is_same = version().step_with(|| source.step())? == first_version;
        ensure!(is_same, "{} changed while it was being copied; try again", shown(&source.path));
        transfer.totals.bytes += chunk.len() as u64;
        let is_last = chunk.len() < CHUNK_BYTES;
        transfer.remote.write(path, how, &chunk, Mode::from_bits(if is_last { mode } else { 0o600 }))?;
        if is_last {
            return Ok(());
        }
        how = Write::Append;
    }
}

fn each_child(
    transfer: &mut Transfer,
    directory: &Source,
    mut visit: impl FnMut(&mut Transfer, &Source, &[u8]) -> Result<()>,
) -> Result<()> {
    for entry in fs::Dir::new(directory.reopen()?).step_with(|| directory.step())? {
        let entry = entry.step_with(|| directory.step())?;
        let name = entry.file_name().to_bytes();
        if matches!(name, b"." | b"..") || name == transfer.temp_name {
            continue;
        }
        let path = join(&directory.path, name);
        let child = Source::open(directory.handle.as_fd(), name, Link::Keep, path, directory.depth + 1)?;
        if transfer.admit(&child.path, child.kind, child.depth)? {
            visit(transfer, &child, name)?;
        }
    }
    Ok(())
}

impl Source {
    fn open(parent: BorrowedFd<'_>, name: &[u8], link: Link, path: Vec<u8>, depth: usize) -> Result<Self> {
        let step = || format!("read {}", shown(&path));
        let flags =
            OFlags::PATH | OFlags::CLOEXEC | if link == Link::Keep { OFlags::NOFOLLOW } else { OFlags::empty() };
        let handle = File::from(fs::openat(parent, name, flags, fs::Mode::empty()).step_with(step)?);
        let stat = handle.metadata().step_with(step)?;
        let (kind, mode) = (FileType::from_mode(stat.mode()), stat.mode() & 0o777);
        Ok(Self { handle, path, kind, mode, size: stat.size(), depth })
    }

    /// Opens for reading the very file that was looked at, whatever has taken its name since.
    fn reopen(&self) -> Result<File> {
        Ok(File::open(format!("/proc/self/fd/{}", self.handle.as_raw_fd())).step_with(|| self.step())?)
    }

    fn step(&self) -> String {
        format!("read {}", shown(&self.path))
    }
}
