//! Copies a tree that commands wrote, or merges several layers into one, as overlayfs reads them with `userxattr`.
//!
//! A source may be changing, so each name is opened from its directory, through no link and no mount. Nobody else
//! changes the target meanwhile. What the target has already is left as it is, so a copy can be taken up again with more
//! rights. Sockets are left out.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;
use sandboxd_protocol::{Error, Result, text};
use serde::{Deserialize, Serialize};

use crate::attributes::{self, OPAQUE, ORIGIN, Xattrs};
use crate::limits::{DEPTH, LINK_PATH_BYTES, LINK_PATHS_BYTES};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Job {
    /// The top one first. One that is missing counts as empty.
    pub sources: Vec<Place>,
    /// It is made if it is missing.
    pub target: Place,
    pub files: Files,
    /// The uid and gid of all that is made. By default, those of its source.
    pub owner: Option<(u32, u32)>,
    /// A name at the top that is left out.
    pub skipped: Option<String>,
    /// The path of the top in a sandbox, for messages.
    pub shown_as: String,
}

/// A directory: the number of one of the trees that come with a job, and a path beneath it.
pub type Place = (usize, String);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Files {
    /// By hard links. Neither the sources nor the target will ever change.
    Linked,
    /// By copies, but for a file that this layer has at the same path, with the same content and attributes.
    Copied { earlier: Option<Place> },
}

