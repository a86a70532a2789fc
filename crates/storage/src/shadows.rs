//! Lets the newer file win where a workspace's cache and the host's have the same name. It never changes the host's.
//!
//! A kept file is a shadow if it hides one of the host's. Comparing both trees at each start would be too slow, so a
//! start looks at a few of the host's files and directories, and compares the trees only if one of those has changed.
//! Newer means by change time, which no command can set.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, Mode, OFlags};
use sandboxd_layers::same_content;
use serde::{Deserialize, Serialize};

use crate::beneath::{self, Status};
use crate::limits::{MAX_COMPARED_ENTRIES, MAX_DEPTH, MAX_WATCHED_DIRECTORIES, MAX_WATCHED_FILES};
use crate::measure;
use crate::scan::Change;

/// Change times in one of the host's caches, in seconds and nanoseconds, by path from its top.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Watched {
    /// Files that have a shadow.
    files: Times,
    /// Directories that both trees have, since a kept file becomes a shadow when the host adds its name to one. Also
    /// those of the top two levels, where a download leaves a trace even if what it changes is not watched.
    directories: Times,
}

type Times = BTreeMap<String, (i64, i64)>;

impl Watched {
    pub fn is_unchanged(&self, host: BorrowedFd<'_>) -> bool {
        let is_unchanged = |(path, time)| matches!(Status::at(host, path), Ok(Some(now)) if &now.changed == time);
        self.files.iter().chain(&self.directories).all(is_unchanged)
    }

    pub fn paths(&self) -> impl Iterator<Item = &String> {
        self.files.keys().chain(self.directories.keys())
    }

    /// An earlier time stays, since the trees have yet to be compared if it is out of date.
    pub fn add(&mut self, mut later: Self) {
        later.files.append(&mut self.files);
        later.directories.append(&mut self.directories);
        *self = later.bounded();
    }

    /// Those nearest the top stay: tools have their databases and temporary files there.
    fn bounded(self) -> Self {
        let nearest = |times: Times, limit| {
            let mut times = Vec::from_iter(times);
            times.sort_by_cached_key(|(path, _)| Path::new(path).iter().count());
            times.into_iter().take(limit).collect()
        };
        Self {
            files: nearest(self.files, MAX_WATCHED_FILES),
            directories: nearest(self.directories, MAX_WATCHED_DIRECTORIES),
        }
    }

    fn note_top_levels(&mut self, host: BorrowedFd<'_>) {
        let subdirectories = |path: &Path| {
            let parent = beneath::directory(host, Path::new(".").join(path)).ok()?;
            let names = beneath::names(&parent, MAX_WATCHED_DIRECTORIES).ok()?;
            let found = names.iter().filter_map(|name| Some((path.join(name), Status::at(&parent, name).ok()??)));
            Some(Vec::from_iter(found.filter(|(_, status)| status.is_dir())))
        };
        let first = subdirectories(Path::new("")).unwrap_or_default();
        let second = first.iter().filter_map(|(path, _)| subdirectories(path)).flatten();
        for (path, status) in first.iter().cloned().chain(second).take(MAX_WATCHED_DIRECTORIES) {
            self.note(&path, &status);
        }
    }

    fn note(&mut self, path: &Path, host: &Status) {
        let times = if host.is_dir() { &mut self.directories } else { &mut self.files };
        if let Some(path) = path.to_str() {
            times.entry(path.to_owned()).or_insert(host.changed);
        }
    }
}

/// Takes out of a sandbox's `changes` to one cache what need not be kept: files that the overlay only copied up, and
/// those that the host has changed since. Returns what to watch for the rest.
pub fn trim(
    changes: &mut BTreeMap<OsString, Change>,
    upper: BorrowedFd<'_>,
    kept: Option<OwnedFd>,
    host: Option<OwnedFd>,
) -> Watched {
    let mut watched = Watched::default();
    trim_directory(changes, upper, kept, host, Path::new(""), &mut watched);
    watched.bounded()
}

/// Removes the files in `kept` of which `host` has a newer one. Returns what to watch, and the room that is now free.
/// What cannot be read or removed stays, and so does all in the `skipped` directories.
pub fn drop_stale(kept: BorrowedFd<'_>, host: BorrowedFd<'_>, skipped: &[&Path]) -> (Watched, u64) {
    let mut walk = Comparison { skipped, watched: Watched::default(), freed: 0, entries_left: MAX_COMPARED_ENTRIES };
    walk.watched.note_top_levels(host);
    walk.directory(kept, host, Path::new(""), 0);
    (walk.watched.bounded(), walk.freed)
}

