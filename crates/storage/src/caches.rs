//! The caches that are kept for each workspace.
//!
//! Each workspace has a slot in `caches`, named by [`Workspace`]'s hash. The slot's `files` mirrors the sandbox's paths,
//! and is a lower layer of the overlays that sandboxes see. `staging` exists only while it is being changed.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use sandboxd_layers::remove_all;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::beneath::{self, Status};
use crate::item::{Item, Kind};
use crate::limits::{DISK_RESERVE_BYTES, MAX_IDLE, MAX_TOTAL_BYTES};
pub use crate::scan::Written;
use crate::scan::{self, Directory};
use crate::shadows::{self, Watched};
use crate::slot::{FILES, Record, Slot, Writer};
use crate::{measure, merge, stage};

const CACHES: &str = "caches";
const STAGING: &str = "staging";
const KEEP: &str = "keep this workspace's caches";

/// Whose caches they are. Another directory at the same path, such as the next clone there, is another workspace.
#[derive(Debug, Clone)]
pub struct Workspace {
    name: String,
    key: String,
}

impl Workspace {
    /// With the directory's inode number, and the seconds and nanoseconds of its birth.
    pub fn new(path: &Path, (inode, seconds, nanoseconds): (u64, i64, u32)) -> Self {
        let hash = Sha256::new_with_prefix(format!("{inode} {seconds}.{nanoseconds:09} "));
        let hash = hash.chain_update(path.as_os_str().as_encoded_bytes()).finalize();
        Self { name: path.to_string_lossy().into(), key: format!("{hash:.32x}") }
    }

    /// Where its caches are, if it has any.
    pub fn slot(&self, state: &Path) -> PathBuf {
        state.join(CACHES).join(&self.key)
    }
}

/// One workspace's caches. They are not pruned while this exists.
#[derive(Debug)]
pub struct Caches {
    slot: Slot,
    watched: WatchedCaches,
    has_failed: AtomicBool,
}

/// By the path of each of the host's caches. One that is missing has yet to be compared with what is kept.
type WatchedCaches = BTreeMap<String, Watched>;

#[derive(Serialize, Deserialize)]
struct Meta {
    /// Only for people to read.
    workspace: String,
    /// What `files` counts for against the room.
    bytes: u64,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    watched: WatchedCaches,
}

impl Caches {
    /// Notes that they are in use. `None` if the workspace has none, or they cannot be read.
    pub fn open(state: &Path, workspace: &Workspace) -> Option<Self> {
        let slot = Slot::open(workspace.slot(state)).ok()??;
        let (true, Record::Found(Meta { watched, .. })) = (slot.start_using().ok()?, slot.load().ok()?) else {
            return None;
        };
        slot.touch();
        Some(Self { slot, watched, has_failed: false.into() })
    }

    /// Only keeps them from being pruned, for a caller that knows of any change to them. It waits for no lock.
    pub fn hold(state: &Path, workspace: &Workspace) -> Option<Self> {
        let slot = Slot::open(workspace.slot(state)).ok()??;
        slot.try_to_use().ok()?.then(|| Self { slot, watched: WatchedCaches::new(), has_failed: false.into() })
    }

    /// The files and directories in the host's cache `at` whose change times [`Self::dir_over`] looks at.
    pub fn compared(&self, at: &Path) -> impl Iterator<Item = PathBuf> {
        self.watched.get(&*at.to_string_lossy()).into_iter().flat_map(Watched::paths).map(move |path| at.join(path))
    }

