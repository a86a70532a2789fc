//! Puts the sources that [`crate::select`] has written in their place in the helper's root, as `COPY` and `ADD` do.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, CWD, FileType, Mode};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, ErrorKind, Result};

use super::blob::Blob;
use super::budget::Budget;
use super::errors::unreadable;
use super::paths::{self, Directory, Missing, Parents};
use super::tar_reader::{BLOCK, Entry, Kind, is_header};
use super::unpack::Layer;
use super::{accounts, walk};
use crate::limits;
use crate::messages::{Extent, Manner, Place, Placed, Position, Scaffolding, Unpack};

const STEP: &str = "make the destination";

pub fn place(file: &File, request: &Place) -> Result<Placed> {
    let length = fs::fstat(file).step("read the files")?.st_size.cast_unsigned();
    let mut copier = Copier {
        request,
        destination: paths::normalize(request.placement.destination.as_bytes())?,
        owner: request.placement.chown.as_deref().map(accounts::find_owner).transpose()?,
        made: Scaffolding::default(),
        has_written_file: false,
    };
    let (mut sources, mut top) = (copier.open(file, Extent { offset: 0, length })?, Vec::new());
    while let Some(mut entry) = sources.tar.next_entry()? {
        let (name, below) = split_source(&entry.path);
        let (name, below) = (name.to_vec(), below.to_vec());
        if let Kind::HardLink(target) = &mut entry.kind {
            *target = split_source(target).1.to_vec();
        }
        if !below.is_empty() {
            copier.put_beneath(&mut sources, &top, &below, entry)?;
            continue;
        }
        sources.leave_parent()?;
        let content = Extent { offset: sources.tar.position, length: sources.tar.content_left() };
        let blame = |error| paths::blame(&name, error);
        match entry.kind {
            Kind::Directory => top = copier.begin_directory(&mut sources, &entry)?,
            Kind::File if request.manner == Manner::Unpack && is_archive(file, content).map_err(blame)? => {
                let unpacked = copier.open(file, content).and_then(|archive| copier.unpack(archive, &mut sources));
                unpacked.map_err(blame)?;
            }
            _ => {
                let path = copier.place_of_file(&mut sources, &name)?;
                copier.put_beneath(&mut sources, b"", &path, entry)?;
                copier.made.trees = vec![path];
            }
        }
    }
    sources.leave_parent().map(|()| Placed { losses: sources.attributes.losses, made: copier.made })
}

struct Copier<'a> {
    request: &'a Place,
    destination: Vec<u8>,
    owner: Option<(u64, u64)>,
    made: Scaffolding,
    /// Whether a source has been written to the destination itself, and not into it.
    has_written_file: bool,
}

