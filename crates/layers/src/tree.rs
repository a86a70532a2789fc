//! A directory tree reached by descriptor, one name at a time. Never follows a link or opens a special file.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::fs::{self, AtFlags, FlockOperation, Gid, Mode, OFlags, SeekFrom, Uid};
use rustix::io::Errno;
use sandboxd_protocol::files::FileType;
use serde::{Deserialize, Serialize};

use crate::limits::MAX_ENTRIES;
use crate::path::RelPath;

/// Seconds and nanoseconds.
pub type Time = (i64, i64);

/// What `lstat` says of one name.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    #[serde(rename = "type")]
    pub kind: FileType,
    /// Without the set-id bits, which are never compared or copied.
    pub mode: u32,
    pub size: u64,
    pub inode: u64,
    pub links: u64,
    pub owner: (u32, u32),
    pub modified: Time,
    pub changed: Time,
    #[serde(skip)]
    pub whiteout: bool,
    /// Whether it is a directory with the set-group-id bit.
    #[serde(skip)]
    pub set_gid: bool,
}

impl Node {
    pub fn of(file: &File) -> io::Result<Self> {
        Ok(fs::fstat(file)?.into())
    }

    pub fn at(parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<Option<Self>> {
        match fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            stat => Ok(Some(stat?.into())),
        }
    }

    pub fn is_dir(&self) -> bool {
        self.kind == FileType::Directory
    }

    pub fn is_special(&self) -> bool {
        matches!(self.kind, FileType::Fifo | FileType::Socket | FileType::Device)
    }

    /// Whether it is the same file with the same content, though it may have been renamed or linked.
    pub fn is_still(&self, earlier: &Self) -> bool {
        (self.kind, self.inode, self.mode) == (earlier.kind, earlier.inode, earlier.mode)
            && (self.is_dir() || (self.size, self.modified) == (earlier.size, earlier.modified))
    }
}

impl From<fs::Stat> for Node {
    // The types of these fields depend on the architecture.
    #[allow(clippy::unnecessary_cast)]
    fn from(stat: fs::Stat) -> Self {
        let kind = fs::FileType::from_raw_mode(stat.st_mode);
        Self {
            kind: FileType::from_mode(stat.st_mode),
            mode: stat.st_mode & if kind.is_dir() { 0o1777 } else { 0o777 },
            size: stat.st_size as u64,
            inode: stat.st_ino,
            links: stat.st_nlink as u64,
            owner: (stat.st_uid, stat.st_gid),
            modified: (stat.st_mtime, stat.st_mtime_nsec as i64),
            changed: (stat.st_ctime, stat.st_ctime_nsec as i64),
            whiteout: kind.is_char_device() && stat.st_rdev == 0,
            set_gid: kind.is_dir() && stat.st_mode & 0o2000 != 0,
        }
    }
}

/// What to do about files that we own but whose mode denies us access.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Nothing: the tree must not change.
    AsIs,
    /// Add the owner's read permission while the file is open, and then restore the mode.
    Read,
    /// As `Read`, and add the owner's write permission to directories.
    Write,
}

/// A `flock` on a directory of trees that several copies read. Each reader shares it, and takes it alone before it adds a
/// permission. So no reader sees a mode that another has changed for a moment, or puts that one back.
#[derive(Clone)]
pub struct Shared {
    directory: Arc<OwnedFd>,
    /// How many modes this reader has changed.
    changed: Arc<AtomicUsize>,
}

impl Shared {
    pub fn lock(directory: OwnedFd) -> io::Result<Self> {
        let shared = Self { directory: Arc::new(directory), changed: Arc::default() };
        shared.take(FlockOperation::LockShared).map(|()| shared)
    }

    /// The kernel drops the lock that we have before it waits, so two who both want it alone do not deadlock.
    fn take(&self, how: FlockOperation) -> io::Result<()> {
        Ok(rustix::io::retry_on_intr(|| fs::flock(&self.directory, how))?)
    }

