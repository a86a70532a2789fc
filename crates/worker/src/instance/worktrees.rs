//! Keeps a [placeholder](sandboxd_init::placeholders) in a running sandbox for each git worktree that it cannot see, as
//! the host adds, moves and removes them. Where it cannot, it warns.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sandbox_core::plan::InsidePath;
use sandboxd_init::messages::Role;
use sandboxd_init::placeholders::{self, Changes, Errors};
use sandboxd_policy::worktrees::{self, Worktrees};
use sandboxd_policy::{StrayFiles, View};
use sandboxd_protocol::{Result, text};
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::current_paths::CurrentPaths;
use super::init::Init;
use super::inotify::{Inotify, Subscription, Urgency};
use super::warnings::Warnings;
use crate::{blocking, deadline, limits};

/// How often to search where the user has no inotify watches left, or a placeholder could not be made.
const POLL: Duration = Duration::from_secs(1);

/// A sandbox can cause searches at will. Unless a command waits, each is followed by a rest this many times as long.
const REST_FACTOR: u32 = 10;

pub struct Placeholders {
    subscription: Arc<Subscription>,
    progress: watch::Sender<Progress>,
    /// Ends a rest.
    wanted: Notify,
    /// Until [`Self::maintain`] takes it.
    known: Mutex<Known>,
}

/// A search that is under way, with the count of changes from before it. It also tells whether all is watched.
type Search = (u64, JoinHandle<Result<(Worktrees, bool)>>);

#[derive(Clone, Copy)]
enum Progress {
    /// The placeholders are right as of this count of changes.
    Done(u64),
    /// As `Done`, but a change may come uncounted, or a placeholder could not be made.
    Unwatched(u64),
    /// A search has passed its deadline, and nobody is to wait for it.
    Hung,
}

/// What the searches so far have found.
#[derive(Default)]
struct Known {
    locked: Option<BTreeSet<PathBuf>>,
    placed: BTreeSet<InsidePath>,
    covered: BTreeSet<PathBuf>,
    is_incomplete: bool,
    first_search: Option<Search>,
}

/// The running sandbox that they are in.
pub struct Target<'a> {
    pub paths: &'a CurrentPaths,
    pub init: &'a Init,
    /// [`sandbox_core::plan::Handle::Root`].
    pub root: &'a Arc<OwnedFd>,
    pub warnings: &'a Warnings,
    pub strays: &'a Mutex<StrayFiles>,
}

impl Placeholders {
    pub(super) fn new(inotify: &Arc<Inotify>) -> Self {
        let (subscription, (wanted, known)) = (Arc::new(inotify.subscribe(Urgency::Prompt)), Default::default());
        Self { subscription, progress: watch::Sender::new(Progress::Done(0)), wanted, known }
    }

    /// Starts the first search now, so that it runs beside the launcher.
    pub(super) fn search_early(&self, view: Arc<View>) {
        self.known.lock().first_search = Some(self.search(view, None));
    }

    /// For a sandbox that has the placeholders `placed` already. `found` is an earlier search, if there was one.
    pub(super) fn start_with(&self, placed: BTreeSet<InsidePath>, found: Option<&Worktrees>) {
        let known = &mut *self.known.lock();
        (known.placed, known.locked) = (placed, found.map(|found| found.locked.clone()));
    }

    fn search(&self, view: Arc<View>, locked: Option<BTreeSet<PathBuf>>) -> Search {
        let subscription = self.subscription.clone();
        let search =
            move || subscription.watching(&worktrees::FILES, |add| worktrees::search(&view, locked.as_ref(), add));
        (self.subscription.count(), tokio::spawn(blocking::WORKTREES.run(search)))
    }

    /// Returns once [`Self::maintain`] has caught up with all that the host has done so far.
    pub(super) async fn current(&self) {
        if matches!(*self.progress.borrow(), Progress::Unwatched(_)) {
            self.subscription.count_change();
        }
        let count = self.subscription.count();
        let is_current = |progress: &Progress| match *progress {
            Progress::Done(done) | Progress::Unwatched(done) => done >= count,
            Progress::Hung => true,
        };
        if !is_current(&self.progress.borrow()) {
            self.wanted.notify_one();
            // The sender is in `self`, so this cannot fail.
            let _ = self.progress.subscribe().wait_for(is_current).await;
        }
    }

    /// For when the sandbox's grants have changed.
    pub(super) fn search_again(&self) {
        self.subscription.count_change();
    }

