//! A sandbox's copy of one repository's configuration, and keeping the two files in step.
//!
//! In the sandbox a link is mounted over the host's file. Git follows it, and changes the copy.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;
use sandbox_core::launcher::Redirect;
use sandbox_core::plan::{InsidePath, RUN_SOURCE};
use sandbox_core::sys;
use sandboxd_protocol::text;
use sandboxd_settings::repository::{Base, Merged, Unusable};

use crate::host_files;
use crate::limits;
use crate::paths::{self, FileId, file_id};
use crate::view::{GrantKind, View};

/// The directory in a sandbox's `/run` that has the copies.
pub(crate) const CONFIG_COPIES: &str = "git-config";

const CONFIG: &str = "config";
const LOCK: &str = "config.lock";

/// How often a lock that git holds is tried.
const RETRY: Duration = Duration::from_millis(5);

#[derive(Debug, Clone)]
pub struct ConfigCopy {
    at: InsidePath,
    /// Where the copy is in the sandbox.
    pub(crate) target: InsidePath,
    /// Its directory, from the top of the scratch tmpfs.
    dir: String,
    /// What both files held at the start.
    first: Arc<[u8]>,
    base: Arc<Base>,
    /// The host's file that the link was last mounted over.
    covered: Option<FileId>,
    /// Whether commands have had a moment in which they could reach the host's file.
    was_uncovered: bool,
    /// The host's file as it was when it was last searched for their changes.
    searched: Arc<Base>,
    first_write: Option<Instant>,
    /// How often the host's file has been written since then.
    writes: u64,
    /// The keys that stay in the sandbox, and those of them that have been named.
    held: BTreeSet<String>,
    named: BTreeSet<String>,
    /// The keys that a command may have changed on the host.
    suspect: BTreeSet<String>,
}

/// The host has replaced its file, which took the link off it.
pub struct Uncovered {
    file: Option<FileId>,
    pub redirect: Redirect,
}

/// Git's lock on the configuration in a directory.
struct Lock<'a> {
    dir: BorrowedFd<'a>,
    file: File,
}

impl ConfigCopy {
    /// Also returns the content to start with. `None` unless `host` is a regular file that parses.
    pub(crate) fn new(host: &Path, number: usize) -> Option<(Self, Vec<u8>)> {
        let covered = Some(file_id(host, ResolveFlags::NO_SYMLINKS).ok()?);
        let content = paths::read_without_links(host, limits::GIT_CONFIG_BYTES).ok()?;
        let target = InsidePath::new(Path::new(&format!("/run/{CONFIG_COPIES}/{number}/{CONFIG}"))).ok()?;
        let (at, dir) = (InsidePath::new(host).ok()?, format!("{RUN_SOURCE}/{CONFIG_COPIES}/{number}"));
        let (base, (held, named, suspect)) = (Arc::new(Base::new(&content).ok()?), Default::default());
        let (searched, first) = (base.clone(), content.as_slice().into());
        Some((
            Self {
                at,
                target,
                dir,
                searched,
                first,
                first_write: None,
                writes: 0,
                base,
                covered,
                was_uncovered: false,
                held,
                named,
                suspect,
            },
            content,
        ))
    }

    pub(crate) fn base(&self) -> &Base {
        &self.base
    }

    pub fn uncovered(&self) -> Option<Uncovered> {
        let file = file_id(self.host(), ResolveFlags::NO_SYMLINKS).ok();
        (file != self.covered).then(|| {
            let dir =
                host_files::metadata(&self.host().with_file_name("")).map_or((0, 0), |dir| (dir.dev(), dir.ino()));
            Uncovered { file, redirect: Redirect { at: self.at.clone(), target: self.target.clone(), dir } }
        })
    }

    /// Notes that the link has been mounted again, or that nothing more can be done about it.
    pub fn settle(&mut self, Uncovered { file, .. }: Uncovered) {
        (self.covered, self.was_uncovered) = (file, true);
    }

    /// Whether the host's file can change without an event.
    pub(super) fn was_uncovered(&self) -> bool {
        self.was_uncovered
    }

    pub(super) fn open_dir(&self, scratch: BorrowedFd<'_>) -> rustix::io::Result<OwnedFd> {
        paths::open_beneath(scratch, Path::new(&self.dir), OFlags::RDONLY | OFlags::DIRECTORY)
    }