    /// The tree `name` in the directory.
    pub fn open(&self, name: &str) -> io::Result<Tree> {
        Tree::new(self.directory.as_fd(), name, Access::Read, Some(self.clone()))
    }
}

/// Keeps the directories of the last path open, so that visiting paths in order is cheap.
pub struct Tree {
    top: Handle,
    open: Vec<(Vec<u8>, Handle)>,
    access: Access,
    shared: Option<Shared>,
}

impl Tree {
    /// The tree at `name` in `parent`; with `.`, at `parent` itself.
    pub fn open(parent: impl AsFd, name: &str, access: Access) -> io::Result<Self> {
        Self::new(parent.as_fd(), name, access, None)
    }

    fn new(parent: BorrowedFd<'_>, name: &str, access: Access, shared: Option<Shared>) -> io::Result<Self> {
        let top = Handle::directory(parent, name.as_bytes(), access, shared.as_ref())?.ok_or(Errno::NOENT)?;
        Ok(Self { top, open: Vec::new(), access, shared })
    }

    /// How many directories are open beneath the top.
    pub fn depth(&self) -> usize {
        self.open.len()
    }

    pub fn close(&mut self) {
        self.open.clear();
    }

    /// An `O_PATH` descriptor, or `None` if the path is not a directory reached through directories.
    pub fn find(&mut self, path: &RelPath) -> io::Result<Option<BorrowedFd<'_>>> {
        let shared = self.open.iter().zip(path.names()).take_while(|((open, _), name)| open == name).count();
        self.open.truncate(shared);
        for name in path.names().skip(shared) {
            let Some(next) = Handle::directory(self.deepest(), name, self.access, self.shared.as_ref())? else {
                return Ok(None);
            };
            self.open.push((name.into(), next));
        }
        Ok(Some(self.deepest()))
    }

    /// The directory that holds `path`.
    pub fn parent(&mut self, path: &RelPath) -> io::Result<BorrowedFd<'_>> {
        Ok(self.find(&path.parent())?.ok_or(Errno::NOENT)?)
    }

    pub fn node(&mut self, path: &RelPath) -> io::Result<Option<Node>> {
        if path.is_top() {
            return Node::of(&self.top.file).map(Some);
        }
        let Some(parent) = self.find(&path.parent())? else { return Ok(None) };
        Node::at(parent, path.name())
    }

    /// The names in a directory, or one more than `MAX_ENTRIES` of them.
    pub fn names(&mut self, path: &RelPath) -> io::Result<Vec<Vec<u8>>> {
        self.some_names(path, MAX_ENTRIES + 1)
    }

    pub fn some_names(&mut self, path: &RelPath, limit: usize) -> io::Result<Vec<Vec<u8>>> {
        self.find(path)?.map_or(Ok(Vec::new()), |directory| names(directory, limit))
    }

    /// Opens a regular file or directory for reading. Any permission that was added lasts until the [`Handle`] is
    /// dropped.
    pub fn open_readable(&mut self, path: &RelPath) -> io::Result<(Handle, File)> {
        let access = self.access;
        let file = locate(self.parent(path)?, path.name(), OFlags::empty())?.ok_or(Errno::NOENT)?;
        if !matches!(Node::of(&file)?.kind, FileType::File | FileType::Directory) {
            return Err(Errno::STALE.into());
        }
        let handle = Handle::new(file, if access == Access::AsIs { 0 } else { 0o400 }, self.shared.as_ref())?;
        let opened = File::open(by_descriptor(&handle.file))?;
        Ok((handle, opened))
    }

    pub fn file(&mut self, path: &RelPath) -> io::Result<File> {
        Ok(self.open_readable(path)?.1)
    }

    pub fn target(&mut self, path: &RelPath) -> io::Result<Vec<u8>> {
        Ok(fs::readlinkat(self.parent(path)?, path.name(), Vec::new())?.into_bytes())
    }

    /// A link's target, or a file's content up to the size in `node`.
    pub fn content(&mut self, path: &RelPath, node: &Node) -> io::Result<Vec<u8>> {
        if node.kind == FileType::Symlink {
            return self.target(path);
        }
        let mut content = Vec::new();
        self.file(path)?.take(node.size).read_to_end(&mut content)?;
        Ok(content)
    }

    /// Sets a directory's mode. It keeps a set-group-id bit that it has, which grants nothing.
    /// Root changes it only if it is still `owner`'s.
    pub fn set_directory_mode(&mut self, path: &RelPath, mode: u32, owner: Option<u32>) -> io::Result<()> {
        let directory = locate(self.parent(path)?, path.name(), OFlags::DIRECTORY)?.ok_or(Errno::NOENT)?;
        let found = directory.metadata()?;
        if found.mode() & 0o1777 == mode {
            Ok(())
        } else if rustix::process::geteuid().is_root() && owner.is_some_and(|owner| found.uid() != owner) {
            // Another user's directory has been put in its place.
            Err(Errno::STALE.into())
        } else {
            chmod(&directory, mode | found.mode() & 0o2000)
        }
    }

    fn deepest(&self) -> BorrowedFd<'_> {
        self.open.last().map_or(&self.top, |(_, handle)| handle).file.as_fd()
    }
}