fn trim_directory(
    changes: &mut BTreeMap<OsString, Change>,
    upper: BorrowedFd<'_>,
    kept: Option<OwnedFd>,
    host: Option<OwnedFd>,
    path: &Path,
    watched: &mut Watched,
) {
    status(&host, OsStr::new("")).iter().for_each(|host| watched.note(path, host));
    let is_copy = |lower: &Option<OwnedFd>, name: &OsStr| {
        lower.as_ref().is_some_and(|lower| is_same_file(upper, lower.as_fd(), name).unwrap_or(false))
    };
    changes.retain(|name, change| match change {
        Change::Directory(directory) => {
            let kept = kept.as_ref().filter(|_| !directory.is_opaque).and_then(|kept| enter(kept, name));
            let host = host.as_ref().and_then(|host| enter(host, name));
            if let Some(upper) = enter(upper, name) {
                trim_directory(&mut directory.children, upper.as_fd(), kept, host, &path.join(name), watched);
            }
            true
        }
        Change::Removed => status(&kept, name).is_some(),
        Change::File(new) | Change::Link(new) => match (status(&kept, name), status(&host, name)) {
            (Some(_), _) if is_copy(&kept, name) => false,
            (old, Some(theirs)) if theirs.changed > new.changed || is_copy(&host, name) => {
                *change = Change::Removed;
                old.is_some()
            }
            (_, host) => {
                host.iter().for_each(|host| watched.note(&path.join(name), host));
                true
            }
        },
    });
}

/// Whether `name` has the same mode, time and content in both. Archives give many files one time, so that is not enough.
fn is_same_file(one: BorrowedFd<'_>, other: BorrowedFd<'_>, name: &OsStr) -> io::Result<bool> {
    let ((one, first), (other, second)) = (beneath::file(one, name)?, beneath::file(other, name)?);
    let looks_the_same = (first.mode, first.size, first.modified) == (second.mode, second.size, second.modified);
    Ok(looks_the_same && same_content(&one, &other)?)
}

struct Comparison<'a> {
    skipped: &'a [&'a Path],
    watched: Watched,
    freed: u64,
    entries_left: usize,
}

impl Comparison<'_> {
    fn directory(&mut self, kept: BorrowedFd<'_>, host: BorrowedFd<'_>, path: &Path, depth: usize) {
        // The time is read first, so that the next start notices a change that is made during the comparison.
        Status::of(host).iter().for_each(|host| self.watched.note(path, host));
        let Ok(listed) = beneath::directory(kept, ".") else { return };
        let names = beneath::names(listed, self.entries_left).unwrap_or_default();
        self.entries_left -= names.len();
        for name in names {
            let Ok(Some(theirs)) = Status::at(host, &name) else { continue };
            let Ok(Some(ours)) = Status::at(kept, &name) else { continue };
            if ours.is_dir() {
                let path = path.join(&name);
                if depth < MAX_DEPTH
                    && !self.skipped.contains(&path.as_path())
                    && let Some((kept, host)) = enter(kept, &name).zip(enter(host, &name))
                {
                    self.directory(kept.as_fd(), host.as_fd(), &path, depth + 1);
                }
            } else if theirs.changed >= ours.changed && unlink(kept, &name).is_ok() {
                self.freed = self.freed.saturating_add(measure::charge(&ours));
            } else {
                self.watched.note(&path.join(name), &theirs);
            }
        }
    }
}

fn status(parent: &Option<OwnedFd>, name: &OsStr) -> Option<Status> {
    Status::at(parent.as_ref()?, name).ok()?
}

fn enter(parent: impl AsFd, name: &OsStr) -> Option<OwnedFd> {
    beneath::open(parent, name, OFlags::PATH | OFlags::DIRECTORY).ok()
}

/// Go, for one, leaves its directories read-only.
fn unlink(parent: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
    let (parent, mode) = beneath::force_directory(parent, ".", Mode::RWXU)?;
    let unlinked = fs::unlinkat(&parent, name, AtFlags::empty());
    Ok(fs::fchmod(&parent, mode).and(unlinked)?)
}