    /// Whether the copy holds what it did at the start. This never waits, whatever commands have put there.
    pub(super) fn is_untouched(&self, scratch: BorrowedFd<'_>) -> bool {
        let (path, mut now) = (Path::new(&self.dir).join(CONFIG), vec![0; self.first.len() + 1]);
        let file = paths::open_beneath(scratch, &path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY);
        file.and_then(|file| rustix::io::pread(file, &mut now[..], 0)).is_ok_and(|count| now[..count] == *self.first)
    }

    /// Merges the two files. The error is a warning.
    pub(super) fn merge(&mut self, scratch: BorrowedFd<'_>, view: &View) -> Result<(), String> {
        let host = self.host().display().to_string();
        self.try_to_merge(scratch, view).map_err(|unusable| match unusable {
            Unusable::Host(cause) if self.was_uncovered => format!(
                "the host's {host}: {cause}; a command may have reached the file as git replaced it, so read it before \
                you run git"
            ),
            Unusable::Host(cause) => format!(
                "the host's {host}: {cause}; until that is mended, changes to git's configuration stay in the sandbox"
            ),
            Unusable::Copy(cause) => {
                format!(
                    "the sandbox's copy of {host}: {cause}; until that ends, it is not kept in step with the host's"
                )
            }
        })
    }

    /// Names each key once.
    pub(super) fn take_warnings(&mut self) -> Vec<String> {
        let (held, suspect) = (&self.held - &self.named, std::mem::take(&mut self.suspect));
        self.named.clone_from(&self.held);
        let host = self.host().to_string_lossy();
        let held = (!held.is_empty()).then(|| {
            format!(
                "the change to git's {} holds only in this sandbox, as it could steer git on the host; \
                make it there, or let commands make it with `--rw {}`",
                list(&held),
                text::quote(&host)
            )
        });
        let suspect = (!suspect.is_empty()).then(|| {
            format!(
                "{} changed in the host's {host} while the sandbox ran; if you did not do that, a command reached \
                the file as git replaced it, so read it before you run git",
                list(&suspect)
            )
        });
        held.into_iter().chain(suspect).collect()
    }

    fn host(&self) -> &Path {
        self.at.as_path()
    }

    fn try_to_merge(&mut self, scratch: BorrowedFd<'_>, view: &View) -> Result<(), Unusable> {
        let on_host = |cause: io::Error| Unusable::Host(cause.to_string());
        let in_copy = |cause: io::Error| Unusable::Copy(cause.to_string());
        let is_safe = |path: &Path| is_safe_repository(view, path);
        let host_dir = paths::open_dir(self.host().parent().unwrap_or(self.host())).map_err(|it| on_host(it.into()))?;
        // This comes first, so that nothing which commands do to their copy can keep it from being done.
        if self.was_uncovered {
            let now = Base::new(&read(&host_dir).map_err(on_host)?).map_err(Unusable::Host)?;
            let changed = std::mem::replace(&mut self.searched, now.into()).harmful_changes(&self.searched, &is_safe);
            self.suspect.extend(changed.into_iter().take(limits::SUSPECT_KEYS.saturating_sub(self.suspect.len())));
            if rustix::fs::statat(&host_dir, CONFIG, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|file| file.st_nlink > 1) {
                return Err(Unusable::Host("it has another hard link".to_owned()));
            }
        }
        let copy_dir = self.open_dir(scratch).map_err(|cause| in_copy(cause.into()))?;
        // Git fails at once on a lock, so each is taken only when there is something to write. Then both are read again.
        let (mut host_lock, mut copy_lock) = (None, None);
        let Merged { host, copy, base, held, written } = loop {
            let (host, copy) = (read(&host_dir).map_err(on_host)?, read(&copy_dir).map_err(in_copy)?);
            let merged = self.base.merge(&host, &copy, &is_safe)?;
            if merged.copy.is_some() && copy_lock.is_none() {
                copy_lock = Some(Lock::take(copy_dir.as_fd()).map_err(in_copy)?);
            } else if merged.host.is_some() && host_lock.is_none() {
                if self.writes
                    >= limits::GIT_CONFIG_WRITES + self.first_write.get_or_insert_with(Instant::now).elapsed().as_secs()
                {
                    return Err(Unusable::Copy("it changes too often".to_owned()));
                }
                self.writes += 1;
                host_lock = Some(Lock::take(host_dir.as_fd()).map_err(on_host)?);
            } else {
                break merged;
            }
        };
        copy.zip(copy_lock).into_iter().try_for_each(|(content, lock)| lock.replace(&content)).map_err(in_copy)?;
        host.zip(host_lock).into_iter().try_for_each(|(content, lock)| lock.overwrite(content)).map_err(on_host)?;
        // What a command wrote to the host's file since the search is in `base` by now, and must not pass for known.
        if self.was_uncovered {
            self.suspect.extend(&self.searched.harmful_changes(&base, &is_safe) - &written);
        }
        let base = Arc::new(base);
        (self.searched, self.base, self.held) = (base.clone(), base, held);
        Ok(())
    }
}