/// An `O_PATH` descriptor, and the mode to put back when it closes.
pub struct Handle {
    file: File,
    restore: Option<u32>,
    /// Held until the mode is back.
    shared: Option<Shared>,
}

impl Handle {
    fn directory(
        parent: BorrowedFd<'_>,
        name: &[u8],
        access: Access,
        shared: Option<&Shared>,
    ) -> io::Result<Option<Self>> {
        let needed = match access {
            Access::AsIs => 0,
            Access::Read => 0o500,
            Access::Write => 0o700,
        };
        locate(parent, name, OFlags::DIRECTORY)?.map(|file| Self::new(file, needed, shared)).transpose()
    }

    fn new(file: File, needed: u32, shared: Option<&Shared>) -> io::Result<Self> {
        let stat = file.metadata()?;
        let lacks_access = stat.mode() & needed != needed
            && stat.uid() == rustix::process::geteuid().as_raw()
            && !rustix::thread::capabilities(None)?.effective.contains(rustix::thread::CapabilitySet::DAC_OVERRIDE);
        if lacks_access {
            shared.iter().try_for_each(|shared| shared.take(FlockOperation::LockExclusive))?;
            chmod(&file, stat.mode() | needed)?;
            shared.iter().for_each(|shared| _ = shared.changed.fetch_add(1, Ordering::Relaxed));
        }
        Ok(Self { file, restore: lacks_access.then_some(stat.mode()), shared: shared.cloned() })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Some(mode) = self.restore {
            // We own the file and changed its mode a moment ago; were this to fail, only we would gain rights.
            let _ = chmod(&self.file, mode);
            if let Some(shared) = self.shared.as_ref().filter(|it| it.changed.fetch_sub(1, Ordering::Relaxed) == 1) {
                // Otherwise the other readers wait until this one is done.
                let _ = shared.take(FlockOperation::LockShared);
            }
        }
    }
}

/// Opens a directory so that it can be read, locked and synced.
pub fn open_directory(parent: impl AsFd, name: impl rustix::path::Arg) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(fs::openat(parent, name, flags, Mode::empty())?)
}

/// Makes a file that only we can read.
pub fn create(parent: impl AsFd, name: impl rustix::path::Arg) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(fs::openat(parent, name, flags, Mode::from_raw_mode(0o600))?.into())
}

pub fn exists(parent: impl AsFd, name: &str) -> io::Result<bool> {
    Ok(Node::at(parent.as_fd(), name.as_bytes())?.is_some())
}

/// Whether a file was removed or replaced after it was listed.
pub fn is_gone(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle)
}