    /// The directory that holds what is kept for the sandbox's path `at`, if anything is. An `O_PATH` descriptor.
    pub fn dir(&self, at: &Path) -> Option<OwnedFd> {
        let is_absent =
            |cause: &io::Error| matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory);
        open_kept(&self.slot, at)?.inspect_err(|cause| _ = self.has_failed.fetch_or(!is_absent(cause), Relaxed)).ok()
    }

    /// Whether a call has done without something that the next attempt may get.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// As [`Self::dir`], for a layer over the host's directory `host`. First removes the files that would hide newer
    /// ones there, but none in those of the sandbox's `caches` that are mounted beneath `at`.
    pub fn dir_over(&self, at: &Path, host: BorrowedFd<'_>, caches: &[&Path]) -> Option<OwnedFd> {
        let kept = self.dir(at)?;
        if !self.watched.get(&*at.to_string_lossy()).is_some_and(|watched| watched.is_unchanged(host)) {
            let inner = Vec::from_iter(caches.iter().filter_map(|path| path.strip_prefix(at).ok()));
            // A failure, as on a full disk, must not stop the start. The next one compares again.
            self.has_failed.fetch_or(self.drop_stale(at, kept.as_fd(), host, &inner).is_err(), Relaxed);
        }
        Some(kept)
    }

    fn drop_stale(&self, at: &Path, kept: BorrowedFd<'_>, host: BorrowedFd<'_>, inner: &[&Path]) -> io::Result<()> {
        let Some(writer) = self.slot.wait_to_write()? else { return Ok(()) };
        let Record::Found(mut meta) = self.slot.load::<Meta>()? else { return Ok(()) };
        let (watched, freed) = shadows::drop_stale(kept, host, inner);
        meta.bytes = meta.bytes.saturating_sub(freed);
        meta.watched.insert(at.to_string_lossy().into(), watched);
        self.slot.save(&writer, &meta)
    }
}

impl Drop for Caches {
    /// A sandbox may have run for weeks.
    fn drop(&mut self) {
        self.slot.touch();
    }
}

/// As [`Caches::dir`], without keeping them from being pruned.
pub fn kept_for(state: &Path, workspace: &Workspace, at: &Path) -> Option<OwnedFd> {
    kept_dir(&Slot::open(workspace.slot(state)).ok()??, at)
}

/// Adds what a sandbox wrote to its workspace's caches, which may then hold up to `room` bytes.
///
/// If both do not fit, the old content makes way for the new, but only if no [`Caches`] of this workspace exists. So
/// drop the sandbox's own first.
pub fn keep(state: &Path, workspace: &Workspace, tmpfs: BorrowedFd<'_>, written: &[Written], room: u64) -> Result<()> {
    if room == 0 {
        return Ok(());
    }
    let (before, mut watched) = (Slot::open(workspace.slot(state)).step(KEEP)?, WatchedCaches::new());
    let root = scan::scan(tmpfs, written, |Written { at, shows_host, .. }, upper, changes| {
        let kept = before.as_ref().and_then(|slot| kept_dir(slot, at));
        let more = shadows::trim(changes, upper, kept, shows_host.then(|| host_dir(at)).flatten());
        watched.extend(shows_host.then(|| (at.to_string_lossy().into(), more)));
    })?;
    if !(root.has_content() || root.has_removals() && before.is_some()) {
        return Ok(());
    }
    if root.charge() > room {
        let cause = format!("the {} that the sandbox wrote pass their room of {}", mib(root.charge()), mib(room));
        return Err(not_kept(&cause, "raise `limits.caches`"));
    }
    let (slot, writer) = Slot::open_to_write(state, CACHES, &workspace.key).step(KEEP)?;
    add(&slot, &writer, workspace, &root, watched, room)?;
    // The lock is held meanwhile, so that what was just kept is not what goes.
    expire(state);
    Ok(())
}