impl Copier<'_> {
    fn open<'f>(&self, file: &'f File, extent: Extent) -> Result<Layer<'f>> {
        let Place { owners, room, .. } = *self.request;
        let allowance = extent.length.saturating_mul(limits::EXPANSION).saturating_add(limits::FREE_BYTES);
        let (extent, position) = (Some(extent), Position::Bottom);
        let limits = Unpack { extent, digest: None, diff_id: None, position, owners, room, allowance };
        Layer::new(Blob { file: file.as_fd(), extent }, &limits)
    }

    /// Returns the path that the directory's content goes to.
    fn begin_directory(&mut self, sources: &mut Layer<'_>, entry: &Entry) -> Result<Vec<u8>> {
        let Directory { fd, path } = self.make_directories(sources, &self.destination.clone())?;
        if self.request.manner == Manner::Replace {
            let names = crate::pack::sorted_names(&fd).step(STEP)?;
            names.iter().try_for_each(|name| walk::remove(&fd, name)).step(STEP)?;
            sources.attributes.set_on_directory(&fd, entry).step(STEP)?;
        }
        self.made.trees = vec![path.clone()];
        Ok(path)
    }

    fn unpack(&mut self, mut archive: Layer<'_>, sources: &mut Layer<'_>) -> Result<()> {
        let top = self.make_directories(sources, &self.destination.clone())?.path;
        archive.attributes.losses = sources.attributes.losses;
        while let Some(entry) = archive.tar.next_entry()? {
            let below = paths::normalize(&entry.path).map_err(|error| paths::blame(&entry.path, error))?;
            if !below.is_empty() {
                self.put_beneath(&mut archive, &top, &below, entry)?;
            }
        }
        sources.attributes.losses = archive.attributes.losses;
        // Only the end of a compressed stream shows whether it is whole.
        std::io::copy(&mut archive.tar.input, &mut std::io::sink()).map_err(unreadable)?;
        archive.leave_parent()
    }

    /// Where a source goes that is no directory. As in BuildKit, a link at the destination is followed.
    fn place_of_file(&mut self, sources: &mut Layer<'_>, name: &[u8]) -> Result<Vec<u8>> {
        let mut path = self.destination.clone();
        if self.request.placement.is_directory || kind_at(&path, AtFlags::empty()) == Some(FileType::Directory) {
            return Ok(paths::join(&self.make_directories(sources, &path)?.path, name));
        }
        if std::mem::replace(&mut self.has_written_file, true) {
            return Err(Error::invalid("several files need a directory as their destination; end it with a slash"));
        }
        for _ in 0..limits::LINKS_IN_A_PATH {
            let (directory, name) = paths::split(&path);
            let dir = self.make_directories(sources, directory)?;
            path = match fs::readlinkat(&dir.fd, name, Vec::new()).map(|target| target.into_bytes()) {
                Ok(target) if target.starts_with(b"/") => target,
                Ok(target) => paths::join(&dir.path, &target),
                Err(_) => return Ok(paths::join(&dir.path, name)),
            };
        }
        Err(Error::io(STEP, rustix::io::Errno::LOOP))
    }

    /// As `mkdir -p`. Those that it makes get the owner of `--chown`.
    fn make_directories(&mut self, sources: &mut Layer<'_>, path: &[u8]) -> Result<Directory> {
        let mut dir = open(b"", &mut sources.budget)?;
        for name in paths::components(path) {
            let next = paths::join(&dir.path, name);
            if kind_at(&next, AtFlags::SYMLINK_NOFOLLOW).is_none() {
                fs::mkdirat(&dir.fd, name, Mode::from(0o755)).step(STEP)?;
                if let Some((uid, gid)) = self.owner.map(|owner| sources.attributes.owner(owner)) {
                    fs::chownat(&dir.fd, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW).step(STEP)?;
                }
                self.made.directories.push(next.clone());
            }
            dir = open(&next, &mut sources.budget)?;
        }
        Ok(dir)
    }

    /// The target of a hard link is from `top` too.
    fn put_beneath(&self, tar: &mut Layer<'_>, top: &[u8], below: &[u8], mut entry: Entry) -> Result<()> {
        let (path, is_directory) = (paths::join(top, below), matches!(entry.kind, Kind::Directory));
        let blame = |error| paths::blame(&[b"/", &path[..]].concat(), error);
        match kind_at(&path, AtFlags::SYMLINK_NOFOLLOW) {
            // Such as `/lib`. What is in the directory goes where the link leads.
            Some(FileType::Symlink)
                if is_directory && kind_at(&path, AtFlags::empty()) == Some(FileType::Directory) =>
            {
                return Ok(());
            }
            Some(FileType::Directory) if !is_directory => {
                return Err(blame(Error::conflict("it is a directory, which a file cannot replace; remove it first")));
            }
            _ => {}
        }
        if let Kind::HardLink(target) = &mut entry.kind {
            *target = paths::join(top, target);
        }
        entry.owner = self.owner.unwrap_or(entry.owner);
        entry.mode = self.request.placement.chmod.as_ref().map_or(entry.mode, |it| it.apply(entry.mode, is_directory));
        tar.put(&path, &entry).map_err(blame)
    }
}

/// The `NAME` and the `BELOW` of `NUMBER/NAME[/BELOW]`.
fn split_source(path: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = path.splitn(3, |byte| *byte == b'/').skip(1);
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

/// By its content and not by its name, as for Docker.
fn is_archive(file: &File, extent: Extent) -> Result<bool> {
    let (tar, mut block) =
        (Blob { file: file.as_fd(), extent: Some(extent) }.decompress(u64::MAX), [0; BLOCK as usize]);
    match tar.and_then(|mut tar| tar.read_exact(&mut block).map_err(unreadable)) {
        // Docker would have unpacked it.
        Err(error) if error.kind == ErrorKind::LimitExceeded => Err(error),
        read => Ok(read.is_ok() && is_header(&block)),
    }
}

fn kind_at(path: &[u8], flags: AtFlags) -> Option<FileType> {
    fs::statat(CWD, [b"/", path].concat(), flags).ok().map(|stat| FileType::from_raw_mode(stat.st_mode))
}

fn open(path: &[u8], budget: &mut Budget) -> Result<Directory> {
    // `resolve` keeps a path that has no link as it is, with any `..` that a link's target has put in it.
    let path = if paths::split(path).1 == b".." { paths::split(paths::split(path).0).0 } else { path };
    paths::resolve(path, Parents::Require, budget)?.map_err(Missing::into_error)
}