pub fn run(trees: &[BorrowedFd<'_>], jobs: &[Job]) -> Result<()> {
    for job in jobs {
        let mut path = Vec::new();
        copy(trees, job, &mut path).map_err(|cause| {
            let shown = format!("{}/{}", job.shown_as, text::shorten(&text::escape(path.join(&b'/')), 200));
            match cause.kind() {
                io::ErrorKind::Other => Error::limit(format!("{shown} {cause}; remove it")),
                _ => Error::io(format!("copy {shown}"), cause),
            }
        })?;
    }
    Ok(())
}

/// After a failure, `path` has the names that lead to its place. An error of the kind `Other` is a limit.
fn copy(trees: &[BorrowedFd<'_>], job: &Job, path: &mut Vec<Vec<u8>>) -> io::Result<()> {
    let tree = |index: usize| trees.get(index).copied().ok_or(Errno::BADF);
    let open = |(index, path): &Place| directory(tree(*index)?, path.as_bytes());
    let sources = job.sources.iter().filter_map(|place| open(place).transpose()).collect::<io::Result<Vec<_>>>()?;
    let earlier = if let Files::Copied { earlier: Some(place) } = &job.files { open(place)? } else { None };
    if sources.is_empty() {
        return Ok(());
    }
    let top = make_directory(tree(job.target.0)?, job.target.1.as_bytes())?.ok_or(Errno::NOTDIR)?;
    let mut copier =
        Copier { job, top: top.as_fd(), path, linked: HashMap::new(), linked_bytes: 0, reused: HashSet::new() };
    copier.fill(&sources, earlier.as_ref(), top.as_fd())
}

struct Copier<'a> {
    job: &'a Job,
    top: BorrowedFd<'a>,
    path: &'a mut Vec<Vec<u8>>,
    /// Where each file with several names was copied to, by its inode.
    linked: HashMap<u64, Vec<u8>>,
    linked_bytes: usize,
    /// The inodes of the earlier layer's that stand for a file already. Two files must not become one.
    reused: HashSet<u64>,
}

impl Copier<'_> {
    /// `sources` are the directories that show at one path.
    fn fill(&mut self, sources: &[OwnedFd], earlier: Option<&OwnedFd>, target: BorrowedFd<'_>) -> io::Result<()> {
        let (top, mut names) = (self.owned(fs::fstat(&sources[0])?), BTreeSet::new());
        // The owner is set first: a store helper may finish this copy, and cannot write in a directory of root's.
        attributes::set_owner(target, &top)?;
        for source in sources {
            names.extend(sandboxd_layers::names(source, usize::MAX)?);
        }
        if let Some(skipped) = self.job.skipped.as_ref().filter(|_| self.path.is_empty()) {
            names.remove(skipped.as_bytes());
        }
        for name in names {
            self.path.push(name.clone());
            if self.path.len() > DEPTH {
                return Err(io::Error::other(format!("is more than {DEPTH} directories deep")));
            }
            self.add(sources, earlier, target, &name)?;
            self.path.pop();
        }
        attributes::set(target, &top, &attributes::xattrs(&sources[0])?)
    }

    fn add(
        &mut self,
        sources: &[OwnedFd],
        earlier: Option<&OwnedFd>,
        target: BorrowedFd<'_>,
        name: &[u8],
    ) -> io::Result<()> {
        let mut found =
            sources.iter().filter_map(|source| Some(stat(source, name).transpose()?.map(|it| (source, it))));
        let Some((source, stat)) = found.next().transpose()? else { return Ok(()) };
        let made = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => {
                let beneath = found.map(|found| Ok(found?.0));
                return self.add_directory([Ok(source)].into_iter().chain(beneath), earlier, target, name);
            }
            _ if let Some(there) = self::stat(target, name)? => {
                let key = |it: &Stat| (it.st_mode, it.st_size, it.st_mtime, it.st_mtime_nsec);
                let was_copied = matches!(self.job.files, Files::Copied { .. }) && key(&there) == key(&stat);
                return if was_copied && stat.st_nlink > 1 { self.remember(stat.st_ino) } else { Ok(()) };
            }
            FileType::CharacterDevice if stat.st_rdev == 0 => attributes::set_xattr(target, ORIGIN.as_bytes(), b"")
                .and_then(|()| Ok(fs::mknodat(target, name, FileType::CharacterDevice, Mode::empty(), 0)?)),
            FileType::RegularFile => self.add_file(source, earlier, target, name),
            FileType::Symlink => fs::readlinkat(source, name, Vec::new())
                .and_then(|content| fs::symlinkat(content, target, name))
                .map_err(io::Error::from)
                .and_then(|()| attributes::set_by_name(target, name, &self.owned(stat))),
            FileType::Fifo => fs::mknodat(target, name, FileType::Fifo, Mode::empty(), 0)
                .map_err(io::Error::from)
                .and_then(|()| attributes::set_by_name(target, name, &self.owned(stat))),
            _ => Ok(()),
        };
        match made {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            // What is left must be whole.
            made => made.inspect_err(|_| _ = fs::unlinkat(target, name, AtFlags::empty())),
        }
    }

    /// `parents` are the sources that have the name.
    fn add_directory<'p>(
        &mut self,
        parents: impl Iterator<Item = io::Result<&'p OwnedFd>>,
        earlier: Option<&OwnedFd>,
        target: BorrowedFd<'_>,
        name: &[u8],
    ) -> io::Result<()> {
        let (mut sources, mut is_opaque) = (Vec::new(), false);
        for parent in parents {
            // Anything else in its place hides what is beneath too.
            let source = directory(parent?, name)?;
            is_opaque = source.as_ref().map_or(Ok(true), attributes::is_opaque)?;
            sources.extend(source);
            if is_opaque {
                break;
            }
        }
        if sources.is_empty() {
            return Ok(());
        }
        let Some(target) = make_directory(target, name)? else { return Ok(()) };
        if is_opaque {
            attributes::set_xattr(&target, OPAQUE.as_bytes(), b"y")?;
        }
        let earlier = earlier.and_then(|earlier| directory(earlier, name).ok()?);
        self.fill(&sources, earlier.as_ref(), target.as_fd())
    }

    fn add_file(
        &mut self,
        source: &OwnedFd,
        earlier: Option<&OwnedFd>,
        target: BorrowedFd<'_>,
        name: &[u8],
    ) -> io::Result<()> {
        // A file can have only so many names, so where a link fails, a copy follows.
        let link = |from: BorrowedFd<'_>, path: &[u8]| match fs::linkat(from, path, target, name, AtFlags::empty()) {
            Err(Errno::MLINK) => Ok(false),
            linked => linked.map(|()| true),
        };
        if matches!(self.job.files, Files::Linked) && link(source.as_fd(), name)? {
            return Ok(());
        }
        let Some((file, stat)) = open_file(source, name)? else { return Ok(()) };
        if let Some(first) = self.linked.get(&stat.st_ino)
            && link(self.top, first)?
        {
            return Ok(());
        }
        if stat.st_nlink > 1 {
            self.remember(stat.st_ino)?;
        }
        let (stat, xattrs) = (self.owned(stat), attributes::xattrs(&file)?);
        let same = earlier.filter(|earlier| {
            let is_new = |inode| self.reused.insert(inode);
            same_file(earlier, name, (&file, &stat, &xattrs)).ok().flatten().is_some_and(is_new)
        });
        if !same.map_or(Ok(false), |earlier| link(earlier.as_fd(), name))? {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let copy = File::from(fs::openat(target, name, flags, Mode::RUSR | Mode::WUSR)?);
            sandboxd_layers::copy_file(&file, &copy)?;
            attributes::set(copy.as_fd(), &stat, &xattrs)?;
        }
        Ok(())
    }

    /// Notes that the further names of a file are links to the current path.
    fn remember(&mut self, inode: u64) -> io::Result<()> {
        let path = self.path.join(&b'/');
        self.linked_bytes += path.len();
        if path.len() > LINK_PATH_BYTES || self.linked_bytes > LINK_PATHS_BYTES {
            return Err(io::Error::other("is a hard link, and the paths of those are too long"));
        }
        self.linked.insert(inode, path);
        Ok(())
    }

    fn owned(&self, mut stat: Stat) -> Stat {
        (stat.st_uid, stat.st_gid) = self.job.owner.unwrap_or((stat.st_uid, stat.st_gid));
        stat
    }
}