/// Removes the caches that have not been used for a long time, and the oldest while all together are too large.
pub fn expire(state: &Path) {
    // A failure is ignored: nothing depends on it, the next call tries again, and `prune` reports it.
    let _ = Slot::sweep(&state.join(CACHES));
    let Ok(slots) = Slot::all(state.join(CACHES)) else { return };
    let look = |slot: Slot| {
        let _ = sweep_staging(&slot);
        Some((slot.last_used().ok()?, summary(&slot).ok()??.bytes, slot.name()))
    };
    let mut found: Vec<_> = slots.flatten().filter_map(look).collect();
    found.sort();
    let mut total = found.iter().fold(0, |sum, (_, bytes, _)| bytes.saturating_add(sum));
    for (last_used, bytes, name) in found {
        if (total > MAX_TOTAL_BYTES || last_used.elapsed().is_ok_and(|idle| idle > MAX_IDLE))
            && let Ok(Some(slot)) = Slot::open(state.join(CACHES).join(name))
            && remove(&slot).unwrap_or(false)
        {
            total = total.saturating_sub(bytes);
        }
    }
}

/// Removes every workspace's caches. Returns those that it removed and, with `is_in_use`, those that it had to leave.
pub fn prune(state: &Path) -> Result<Vec<Item>> {
    let prune = || -> io::Result<_> {
        Slot::sweep(&state.join(CACHES))?;
        let mut items = Vec::new();
        for slot in Slot::all(state.join(CACHES))? {
            let slot = slot?;
            if let Some(item) = item(&slot)? {
                items.push(Item { is_in_use: !remove(&slot)?, ..item });
            }
        }
        Ok(items)
    };
    prune().step("remove the caches")
}

pub(crate) fn list(state: &Path) -> Result<Vec<Item>> {
    let item = |slot: io::Result<Slot>| slot.and_then(|slot| item(&slot)).transpose();
    Slot::all(state.join(CACHES)).and_then(|slots| slots.filter_map(item).collect()).step("list the caches")
}

fn kept_dir(slot: &Slot, at: &Path) -> Option<OwnedFd> {
    open_kept(slot, at)?.ok()
}

fn open_kept(slot: &Slot, at: &Path) -> Option<io::Result<OwnedFd>> {
    let path: PathBuf = [FILES.as_ref()].into_iter().chain(beneath::split(at)?).collect();
    Some(beneath::open(slot, path, OFlags::PATH | OFlags::DIRECTORY).map_err(Into::into))
}

/// `at` was free of links when the sandbox started.
fn host_dir(at: &Path) -> Option<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    fs::openat2(fs::CWD, at, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).ok()
}

fn add(
    slot: &Slot,
    writer: &Writer,
    workspace: &Workspace,
    root: &Directory,
    mut new: WatchedCaches,
    room: u64,
) -> Result<()> {
    let (mut recorded, mut watched) = match slot.load::<Meta>().step(KEEP)? {
        Record::Later(version) => {
            return Err(Error::unsupported(format!(
                "this workspace's caches have format {version}; use a newer sandboxd"
            )));
        }
        Record::Found(meta) if Status::at(slot, STAGING).step(KEEP)?.is_none() => (Some(meta.bytes), meta.watched),
        // The last change was interrupted, or there was none.
        _ => (None, WatchedCaches::new()),
    };
    let stored = recorded.unwrap_or_else(|| measure::tree(slot, FILES, measure::charge));
    let save_with = |bytes, watched| slot.save(writer, &Meta { workspace: workspace.name.clone(), bytes, watched });
    let save = |bytes| save_with(bytes, WatchedCaches::new());
    if recorded.is_none() {
        remove_all(slot, STAGING).and_then(|()| save(stored)).step(KEEP)?;
    }

    let added = root.charge();
    let mut bytes = stored.saturating_sub(merge::replaced(root, slot.as_fd(), FILES.as_ref())).saturating_add(added);
    let spare = spare_disk(slot).step(KEEP)?;
    let disk_is_full =
        || not_kept("the disk of the state directory is nearly full", "make room there, as with `sbx prune`");
    if bytes > room || bytes.saturating_sub(stored) > spare {
        if added.saturating_sub(stored) > spare {
            return Err(disk_is_full());
        }
        if !clear(slot, || save(0)).step(KEEP)? {
            let cause = format!("they would pass their room of {}, and another sandbox is using them", mib(room));
            let way_out = "raise `limits.caches`, or end that sandbox and run `sbx prune`";
            return Err(if bytes > room { not_kept(&cause, way_out) } else { disk_is_full() });
        }
        (bytes, recorded) = (added, None);
    }

    let staging = beneath::make_directory(slot, STAGING).step(KEEP)?;
    // A failed copy has changed nothing yet, and must not hold on to the last space of a full disk.
    stage::stage(root, staging.as_fd(), slot.as_fd(), FILES)
        .inspect_err(|_| drop(remove_all(slot, STAGING)))
        .step(KEEP)?;
    merge::merge(root, staging.as_fd(), slot.as_fd(), FILES).step(KEEP)?;
    let was_watched = watched.clone();
    // A sandbox that did not see a host's cache may have written beneath its path, so that one is compared again.
    watched.retain(|at, watched| new.remove(at).map(|more| watched.add(more)).is_some());
    // A build often rewrites just one small file, and saving the record would double its wait for the disk.
    if recorded == Some(bytes) && was_watched == watched {
        slot.touch();
    } else {
        save_with(bytes, watched).step(KEEP)?;
    }
    remove_all(slot, STAGING).step(KEEP)
}

