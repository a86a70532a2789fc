//! Counts changes to host files and directories. All of a worker's sandboxes share one inotify instance, since a
//! user may have only 128.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use sandboxd_policy::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use crate::{deadline, limits};

/// The most events that are read at a time: the default length of the kernel's queue.
const EVENTS: usize = 16384;

/// The rest between two reads in the background, so that a sandbox cannot wake the worker for each file that it makes.
const REST: Duration = Duration::from_millis(10);

/// The rest while no running sandbox watches anything. Files of no concern then cost the worker next to nothing.
const IDLE_REST: Duration = Duration::from_secs(1);

/// How often a watch is added again because another was removed meanwhile, before the directory is polled instead.
const RETRIES: usize = 8;

/// What happens when a name in a directory comes to stand for another file, or for none.
const NAMING: ReadFlags =
    ReadFlags::CREATE.union(ReadFlags::DELETE).union(ReadFlags::MOVED_FROM).union(ReadFlags::MOVED_TO);

/// The kernel's number for a watched file or directory.
type WatchId = i32;

#[derive(Default)]
pub struct Inotify {
    state: Mutex<State>,
    /// How many subscriptions are [`Urgency::Prompt`].
    prompt: watch::Sender<usize>,
}

/// How soon a subscription must hear of a change that nobody asks about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    Prompt,
    Idle,
}

#[derive(Default)]
struct State {
    /// Made on first use.
    queue: Option<Arc<AsyncFd<OwnedFd>>>,
    subscribers: HashMap<WatchId, Vec<Subscriber>>,
    /// How many watches have been removed so far.
    removals: u64,
}

/// One subscription's part in one watch.
struct Subscriber {
    changes: watch::Sender<u64>,
    /// The events that count: of the watched file itself, of any name in it, of any directory in it, and of certain names.
    own: ReadFlags,
    entries: ReadFlags,
    subdirectories: ReadFlags,
    names: HashMap<Vec<u8>, ReadFlags>,
}

/// A set of watched files and directories, with a count that rises when one of them changes.
pub struct Subscription {
    inotify: Arc<Inotify>,
    urgency: Urgency,
    changes: watch::Sender<u64>,
    watches: Mutex<HashSet<WatchId>>,
}

impl Inotify {
    /// Its count starts at [`Subscription::FIRST_COUNT`].
    pub fn subscribe(self: &Arc<Self>, urgency: Urgency) -> Subscription {
        self.prompt.send_modify(|count| *count += usize::from(urgency == Urgency::Prompt));
        let changes = watch::Sender::new(Subscription::FIRST_COUNT);
        Subscription { inotify: self.clone(), urgency, changes, watches: Mutex::default() }
    }

    fn queue(self: &Arc<Self>, state: &mut State) -> io::Result<Arc<AsyncFd<OwnedFd>>> {
        if let Some(queue) = &state.queue {
            return Ok(queue.clone());
        }
        let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let (queue, inotify) = (Arc::new(sandboxd_ipc::watch(queue, tokio::io::Interest::READABLE)?), self.clone());
        state.queue = Some(queue.clone());
        let readable = queue.clone();
        tokio::spawn(async move {
            while let Ok(mut ready) = readable.readable().await {
                if inotify.read_events() {
                    ready.clear_ready();
                }
                tokio::time::sleep(REST).await;
                deadline::within(IDLE_REST, inotify.prompt.subscribe().wait_for(|count| *count > 0)).await;
            }
        });
        Ok(queue)
    }

    /// Returns whether the queue is empty.
    fn read_events(&self) -> bool {
        let state = self.state.lock();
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
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            let subscribers = state.subscribers.get(&event.wd()).into_iter().flatten();
            subscribers.filter(|it| it.wants(name, event.events())).for_each(Subscriber::count_change);
        }
        false
    }
}

impl Subscriber {
    fn new(changes: watch::Sender<u64>) -> Self {
        let none = ReadFlags::empty();
        Self { changes, own: none, entries: none, subdirectories: none, names: HashMap::new() }
    }

    fn wants(&self, name: Option<&OsStr>, events: ReadFlags) -> bool {
        let Some(name) = name else { return events.intersects(self.own) };
        let is_wanted = |wanted: &ReadFlags| events.intersects(*wanted);
        is_wanted(&self.entries)
            || (events.contains(ReadFlags::ISDIR) && events.intersects(self.subdirectories))
            || folded(name)
                .map_or_else(|| self.names.values().any(is_wanted), |name| self.names.get(&name).is_some_and(is_wanted))
    }

    fn want(&mut self, name: &OsStr, events: ReadFlags) {
        *folded(name).map_or(&mut self.entries, |name| self.names.entry(name).or_insert(events)) |= events;
    }

    fn count_change(&self) {
        self.changes.send_modify(|count| *count += 1);
    }
}

/// A directory may ignore case. `None` for a name beyond ASCII, which may then equal any other.
fn folded(name: &OsStr) -> Option<Vec<u8>> {
    name.is_ascii().then(|| name.as_bytes().to_ascii_lowercase())
}

impl Subscription {
    pub const FIRST_COUNT: u64 = 1;

