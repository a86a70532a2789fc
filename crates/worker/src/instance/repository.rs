//! Keeps a running sandbox's copies of git's configuration in step with the host's files, and mounted over them.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use sandbox_core::launcher::{Redirect, Remount, Unfinished};
use sandbox_core::plan::InsidePath;
use sandboxd_policy::git::{Uncovered, WATCHED_FILES, Watch};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::Instant;

use super::current_paths::CurrentPaths;
use super::decided::Decided;
use super::handles::Handles;
use super::init::Init;
use super::inotify::{Inotify, Subscription, Urgency};
use super::remounter;
use super::warnings::Warnings;
use crate::supervisor::Supervisor;
use crate::{blocking, deadline, limits};

/// How often to look where the user has no inotify watches left.
const POLL: Duration = Duration::from_secs(1);

/// A sandbox can cause merges at will. Each in the background is followed by a rest this many times as long.
const REST_FACTOR: u32 = 4;

/// How often one merge is put off because the host has replaced a file again.
const REMOUNTS: usize = 8;

pub struct Repository {
    subscription: Arc<Subscription>,
    state: Arc<Mutex<State>>,
    /// Until the first command, the copies are as new as the sandbox, if its policy was resolved for it.
    is_new: AtomicBool,
    /// Set before the last check, after which nothing may touch the host's repository.
    is_closing: AtomicBool,
}

struct State {
    watch: Watch,
    /// The count of changes that the last merge took in.
    merged: u64,
    is_watched: bool,
}

/// The running sandbox that the copies are in.
pub struct Target<'a> {
    pub paths: &'a CurrentPaths,
    pub init: &'a Init,
    pub supervisor: &'a Supervisor,
    pub handles: &'a Handles,
    pub warnings: &'a Warnings,
}

impl Repository {
    pub fn new(watch: Watch, inotify: &Arc<Inotify>, decided: Option<&Decided>) -> Self {
        let state = Arc::new(Mutex::new(State { watch, merged: 0, is_watched: true }));
        Self {
            subscription: Arc::new(inotify.subscribe(Urgency::Prompt)),
            state,
            is_new: decided.is_none().into(),
            is_closing: false.into(),
        }
    }

    /// Takes in the host's changes before a command or a file call.
    pub async fn catch_up(&self, target: Target<'_>) {
        if !self.is_new.swap(false, Ordering::Relaxed) {
            deadline::within(limits::LOOK_DEADLINE, self.update(&target)).await;
        }
    }

    /// Whether commands have left the copies as they were at the start. This never waits.
    pub fn is_untouched(&self, handles: &Handles) -> bool {
        let state = self.state.try_lock().ok().zip(handles.get());
        state.is_some_and(|(state, mounts)| state.watch.is_untouched(mounts.scratch.as_fd()))
    }

    /// Merges what has changed up to now, and returns what is to be said of it.
    pub async fn check(&self, target: Target<'_>) -> Vec<String> {
        match deadline::within(limits::LOOK_DEADLINE, self.update(&target)).await.flatten() {
            Some(mut state) => state.watch.take_warnings(),
            None => vec![
                "the repository's filesystem does not answer, so changes to git's configuration may not \
                have reached the host"
                    .to_owned(),
            ],
        }
    }

    /// Ends the merging in the background.
    pub fn close(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
    }

    /// Never returns.
    pub async fn maintain(&self, target: Target<'_>) {
        loop {
            let (count, started) = (self.subscription.count(), Instant::now());
            let state = self.state.clone().lock_owned().await;
            if self.is_closing.load(Ordering::Relaxed) {
                drop(state);
                return std::future::pending().await;
            }
            let is_watched = self.update_locked(&target, state).await.is_some_and(|state| state.is_watched);
            let rest_until = Instant::now() + started.elapsed().min(POLL) * REST_FACTOR;
            tokio::select! {
                () = self.subscription.changed_since(count) => {}
                () = tokio::time::sleep(POLL), if !is_watched => {}
            }
            tokio::time::sleep_until(rest_until).await;
        }
    }

    /// `None` if the worker is stopping. Safe to cancel.
    async fn update(&self, target: &Target<'_>) -> Option<OwnedMutexGuard<State>> {
        self.update_locked(target, self.state.clone().lock_owned().await).await
    }

    async fn update_locked(
        &self,
        target: &Target<'_>,
        mut state: OwnedMutexGuard<State>,
    ) -> Option<OwnedMutexGuard<State>> {
        let Some(mounts) = target.handles.get() else { return Some(state) };
        if state.merged == self.subscription.count() && state.is_watched && !state.watch.needs_polling() {
            return Some(state);
        }
        for attempt in 0..=REMOUNTS {
            let (subscription, view, shared) = (self.subscription.clone(), target.paths.view(), mounts.clone());
            let count = subscription.count();
            // The host's file is read only once it is covered again, so that all a command did to it is seen.
            let look = move || {
                let (State { watch, merged, is_watched }, scratch) = (&mut *state, shared.scratch.as_fd());
                ((), *is_watched) = subscription.watching(&WATCHED_FILES, |add| watch.search(scratch, &view, add));
                let uncovered =
                    watch.copies.iter().enumerate().filter_map(|(index, it)| Some((index, it.uncovered()?)));
                let uncovered: Vec<(usize, Uncovered)> = uncovered.collect();
                if uncovered.is_empty() || attempt == REMOUNTS {
                    watch.merge(scratch, &view);
                }
                *merged = if uncovered.is_empty() { count } else { 0 };
                (state, uncovered)
            };
            let uncovered;
            (state, uncovered) = blocking::REPOSITORIES.run(look).await.ok()?;
            if uncovered.is_empty() {
                break;
            }
            for (index, file) in uncovered {
                let remount = async {
                    let at = InsidePath::new(&target.paths.view().inside(file.redirect.at.as_path()))?;
                    let request = Remount::Redirect(Redirect { at, ..file.redirect.clone() });
                    remounter::ask(target.supervisor, target.init, &mounts, &request, &[]).await
                };
                if let Err(cause) = remount.await.map_err(Unfinished::into_error)
                    && !target.init.process.is_ending()
                {
                    target.warnings.add(format!(
                        "{} was replaced on the host and is no longer protected ({cause}); start a new sandbox",
                        file.redirect.at
                    ));
                }
                state.watch.copies[index].settle(file);
            }
        }
        Some(state)
    }
}
