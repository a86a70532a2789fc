//! Copies the directories that a sandbox has in memory to a layer, and from a layer into a sandbox that has just been
//! launched.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags};
use sandbox_core::control::ChildId;
use sandbox_core::plan::{Identity, RUN_SOURCE};
use sandboxd_policy::{PrivateDir, STATE, private_dirs};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, ErrorKind, Result};
use sandboxd_snapshots::copy::{Files, Job};
use sandboxd_snapshots::limits::{ENTRY_BYTES, SMALL_BYTES};
use sandboxd_snapshots::store::{self, Store};
use sandboxd_snapshots::{Directory, Private};

use super::running::Instance;
use crate::snapshots::{self, Copier};

const STEP: &str = "open the sandbox's private directories";

impl Instance {
    /// Its processes must be frozen. The layer shares what it can with `earlier`.
    pub async fn save_private_files(&self, store: &Store, earlier: Option<&Private>) -> Result<Private> {
        let (scratch, mut dirs) = (self.scratch()?, self.private_dirs());
        dirs.retain(|dir| !dir.is_untouched(scratch.as_fd()));
        if dirs.is_empty() {
            return Ok(Private::default());
        }
        let (top, room) = (rustix::fs::fstat(&scratch).step(STEP)?, rustix::fs::fstatvfs(&scratch).step(STEP)?);
        let bytes = (room.f_blocks - room.f_bfree) * room.f_frsize + (room.f_files - room.f_ffree) * ENTRY_BYTES;
        let (layer, target) = store.new_layer(Some((top.st_uid, top.st_gid)))?;
        let (mut directories, mut jobs) = (Vec::new(), Vec::new());
        for dir in dirs {
            let saved = Directory { at: text(&dir.at), is_cache: dir.is_cache };
            let before = earlier.and_then(|earlier| earlier.directories.iter().position(|other| *other == saved));
            jobs.push(Job {
                sources: vec![(1, text(&dir.place))],
                target: (0, directories.len().to_string()),
                files: Files::Copied { earlier: before.map(|number| (2, number.to_string())) },
                owner: None,
                skipped: dir.skipped.map(str::to_owned),
                shown_as: saved.at.clone(),
            });
            directories.push(saved);
        }
        let earlier = earlier.and_then(|earlier| earlier.layer.as_ref());
        let earlier = earlier.map(|key| store::open_layer(Path::new(STATE), key)).transpose()?;
        let trees = [target, scratch].into_iter().chain(earlier).collect();
        snapshots::copy(&self.supervisor, self.copier(bytes, None), trees, jobs).await?;
        Ok(Private { layer: Some(layer), directories, caches_kept_for: self.caches_kept_for().await, bytes })
    }

    /// What the sandbox has at `/run`, without the mounts in it.
    pub fn run_dir(&self) -> Result<OwnedFd> {
        open(self.scratch()?.as_fd(), Path::new(RUN_SOURCE)).step(STEP)
    }

    /// No command may have run yet, so nothing has looked into the overlays of its caches.
    pub async fn load_private_files(&self, saved: &Private) -> Result<()> {
        let Some(key) = &saved.layer else { return Ok(()) };
        let (scratch, layer) = (self.scratch()?, store::open_layer(Path::new(STATE), key)?);
        let owner = |dir: &OwnedFd| rustix::fs::fstat(dir).map(|top| (top.st_uid, top.st_gid)).step(STEP);
        let (user, then) = (owner(&scratch)?, owner(&layer)?);
        let (dirs, mut jobs) = (self.private_dirs(), Vec::new());
        let copier = if user == then { self.copier(saved.bytes, Some(self.init.process.id)) } else { Copier::Worker };
        // A snapshot carries nothing into the caches of a workspace that its own sandbox did not write to.
        if self.caches_kept_for().await != saved.caches_kept_for {
            self.stored.keep_no_caches().await;
        }
        for dir in &dirs {
            let Some(source) = source_of(dir, &saved.directories) else { continue };
            // The saved ones are as commands left them. Nothing else is replaced, since it could be a mount point.
            for seed in dir.seeds().filter(|seed| open(layer.as_fd(), &Path::new(&source).join(seed)).is_ok()) {
                rustix::fs::unlinkat(&scratch, dir.place.join(seed), AtFlags::empty()).step(STEP)?;
            }
            jobs.push(Job {
                sources: vec![(1, source)],
                target: (0, text(&dir.place)),
                files: Files::Copied { earlier: None },
                owner: (user != then).then_some(user),
                skipped: None,
                shown_as: text(&dir.at),
            });
        }
        let is_lost = |it: &&Directory| dirs.iter().all(|dir| dir.at != Path::new(&it.at));
        for Directory { at, .. } in saved.directories.iter().filter(is_lost) {
            self.warnings
                .add(format!("the snapshot's {at} is left out, since this sandbox has no such directory of its own"));
        }
        let trees = vec![scratch.try_clone().step(STEP)?, layer];
        snapshots::copy(&self.supervisor, copier, trees, jobs).await.map_err(|error| {
            let error =
                Error { message: format!("load the snapshot's private directories: {}", error.message), ..error };
            match error.is_errno("ENOSPC") || error.kind == ErrorKind::LimitExceeded {
                true => error.advise("they are kept in memory, so raise `--tmp-size` and `--memory`"),
                false => error,
            }
        })?;
        // They were reported as they were written.
        self.strays.lock().check(scratch.as_fd());
        Ok(())
    }

    async fn caches_kept_for(&self) -> Option<String> {
        self.stored.keeps_caches().await.then(|| text(&self.view().workspace))
    }

    fn private_dirs(&self) -> Vec<PrivateDir<'_>> {
        private_dirs(&self.plan, &self.view().home)
    }

    fn scratch(&self) -> Result<OwnedFd> {
        let mounts = self.handles.get().ok_or_else(|| Error::not_found("the sandbox has ended"))?;
        mounts.scratch.try_clone().step(STEP)
    }

    fn copier(&self, bytes: u64, charged_to: Option<ChildId>) -> Copier {
        match self.plan.identity {
            // Only root has these, and its worker may do what a helper may not.
            Identity::User { .. } | Identity::Root => Copier::Worker,
            _ if bytes <= SMALL_BYTES => Copier::WorkerFirst(charged_to),
            _ => Copier::Helper(charged_to),
        }
    }
}

/// Its path in the layer. A cache that is a mount now may have been a plain directory in the home then.
fn source_of(dir: &PrivateDir<'_>, saved: &[Directory]) -> Option<String> {
    let below = |(number, it): (usize, &Directory)| {
        let below = dir.at.strip_prefix(&it.at).ok()?;
        let fits = !it.is_cache || (dir.is_cache && dir.at == Path::new(&it.at));
        fits.then(|| (it.at.len(), Path::new(&number.to_string()).join(below)))
    };
    saved.iter().enumerate().filter_map(below).max().map(|(_, path)| text(&path))
}

fn open(top: BorrowedFd<'_>, path: &Path) -> rustix::io::Result<OwnedFd> {
    let (flags, how) =
        (OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
    rustix::fs::openat2(top, path, flags, Mode::empty(), how)
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