    /// Watches one input of a policy. This blocks.
    pub fn watch(&self, path: &Path, interest: Interest<'_>) -> io::Result<()> {
        let written = ReadFlags::MODIFY | ReadFlags::CLOSE_WRITE;
        let events = match interest {
            Interest::Attributes => ReadFlags::ATTRIB,
            Interest::Name(_) | Interest::Subdirectories => NAMING | ReadFlags::ATTRIB,
            Interest::Entries => NAMING,
            Interest::Content => written,
        };
        let choose = |subscriber: &mut Subscriber| match interest {
            Interest::Attributes | Interest::Content => subscriber.own |= events | ReadFlags::IGNORED,
            Interest::Name(name) => subscriber.want(name, events),
            Interest::Subdirectories => subscriber.subdirectories |= NAMING,
            Interest::Entries => subscriber.entries |= events,
        };
        self.add(
            path,
            WatchFlags::from_bits_retain(events.bits()) | WatchFlags::DONT_FOLLOW,
            limits::WATCHED_INPUTS,
            choose,
        )
        .map(drop)
    }

    /// Runs `search`, and from then on watches only the directories that it has passed to its argument. A change is a
    /// subdirectory, or one of `files`, being made, written, renamed or removed.
    ///
    /// Also returns whether all of those could be watched. This blocks.
    pub fn watching<T>(
        &self,
        files: &[&str],
        search: impl FnOnce(&mut dyn FnMut(rustix::io::Result<OwnedFd>)) -> T,
    ) -> (T, bool) {
        let events = NAMING | ReadFlags::CLOSE_WRITE;
        let choose = |subscriber: &mut Subscriber| {
            subscriber.subdirectories = events;
            files.iter().for_each(|name| subscriber.want(name.as_ref(), events));
        };
        let add = |dir: rustix::io::Result<OwnedFd>| {
            let dir = dir?;
            self.add(
                sandbox_core::sys::fd_path(dir.as_fd()).as_ref(),
                WatchFlags::from_bits_retain(events.bits()),
                limits::WATCHED_DIRECTORIES,
                choose,
            )
        };
        let (mut wanted, mut is_complete) = (HashSet::new(), true);
        let found = search(&mut |dir| match add(dir) {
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
        // One of those that are left may be ours.
        if !self.inotify.read_events() {
            self.count_change();
        }
        *self.changes.borrow()
    }

    /// Counts a change that there was no event for.
    pub fn count_change(&self) {
        self.changes.send_modify(|count| *count += 1);
    }

    /// It also returns when the subscription is dropped.
    pub fn changed_since(&self, count: u64) -> impl Future<Output = ()> + use<> {
        let mut changes = self.changes.subscribe();
        async move { drop(changes.wait_for(|now| *now > count).await) }
    }

    /// It fails if the worker would have more than `most` watches. `choose` says which of the events count.
    fn add(
        &self,
        path: &Path,
        flags: WatchFlags,
        most: usize,
        choose: impl Fn(&mut Subscriber),
    ) -> io::Result<WatchId> {
        for _ in 0..RETRIES {
            let (queue, removals) = {
                let state = &mut *self.inotify.state.lock();
                (self.inotify.queue(state)?, state.removals)
            };
            // This can block on the directory's filesystem, so it must not hold the lock that the runtime takes.
            let id = inotify::add_watch(queue.get_ref(), path, flags | WatchFlags::MASK_ADD)?;
            let state = &mut *self.inotify.state.lock();
            let is_new = !state.subscribers.contains_key(&id);
            if is_new && state.removals != removals {
                // The watch that was removed may be this one.
                continue;
            }
            if is_new && state.subscribers.len() >= most {
                state.removals += 1;
                inotify::remove_watch(queue.get_ref(), id)?;
                break;
            }
            let subscribers = state.subscribers.entry(id).or_default();
            if self.watches.lock().insert(id) {
                subscribers.push(Subscriber::new(self.changes.clone()));
            }
            if let Some(ours) = subscribers.iter_mut().rev().find(|it| it.changes.same_channel(&self.changes)) {
                choose(ours);
            }
            return Ok(id);
        }
        Err(Errno::NOSPC.into())
    }

    fn keep_only(&self, wanted: &HashSet<WatchId>) {
        let State { queue, subscribers, removals } = &mut *self.inotify.state.lock();
        for id in self.watches.lock().extract_if(|id| !wanted.contains(id)) {
            let others = subscribers.entry(id).or_default();
            others.retain(|other| !other.changes.same_channel(&self.changes));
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
        self.inotify.prompt.send_modify(|count| *count -= usize::from(self.urgency == Urgency::Prompt));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_counts_in_any_spelling_that_a_directory_may_take_for_it() {
        let wants = |wanted: &str, seen: &str| {
            let mut subscriber = Subscriber::new(watch::Sender::new(0));
            subscriber.want(wanted.as_ref(), NAMING);
            subscriber.wants(Some(seen.as_ref()), ReadFlags::CREATE)
        };
        assert!(wants("hooks", "HOOKS") && wants("hooks", "hoo\u{212a}s") && wants("hoo\u{212a}s", "hooks"));
        assert!(!wants("hooks", "index"));
    }
}