impl<'a> Lock<'a> {
    fn take(dir: BorrowedFd<'a>) -> io::Result<Self> {
        let (flags, started) = (OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC, Instant::now());
        loop {
            match rustix::fs::openat(dir, LOCK, flags, Mode::from(0o600)) {
                Err(Errno::EXIST) if started.elapsed() < limits::GIT_LOCK_WAIT => std::thread::sleep(RETRY),
                Err(Errno::EXIST) => return Err(io::Error::other(format!("{LOCK} is in the way"))),
                file => return Ok(Self { dir, file: file?.into() }),
            }
        }
    }

    /// As git does. The new file belongs to the directory's owner, who is the sandbox's user.
    fn replace(mut self, content: &[u8]) -> io::Result<()> {
        let owner = rustix::fs::fstat(self.dir)?;
        self.file.write_all(content)?;
        rustix::fs::fchown(&self.file, Some(Uid::from_raw(owner.st_uid)), Some(Gid::from_raw(owner.st_gid)))?;
        Ok(rustix::fs::renameat(self.dir, LOCK, self.dir, CONFIG)?)
    }

    /// Writes in place, since a new file would take the link off it in every sandbox.
    fn overwrite(self, mut content: Vec<u8>) -> io::Result<()> {
        let place = File::from(paths::open_beneath(self.dir, Path::new(CONFIG), OFlags::PATH)?);
        let before = place.metadata()?;
        if !before.is_file() || before.nlink() > 1 {
            return Err(io::Error::other("it has another hard link, or is not a regular file"));
        }
        let (file, length) = (File::options().write(true).open(sys::fd_path(place.as_fd()))?, content.len() as u64);
        // The file is a whole configuration after each step, also if the disk is full: only blank lines come and go.
        content.resize(length.max(before.len()) as usize, b'\n');
        file.write_all_at(&vec![b'\n'; length.saturating_sub(before.len()) as usize], before.len())?;
        file.write_all_at(&content, 0)?;
        file.set_len(length)?;
        drop(self);
        file.sync_data()
    }
}

impl Drop for Lock<'_> {
    /// After a rename, a file of that name is another's lock.
    fn drop(&mut self) {
        let named = rustix::fs::statat(self.dir, LOCK, AtFlags::SYMLINK_NOFOLLOW);
        if named.is_ok_and(|named| self.file.metadata().is_ok_and(|own| own.ino() == named.st_ino)) {
            // If this fails, git says which file to remove.
            let _ = rustix::fs::unlinkat(self.dir, LOCK, AtFlags::empty());
        }
    }
}

fn read(dir: &OwnedFd) -> io::Result<Vec<u8>> {
    paths::read(paths::open_beneath(dir.as_fd(), Path::new(CONFIG), OFlags::PATH)?, limits::GIT_CONFIG_BYTES)
}

/// A push runs the hooks of the repository that it goes to. So commands must be unable to write there, or at the same
/// path with a suffix, unless the user has granted them that very repository.
fn is_safe_repository(view: &View, path: &Path) -> bool {
    let path: &Path = &path.components().collect::<std::path::PathBuf>();
    let writable = || view.grants.iter().filter(|grant| grant.kind.is_writable());
    let is_granted = writable().any(|grant| grant.kind == GrantKind::Write && grant.path == path);
    let is_apart = writable().map(|grant| &grant.path).chain(view.writable_mounts()).all(|top| {
        !path.starts_with(top) && !top.as_os_str().as_encoded_bytes().starts_with(path.as_os_str().as_encoded_bytes())
    });
    (is_granted || is_apart) && view.is_from_host(path) && paths::normalise(path) == path && paths::is_dir(path)
}

/// The first few of `keys`, for a message.
pub(super) fn list(keys: &BTreeSet<String>) -> String {
    let shown = Vec::from_iter(keys.iter().take(limits::NAMED_KEYS).map(|key| text::shorten(key, 100))).join(", ");
    match keys.len().saturating_sub(limits::NAMED_KEYS) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