/// Sets the owner of a file that we made. Only root can; anyone else sets the group if they are in it.
pub fn set_owner(parent: BorrowedFd<'_>, name: &[u8], (user, group): (u32, u32)) -> io::Result<()> {
    let made = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
    if (made.st_uid, made.st_gid) == (user, group) {
        return Ok(());
    }
    let user = rustix::process::geteuid().is_root().then(|| Uid::from_raw(user));
    match fs::chownat(parent, name, user, Some(Gid::from_raw(group)), AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::PERM | Errno::INVAL) if user.is_none() => Ok(()),
        given => Ok(given?),
    }
}

pub fn names(directory: impl AsFd, limit: usize) -> io::Result<Vec<Vec<u8>>> {
    fs::Dir::new(open_directory(directory, ".")?)?
        .map(|entry| Ok(entry?.file_name().to_bytes().to_vec()))
        .filter(|name| !matches!(name.as_deref(), Ok(b"." | b"..")))
        .take(limit)
        .collect()
}

/// Copies a file and leaves its holes as holes, so that a huge empty one costs nothing.
pub fn copy(mut from: &File, mut to: &File) -> io::Result<()> {
    let stat = from.metadata()?;
    let (size, mut offset) = (stat.len(), 0);
    // Most files have no holes, and take one call. The loop does what that leaves, and says why if it cannot.
    if stat.blocks().saturating_mul(512) >= size {
        let _ = fs::copy_file_range(from, Some(&mut offset), to, Some(&mut 0), size as usize);
        if offset == size {
            return Ok(());
        }
    }
    while offset < size {
        let start = match fs::seek(from, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        offset = fs::seek(from, SeekFrom::Hole(start))?;
        from.seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut from.take(offset - start), &mut to)?;
    }
    to.set_len(size)
}

/// Removes a tree of any depth and any modes, with a few descriptors. It is no error if there is none.
///
/// Nothing is descended into twice: what cannot be removed at once is moved up to the top, to wait for its turn.
pub fn remove_all(parent: impl AsFd, name: &str) -> io::Result<()> {
    const BATCH: usize = 4096;
    let Some(top) = remove_or_open(parent.as_fd(), name.as_bytes())? else { return Ok(()) };
    let mut moved = 0u64;
    while let waiting @ [_, ..] = &names(&top, BATCH)?[..] {
        for name in waiting {
            while let Some(directory) = remove_or_open(top.as_fd(), name)? {
                for child in names(&directory, BATCH)? {
                    if remove_or_open(directory.as_fd(), &child)?.is_some() {
                        while exists(&top, &moved.to_string())? {
                            moved += 1;
                        }
                        fs::renameat(&directory, child, &top, moved.to_string())?;
                        moved += 1;
                    }
                }
            }
        }
    }
    Ok(fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

/// Removes a name, unless it is a directory with something in it: that is opened, with every right to it.
fn remove_or_open(parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<Option<File>> {
    let removed = match fs::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => fs::unlinkat(parent, name, AtFlags::REMOVEDIR),
        removed => removed,
    };
    match removed {
        Ok(()) | Err(Errno::NOENT) => Ok(None),
        Err(Errno::NOTEMPTY | Errno::EXIST) => {
            let directory = locate(parent, name, OFlags::DIRECTORY)?.ok_or(Errno::STALE)?;
            if directory.metadata()?.mode() & 0o700 != 0o700 {
                chmod(&directory, 0o700)?;
            }
            Ok(Some(directory))
        }
        Err(errno) => Err(errno.into()),
    }
}

fn locate(parent: BorrowedFd<'_>, name: &[u8], flags: OFlags) -> io::Result<Option<File>> {
    match fs::openat(parent, name, flags | OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
        Ok(file) => Ok(Some(file.into())),
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

fn chmod(file: &File, mode: u32) -> io::Result<()> {
    Ok(fs::chmod(by_descriptor(file), Mode::from_raw_mode(mode))?)
}

/// Reaches the very file that an `O_PATH` descriptor holds, whatever has happened to its name.
fn by_descriptor(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