/// Removes all the content, and calls `record` once it is out of sight. False if it is in use.
fn clear(slot: &Slot, record: impl FnOnce() -> io::Result<()>) -> io::Result<bool> {
    if slot.if_unused(|| beneath::if_present(fs::renameat(slot, FILES, slot, STAGING)))?.is_none() {
        return Ok(false);
    }
    record()?;
    remove_all(slot, STAGING).map(|()| true)
}

/// Clears away what an interrupted `keep` left, and counts again.
fn sweep_staging(slot: &Slot) -> io::Result<()> {
    if Status::at(slot, STAGING)?.is_some()
        && let Some(writer) = slot.try_to_write()?
        && let Record::Found(meta) = slot.load::<Meta>()?
    {
        slot.save(&writer, &measured(slot, meta.workspace))?;
        remove_all(slot, STAGING)?;
    }
    Ok(())
}

/// False if the caches are in use, or are being added to.
fn remove(slot: &Slot) -> io::Result<bool> {
    slot.try_to_write()?.map_or(Ok(false), |writer| slot.remove(&writer))
}

/// `None` for the caches of a later release, which are left alone.
fn summary(slot: &Slot) -> io::Result<Option<Meta>> {
    Ok(match slot.load()? {
        Record::Found(meta) => Some(meta),
        Record::Later(_) => None,
        Record::Missing | Record::Damaged => Some(measured(slot, slot.name())),
    })
}

/// A record for content that may not match the stored one.
fn measured(slot: &Slot, workspace: String) -> Meta {
    Meta { workspace, bytes: measure::tree(slot, FILES, measure::charge), watched: WatchedCaches::new() }
}

fn item(slot: &Slot) -> io::Result<Option<Item>> {
    let Some(Meta { workspace: name, bytes, .. }) = summary(slot)? else { return Ok(None) };
    Ok(Some(Item { kind: Kind::Cache, name, bytes, last_used: slot.last_used()?, is_in_use: slot.is_in_use()? }))
}

/// How much can be written before the disk is down to its reserve.
fn spare_disk(slot: &Slot) -> io::Result<u64> {
    let disk = fs::fstatvfs(slot)?;
    let [free, size] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
    // A filesystem that has no bound, such as ramfs, reports no blocks at all.
    Ok(if size == 0 { u64::MAX } else { free.saturating_sub(DISK_RESERVE_BYTES.min(size / 10)) })
}

fn not_kept(cause: &str, way_out: &str) -> Error {
    Error::limit(format!("nothing was added to this workspace's caches: {cause}; {way_out}"))
}

fn mib(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
