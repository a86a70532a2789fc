//! Counts changes to the names in host directories. All of a worker's sandboxes share one inotify instance, since a
//! user may have only 128.

use std::collections::{HashMap, HashSet};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use crate::limits;

/// The most events that are read at a time: the default length of the kernel's queue.
const EVENTS: usize = 16384;

/// The rest between two reads in the background, so that a sandbox cannot wake the worker for each file that it makes.
const REST: Duration = Duration::from_millis(10);

/// How often a watch is added again because another was removed meanwhile, before the directory is polled instead.
const RETRIES: usize = 8;

/// The kernel's number for a watched directory.
type WatchId = i32;

#[derive(Default)]
pub struct Inotify(Mutex<State>);

#[derive(Default)]
struct State {
    /// Made on first use.
    queue: Option<Arc<AsyncFd<OwnedFd>>>,
    subscribers: HashMap<WatchId, Vec<Arc<Subscriber>>>,
    /// How many watches have been removed so far.
    removals: u64,
}

struct Subscriber {
    files: &'static [&'static str],
    changes: watch::Sender<u64>,
}

/// A set of watched directories, with a count that rises when one of them changes.
pub struct Subscription {
    inotify: Arc<Inotify>,
    subscriber: Arc<Subscriber>,
    watches: Mutex<HashSet<WatchId>>,
}

impl Inotify {
    /// A change is a subdirectory, or one of `files`, being made, written, renamed or removed.
    pub fn subscribe(self: &Arc<Self>, files: &'static [&'static str]) -> Subscription {
        let subscriber = Arc::new(Subscriber { files, changes: watch::Sender::new(1) });
        Subscription { inotify: self.clone(), subscriber, watches: Mutex::default() }
    }

    fn queue(self: &Arc<Self>, state: &mut State) -> io::Result<Arc<AsyncFd<OwnedFd>>> {
        if let Some(queue) = &state.queue {
            return Ok(queue.clone());
        }
        let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let (queue, inotify) = (Arc::new(sandboxd_ipc::watch(queue, Interest::READABLE)?), self.clone());
        state.queue = Some(queue.clone());
        let readable = queue.clone();
        tokio::spawn(async move {
            while let Ok(mut ready) = readable.readable().await {
                if inotify.read_events() {
                    ready.clear_ready();
                }
                tokio::time::sleep(REST).await;
            }
        });
        Ok(queue)
    }

    /// Returns whether the queue is empty.
    fn read_events(&self) -> bool {
        let state = self.0.lock();
        let Some(queue) = &state.queue else { return true };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(queue.get_ref(), &mut buffer);
        for count in 0.. {
            // What is in the buffer has left the kernel's queue.
            if count >= EVENTS && events.is_buffer_empty() {
                break;
            }
            let Ok(event) = events.next() else { return true };
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                state.subscribers.values().flatten().for_each(|subscriber| subscriber.count_change());
            }
            let name = event.file_name().and_then(|name| name.to_str().ok());
            for subscriber in state.subscribers.get(&event.wd()).into_iter().flatten() {
                if event.events().contains(ReadFlags::ISDIR)
                    || name.is_some_and(|name| subscriber.files.contains(&name))
                {
                    subscriber.count_change();
                }
            }
        }
        false
    }
}

impl Subscriber {
    fn count_change(&self) {
        self.changes.send_modify(|count| *count += 1);
    }
}

impl Subscription {
    /// Runs `search`, and from then on watches only the directories that it has passed to its argument.
    /// Also returns whether all of those could be watched. This blocks.
    pub fn watching<T>(&self, search: impl FnOnce(&mut dyn FnMut(rustix::io::Result<OwnedFd>)) -> T) -> (T, bool) {
        let (mut wanted, mut is_complete) = (HashSet::new(), true);
        let found = search(&mut |dir| match self.add(dir) {
            Ok(id) => _ = wanted.insert(id),
            Err(cause) => {
                is_complete &= !matches!(cause.raw_os_error(), Some(libc::ENOSPC | libc::EMFILE | libc::ENOMEM))
            }
        });
        self.keep_only(&wanted);
        (found, is_complete)
    }

    /// The count, with all that has happened up to this moment in it.
    pub fn count(&self) -> u64 {
        self.inotify.read_events();
        *self.subscriber.changes.borrow()
    }

    /// Counts a change that there was no event for.
    pub fn count_change(&self) {
        self.subscriber.count_change();
    }

    pub async fn changed_since(&self, count: u64) {
        // The sender is in `self`, so this cannot fail.
        let _ = self.subscriber.changes.subscribe().wait_for(|now| *now > count).await;
    }

    fn add(&self, dir: rustix::io::Result<OwnedFd>) -> io::Result<WatchId> {
        let dir = dir?;
        let flags = WatchFlags::CREATE | WatchFlags::CLOSE_WRITE | WatchFlags::MOVE | WatchFlags::DELETE;
        for _ in 0..RETRIES {
            let (queue, removals) = {
                let state = &mut *self.inotify.0.lock();
                (self.inotify.queue(state)?, state.removals)
            };
            // This can block on the directory's filesystem, so it must not hold the lock that the runtime takes.
            let id = inotify::add_watch(queue.get_ref(), sandbox_core::sys::fd_path(dir.as_fd()), flags)?;
            let state = &mut *self.inotify.0.lock();
            let is_new = !state.subscribers.contains_key(&id);
            if is_new && state.removals != removals {
                // The watch that was removed may be this one.
                continue;
            }
            if is_new && state.subscribers.len() >= limits::WATCHED_DIRECTORIES {
                state.removals += 1;
                inotify::remove_watch(queue.get_ref(), id)?;
                break;
            }
            if self.watches.lock().insert(id) {
                state.subscribers.entry(id).or_default().push(self.subscriber.clone());
            }
            return Ok(id);
        }
        Err(Errno::NOSPC.into())
    }

    fn keep_only(&self, wanted: &HashSet<WatchId>) {
        let State { queue, subscribers, removals } = &mut *self.inotify.0.lock();
        for id in self.watches.lock().extract_if(|id| !wanted.contains(id)) {
            let others = subscribers.entry(id).or_default();
            others.retain(|other| !Arc::ptr_eq(other, &self.subscriber));
            if others.is_empty() {
                subscribers.remove(&id);
                *removals += 1;
                // It fails if the directory has gone, and its watch with it.
                queue.iter().for_each(|queue| _ = inotify::remove_watch(queue.get_ref(), id));
            }
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.keep_only(&HashSet::new());
    }
}
