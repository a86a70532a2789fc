//! The directories that a sandbox has on its scratch tmpfs, for a snapshot.
//!
//! Commands choose all that is there, so no link is followed. A tmpfs never blocks.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use sandbox_core::plan::{MountKind, Plan, RUN_SOURCE, SHARED_DIR};

use crate::git::CONFIG_COPIES;
use crate::view::TEMPORARY;
use crate::{paths, scratch};

/// A launcher makes it in a system of its own.
const RUN_LOCK: &str = "/run/lock";

pub struct PrivateDir<'a> {
    /// Its path in the sandbox, with `~` for the home.
    pub at: PathBuf,
    /// Its path on the tmpfs.
    pub place: PathBuf,
    /// It holds the changes to a cache, as an overlay's upper directory.
    pub is_cache: bool,
    /// A name in it that is the daemon's.
    pub skipped: Option<&'static str>,
    /// What a launch puts beneath it, from its top. `None` is a directory on the way.
    made: BTreeMap<PathBuf, Option<&'a MountKind>>,
}

pub fn private_dirs<'a>(plan: &'a Plan, home: &Path) -> Vec<PrivateDir<'a>> {
    let made = |top: &Path| {
        let mounts = plan.mounts.iter().map(|mount| (mount.at.as_path(), Some(&mount.kind)));
        let mut made = BTreeMap::new();
        let own = [SHARED_DIR].into_iter().chain(plan.system.is_some().then_some(RUN_LOCK));
        for (path, kind) in mounts.chain(own.map(|path| (Path::new(path), None))) {
            let Ok(below) = path.strip_prefix(top) else { continue };
            below.ancestors().for_each(|dir| _ = made.entry(dir.to_owned()).or_insert(None));
            made.insert(below.to_owned(), kind);
        }
        made
    };
    let own = plan.mounts.iter().filter(|mount| matches!(mount.kind, MountKind::Private | MountKind::Cache { .. }));
    let dirs = own.filter_map(|mount| {
        let (at, place) = (mount.at.as_path(), scratch::place(plan, mount.at.as_path())?);
        Some(PrivateDir {
            at: at.strip_prefix(home).map_or(at.to_owned(), |below| Path::new("~").join(below).components().collect()),
            is_cache: mount.kind != MountKind::Private,
            skipped: None,
            made: made(at),
            place,
        })
    });
    let (at, place, skipped) = (Path::new("/run"), RUN_SOURCE.into(), Some(CONFIG_COPIES));
    dirs.chain([PrivateDir { at: at.into(), place, is_cache: false, skipped, made: made(at) }]).collect()
}

impl PrivateDir<'_> {
    /// The copies of the user's settings that it starts with, from its top.
    pub fn seeds(&self) -> impl Iterator<Item = &PathBuf> {
        self.made.iter().filter(|(_, kind)| matches!(kind, Some(MountKind::Seed(_)))).map(|(path, _)| path)
    }

    /// Whether it holds only what a launch puts there. In doubt, it holds more.
    pub fn is_untouched(&self, scratch: BorrowedFd<'_>) -> bool {
        self.has_only_made(scratch, &self.place, Path::new(""))
    }

    /// For the directory `name` in `parent`, which is at `path`.
    fn has_only_made(&self, parent: BorrowedFd<'_>, name: &Path, path: &Path) -> bool {
        let opened = paths::open_beneath(parent, name, OFlags::RDONLY | OFlags::DIRECTORY).ok();
        let Some((listed, dir)) = opened.and_then(|dir| Some((dir.try_clone().ok()?, dir))) else { return false };
        let is_top = path.as_os_str().is_empty();
        let is_shared =
            self.at.join(path) == Path::new(RUN_LOCK) || (is_top && TEMPORARY.map(Path::new).contains(&&*self.at));
        if !has_mode(&dir, if is_shared { 0o1777 } else { 0o755 }) {
            return false;
        }
        scratch::names(listed).all(|name| {
            let path = path.join(&name);
            match self.made.get(&path) {
                _ if self.skipped.is_some_and(|skipped| path == Path::new(skipped)) => true,
                None => false,
                Some(None) => self.has_only_made(dir.as_fd(), &name, &path),
                Some(Some(MountKind::Seed(content))) => has_content(dir.as_fd(), &name, content),
                Some(Some(MountKind::Link(target))) => {
                    rustix::fs::readlinkat(&dir, &name, Vec::new()).is_ok_and(|it| it.as_bytes() == &target[..])
                }
                Some(Some(_)) => self.has_only_made(dir.as_fd(), &name, &path) || has_content(dir.as_fd(), &name, b""),
            }
        })
    }
}

fn has_content(dir: BorrowedFd<'_>, name: &Path, content: &[u8]) -> bool {
    let (opened, mut found) = (paths::open_beneath(dir, name, OFlags::RDONLY | OFlags::NONBLOCK), Vec::new());
    let mut read = |file| File::from(file).take(content.len() as u64 + 1).read_to_end(&mut found).is_ok();
    opened.is_ok_and(|file| has_mode(&file, 0o644) && read(file)) && found == content
}

fn has_mode(file: impl AsFd, mode: u32) -> bool {
    rustix::fs::fstat(file).is_ok_and(|stat| stat.st_mode & 0o7777 == mode)
}
