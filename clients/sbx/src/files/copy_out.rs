//! Copies from a sandbox to this machine. Every name, link and mode that comes out is hostile.
//!
//! Beneath the destination, each call takes a directory's descriptor and one checked name, and follows no link.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use anyhow::{Context as _, Result, bail, ensure};
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;
use sandboxd_protocol::Encoding;
use sandboxd_protocol::error::Context as _;
use sandboxd_protocol::files::{FileInfo, FileType, name_from_wire};

use super::remote::Link;
use super::transfer::{Totals, Transfer, check_replacement, is_name, join, shown, split};

/// Something in the sandbox.
struct Source {
    path: Vec<u8>,
    info: FileInfo,
    depth: usize,
}

/// A name in a directory of this machine.
#[derive(Clone, Copy)]
struct Target<'a> {
    directory: BorrowedFd<'a>,
    name: &'a [u8],
    /// Where it will be in the end, for messages.
    path: &'a [u8],
}

pub fn copy(mut transfer: Transfer, source: &[u8], link: Link, destination: &[u8]) -> Result<Totals> {
    let name = split(source).map(|(_, name)| name);
    let source = Source { path: source.into(), info: transfer.remote.stat(source, link)?, depth: 0 };
    transfer.admit(&source.path, source.info.file_type, 0)?;
    let step = || format!("write {}", shown(destination));
    let found = find(fs::CWD, destination).step_with(step)?.map(|(kind, _)| kind);
    if found == Some(FileType::Directory) {
        let directory = open_directory(fs::CWD, destination).step_with(step)?;
        match name {
            Some(name) => {
                let path = &join(destination, name);
                place(&mut transfer, &source, Target { directory: directory.as_fd(), name, path })?;
            }
            None => each_child(&mut transfer, &source, directory.as_fd(), destination, place)?,
        }
        return Ok(transfer.totals);
    }
    ensure!(
        found != Some(FileType::Symlink),
        "{} is a symbolic link, which a sandbox may have made; remove it, or add a closing slash to follow it",
        shown(destination)
    );
    let names_it = source.info.file_type == FileType::Directory || !destination.ends_with(b"/");
    let Some((parent, name)) = split(destination).filter(|_| names_it) else {
        bail!("there is no directory {}; make it first", shown(destination));
    };
    let directory = open_directory(fs::CWD, &join(parent, b".")).step_with(step)?;
    place(&mut transfer, &source, Target { directory: directory.as_fd(), name, path: destination })?;
    Ok(transfer.totals)
}

/// Copies to a name that may be taken.
fn place(transfer: &mut Transfer, source: &Source, target: Target) -> Result<()> {
    let Target { directory, name, path } = target;
    let old = find(directory, name).step_with(|| target.step())?;
    old.map(|(old, _)| check_replacement(path, old, source.info.file_type)).transpose()?;
    if let Some((FileType::Directory, _)) = old {
        let inner = open_directory(directory, name).step_with(|| target.step())?;
        return each_child(transfer, source, inner.as_fd(), path, place);
    }
    let temp_name = &transfer.temp_name.clone()[..];
    let temp_target = Target { name: temp_name, ..target };
    let built = match (old, source.info.file_type) {
        (Some((FileType::File, mode)), FileType::File) => {
            receive(transfer, source, temp_target, Mode::RUSR | Mode::WUSR).and_then(|file| {
                Ok(fs::fchmod(&file, mode).and_then(|()| fs::fsync(&file)).step_with(|| target.step())?)
            })
        }
        _ => create(transfer, source, temp_target),
    };
    let placed =
        built.and_then(|()| Ok(fs::renameat(directory, temp_name, directory, name).step_with(|| target.step())?));
    if placed.is_err() && fs::unlinkat(directory, temp_name, AtFlags::empty()) == Err(Errno::ISDIR) {
        // The first error is the one to report. This follows no link but the one to our descriptor.
        let _ = std::fs::remove_dir_all(format!("/proc/self/fd/{}/{}", directory.as_raw_fd(), shown(temp_name)));
    }
    placed
}

/// Copies to a name that is free. The umask narrows the mode, and no set-id or sticky bit is kept.
fn create(transfer: &mut Transfer, source: &Source, target: Target) -> Result<()> {
    let Target { directory, name, path } = target;
    let mode = Mode::from_raw_mode(source.info.mode.bits() & 0o777);
    match source.info.file_type {
        FileType::Directory => {
            let made = fs::mkdirat(directory, name, mode | Mode::RWXU).and_then(|()| open_directory(directory, name));
            each_child(transfer, source, made.step_with(|| target.step())?.as_fd(), path, create)
        }
        FileType::Symlink => {
            let text = source.info.target.as_ref().with_context(|| format!("read the link {}", shown(&source.path)))?;
            let leads_to = name_from_wire(text, source.info.target_base64.as_deref())?;
            Ok(fs::symlinkat(leads_to, directory, name).step_with(|| target.step())?)
        }
        _ => receive(transfer, source, target, mode).map(drop),
    }
}

fn receive(transfer: &mut Transfer, source: &Source, target: Target, mode: Mode) -> Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(fs::openat(target.directory, target.name, flags, mode).step_with(|| target.step())?);
    let (mut offset, mut first_version) = (0, None);
    loop {
        let chunk = transfer.remote.read(&source.path, offset)?;
        let bytes = Encoding::Base64.decode("content", chunk.content)?;
        let is_same = *first_version.get_or_insert_with(|| chunk.version.clone()) == chunk.version;
        let is_stuck = chunk.truncated && bytes.is_empty();
        ensure!(is_same && !is_stuck, "{} changed while it was being copied; try again", shown(&source.path));
        file.write_all(&bytes).step_with(|| target.step())?;
        offset += bytes.len() as u64;
        if !chunk.truncated {
            transfer.totals.bytes += offset;
            return Ok(file);
        }
    }
}

fn each_child(
    transfer: &mut Transfer,
    source: &Source,
    directory: BorrowedFd<'_>,
    path: &[u8],
    visit: fn(&mut Transfer, &Source, Target) -> Result<()>,
) -> Result<()> {
    let (mut cursor, mut previous) = (None, Vec::new());
    loop {
        let listing = transfer.remote.list(&source.path, cursor)?;
        let is_empty = listing.entries.is_empty();
        for info in listing.entries {
            let name = name_from_wire(&info.name, info.name_base64.as_deref())?;
            ensure!(
                is_name(&name) && name > previous,
                "the sandbox lists `{}` in {}, which no directory can hold there",
                shown(&name),
                shown(&source.path)
            );
            let child = Source { path: join(&source.path, &name), info, depth: source.depth + 1 };
            if name != transfer.temp_name && transfer.admit(&child.path, child.info.file_type, child.depth)? {
                visit(transfer, &child, Target { directory, name: &name, path: &join(path, &name) })?;
            }
            previous = name;
        }
        cursor = listing.next;
        if cursor.is_none() || is_empty {
            return Ok(());
        }
    }
}

/// The type and the permissions of what is there.
fn find(directory: BorrowedFd<'_>, name: &[u8]) -> rustix::io::Result<Option<(FileType, Mode)>> {
    match fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        stat => stat.map(|stat| Some((FileType::from_mode(stat.st_mode), Mode::from_raw_mode(stat.st_mode & 0o777)))),
    }
}

fn open_directory(parent: BorrowedFd<'_>, name: &[u8]) -> rustix::io::Result<OwnedFd> {
    fs::openat(parent, name, OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

impl Target<'_> {
    fn step(&self) -> String {
        format!("write {}", shown(self.path))
    }
}