/// The inode of the file `name` in `parent`, if that is the same as `file` in all that a copy keeps.
///
/// No time says whether a file has changed: a write through a memory map need not move any.
fn same_file(parent: &OwnedFd, name: &[u8], (file, stat, xattrs): (&File, &Stat, &Xattrs)) -> io::Result<Option<u64>> {
    let Some((other, theirs)) = open_file(parent, name)? else { return Ok(None) };
    let key = |it: &Stat| (it.st_size, it.st_mode, it.st_uid, it.st_gid, it.st_mtime, it.st_mtime_nsec);
    let is_same = key(stat) == key(&theirs)
        && attributes::xattrs(&other)? == *xattrs
        && sandboxd_layers::same_content(file, &other)?;
    Ok(is_same.then_some(theirs.st_ino))
}

fn stat(parent: impl AsFd, name: &[u8]) -> io::Result<Option<Stat>> {
    match fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        stat => Ok(Some(stat?)),
    }
}

/// `None` if it is missing or of another type.
fn open(parent: impl AsFd, path: &[u8], flags: OFlags) -> io::Result<Option<OwnedFd>> {
    let how = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    match fs::openat2(parent, path, flags | OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty(), how) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NXIO) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}

pub(crate) fn directory(parent: impl AsFd, path: &[u8]) -> io::Result<Option<OwnedFd>> {
    open(parent, path, OFlags::DIRECTORY)
}

fn open_file(parent: &OwnedFd, name: &[u8]) -> io::Result<Option<(File, Stat)>> {
    let Some(file) = open(parent, name, OFlags::NONBLOCK | OFlags::NOCTTY)? else { return Ok(None) };
    let stat = fs::fstat(&file)?;
    Ok(FileType::from_raw_mode(stat.st_mode).is_file().then(|| (file.into(), stat)))
}

/// `None` if something else has the name.
fn make_directory(parent: BorrowedFd<'_>, path: &[u8]) -> io::Result<Option<OwnedFd>> {
    match fs::mkdirat(parent, path, Mode::RWXU) {
        Ok(()) | Err(Errno::EXIST) => directory(parent, path),
        Err(errno) => Err(errno.into()),
    }
}