    /// Never returns.
    pub(super) async fn maintain(&self, target: Target<'_>) {
        let mut known = std::mem::take(&mut *self.known.lock());
        loop {
            let (started, first) = (Instant::now(), known.first_search.take());
            let (count, search) = first.unwrap_or_else(|| self.search(target.paths.view(), known.locked.clone()));
            let mut update = std::pin::pin!(async {
                let Ok(Ok((found, is_watched))) = search.await else { return false };
                self.update(&target, &mut known, found).await && is_watched
            });
            let is_watched = match deadline::within(limits::LOOK_DEADLINE, &mut update).await {
                Some(is_watched) => is_watched,
                None => {
                    target.warnings.add(exposed("a git worktree is on a filesystem that does not answer", "PATH"));
                    self.progress.send_replace(Progress::Hung);
                    update.await
                }
            };
            self.progress.send_replace(if is_watched { Progress::Done(count) } else { Progress::Unwatched(count) });
            let rest_until = Instant::now() + started.elapsed().min(limits::LOOK_DEADLINE) * REST_FACTOR;
            tokio::select! {
                () = self.subscription.changed_since(count) => {}
                () = tokio::time::sleep(POLL), if !is_watched => {}
            }
            let _ = tokio::time::timeout_at(rest_until, self.wanted.notified()).await;
        }
    }

    /// Returns whether every placeholder could be made.
    async fn update(&self, target: &Target<'_>, known: &mut Known, mut found: Worktrees) -> bool {
        let mut is_complete = true;
        if found.is_incomplete && !std::mem::replace(&mut known.is_incomplete, true) {
            target
                .warnings
                .add(exposed("a git worktree may have been missed, as there are too many to follow", "PATH"));
        }
        if found.is_incomplete {
            // What it did not reach may still be there.
            found.unseen.extend(known.placed.iter().take(sandboxd_policy::limits::WORKTREE_DIRECTORIES).cloned());
        }
        for path in found.covered.difference(&known.covered) {
            target.warnings.add(exposed_at(path, "is hidden, or is behind a link that a command can change"));
        }
        // Where a grant has come since, the directory is the host's.
        let view = target.paths.view();
        known.placed.retain(|path| !view.is_in_place(path.as_path()));
        found.unseen.retain(|path| !view.is_in_place(path.as_path()));
        let changes = Changes {
            add: found.unseen.difference(&known.placed).cloned().collect(),
            remove: known.placed.difference(&found.unseen).cloned().collect(),
        };
        (known.locked, known.placed, known.covered) = (Some(found.locked), found.unseen, found.covered);
        changes.add.iter().for_each(|path| target.strays.lock().expect(path.as_path()));
        if !changes.add.is_empty() || !changes.remove.is_empty() {
            for (path, errno) in change(target.init, target.root, changes).await {
                let cause = std::io::Error::from_raw_os_error(errno);
                target.warnings.add(exposed_at(path.as_path(), &format!("cannot be shown to exist ({cause})")));
                // The next command tries again, and is warned again.
                known.placed.remove(&path);
                is_complete = false;
            }
        }
        is_complete
    }
}

/// Makes placeholders in a sandbox that has none, and returns those that it has then.
pub(super) async fn place(init: &Init, root: &Arc<OwnedFd>, mut paths: BTreeSet<InsidePath>) -> BTreeSet<InsidePath> {
    if !paths.is_empty() {
        let changes = Changes { add: paths.iter().cloned().collect(), remove: Vec::new() };
        change(init, root, changes).await.iter().for_each(|(failed, _)| _ = paths.remove(failed));
    }
    paths
}

/// Returns the placeholders that could not be made, each with its errno.
///
/// Commands can write in the private directories, so there a process with only their rights does the work. The rest of
/// the root is read-only to them, and is the worker's to write.
async fn change(init: &Init, root: &Arc<OwnedFd>, changes: Changes) -> Vec<(InsidePath, i32)> {
    let inside = async {
        let child = init.start::<Changes, Errors>(Role::Placeholders).await.ok()?;
        child.channel.send(&changes, &[]).await.ok()?;
        child.channel.receive().await.ok()?.map(|(errors, _)| errors)
    };
    let errors = inside.await.filter(|errors| errors.len() == changes.add.len());
    let errors = errors.unwrap_or_else(|| vec![Some(libc::EAGAIN); changes.add.len()]);
    let (on_root, mut failed): (Vec<_>, _) =
        failures(changes.add, errors).partition(|(_, errno)| *errno == libc::EROFS);
    let (root, changes) =
        (root.clone(), Changes { add: on_root.into_iter().map(|(path, _)| path).collect(), ..changes });
    let outside = move || {
        let errors = placeholders::change(root.as_fd(), &changes);
        Ok(failures(changes.add, errors).collect::<Vec<_>>())
    };
    failed.extend(blocking::run(outside).await.into_iter().flatten());
    // A path through a link has its placeholder where that link leads.
    failed.retain(|(_, errno)| *errno != libc::ENOTDIR);
    failed
}

fn failures(paths: Vec<InsidePath>, errors: Errors) -> impl Iterator<Item = (InsidePath, i32)> {
    paths.into_iter().zip(errors).filter_map(|(path, errno)| Some((path, errno?)))
}

fn exposed_at(worktree: &Path, problem: &str) -> String {
    let path = worktree.to_string_lossy();
    exposed(&format!("the git worktree {path} {problem}"), &text::quote(&path))
}

fn exposed(problem: &str, path: &str) -> String {
    format!(
        "{problem}, so `git worktree prune` or `git gc` in the sandbox may take it for deleted; \
        `git worktree lock {path}` on the host prevents that"
    )
}
