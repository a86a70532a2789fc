//! The caches that are kept for each workspace.
//!
//! Each workspace has a slot in `caches`, named by a hash of its path. The slot's `files` mirrors the sandbox's paths,
//! and is a lower layer of the overlays that sandboxes see. `staging` exists only while it is being changed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, OFlags};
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
use crate::slot::{FILES, Record, Slot, Writer};
use crate::{measure, merge, stage};

const CACHES: &str = "caches";
const STAGING: &str = "staging";
const KEEP: &str = "keep this workspace's caches";

/// One workspace's caches. They are not pruned while this exists.
#[derive(Debug)]
pub struct Caches(Slot);

#[derive(Serialize, Deserialize)]
struct Meta {
    /// Only for people to read.
    workspace: String,
    /// What `files` counts for against the room.
    bytes: u64,
}

impl Caches {
    /// Notes that they are in use. `None` if the workspace has none, or they cannot be read.
    pub fn open(state: &Path, workspace: &Path) -> Option<Self> {
        let slot = Slot::open(state.join(CACHES).join(key(workspace))).ok()??;
        (slot.start_using().ok()? && matches!(slot.load::<Meta>(), Ok(Record::Found(_)))).then(|| {
            slot.touch();
            Self(slot)
        })
    }

    /// The directory that holds what is kept for the sandbox's path `at`, if anything is. An `O_PATH` descriptor.
    pub fn dir(&self, at: &Path) -> Option<OwnedFd> {
        let path: PathBuf = [FILES.as_ref()].into_iter().chain(beneath::split(at)?).collect();
        beneath::open(&self.0, path, OFlags::PATH | OFlags::DIRECTORY).ok()
    }
}

impl Drop for Caches {
    /// A sandbox may have run for weeks.
    fn drop(&mut self) {
        self.0.touch();
    }
}

/// Adds what a sandbox wrote to its workspace's caches, which may then hold up to `room` bytes.
///
/// If both do not fit, the old content makes way for the new, but only if no [`Caches`] of this workspace exists. So
/// drop the sandbox's own first.
pub fn keep(state: &Path, workspace: &Path, tmpfs: BorrowedFd<'_>, written: &[Written], room: u64) -> Result<()> {
    if room == 0 {
        return Ok(());
    }
    let (root, key) = (scan::scan(tmpfs, written)?, || key(workspace));
    if !(root.has_content() || root.has_removals() && state.join(CACHES).join(key()).exists()) {
        return Ok(());
    }
    if root.charge() > room {
        let cause = format!("the {} that the sandbox wrote pass their room of {}", mib(root.charge()), mib(room));
        return Err(not_kept(&cause, "raise `limits.caches`"));
    }
    let (slot, writer) = Slot::open_to_write(state, CACHES, &key()).step(KEEP)?;
    add(&slot, &writer, workspace, &root, room)?;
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

fn add(slot: &Slot, writer: &Writer, workspace: &Path, root: &Directory, room: u64) -> Result<()> {
    let recorded = match slot.load::<Meta>().step(KEEP)? {
        Record::Later(version) => {
            return Err(Error::unsupported(format!(
                "this workspace's caches have format {version}; use a newer sandboxd"
            )));
        }
        Record::Found(meta) if Status::at(slot, STAGING).step(KEEP)?.is_none() => Some(meta.bytes),
        // The last change was interrupted, or there was none.
        _ => None,
    };
    let stored = recorded.unwrap_or_else(|| measure::tree(slot, FILES, measure::charge));
    let save = |bytes| slot.save(writer, &Meta { workspace: workspace.to_string_lossy().into(), bytes });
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
        bytes = added;
    }

    let staging = beneath::make_directory(slot, STAGING).step(KEEP)?;
    // A failed copy has changed nothing yet, and must not hold on to the last space of a full disk.
    stage::stage(root, staging.as_fd(), FILES).inspect_err(|_| drop(remove_all(slot, STAGING))).step(KEEP)?;
    merge::merge(root, staging.as_fd(), slot.as_fd(), FILES).step(KEEP)?;
    save(bytes).and_then(|()| remove_all(slot, STAGING)).step(KEEP)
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
        slot.save(&writer, &Meta { bytes: measure::tree(slot, FILES, measure::charge), ..meta })?;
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
        Record::Missing | Record::Damaged => {
            Some(Meta { workspace: slot.name(), bytes: measure::tree(slot, FILES, measure::charge) })
        }
    })
}

fn item(slot: &Slot) -> io::Result<Option<Item>> {
    let Some(Meta { workspace: name, bytes }) = summary(slot)? else { return Ok(None) };
    Ok(Some(Item { kind: Kind::Cache, name, bytes, last_used: slot.last_used()?, is_in_use: slot.is_in_use()? }))
}

/// How much can be written before the disk is down to its reserve.
fn spare_disk(slot: &Slot) -> io::Result<u64> {
    let disk = fs::fstatvfs(slot)?;
    let [free, size] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
    // A filesystem that has no bound, such as ramfs, reports no blocks at all.
    Ok(if size == 0 { u64::MAX } else { free.saturating_sub(DISK_RESERVE_BYTES.min(size / 10)) })
}

fn key(workspace: &Path) -> String {
    format!("{:.32x}", Sha256::digest(workspace.as_os_str().as_encoded_bytes()))
}

fn not_kept(cause: &str, way_out: &str) -> Error {
    Error::limit(format!("nothing was added to this workspace's caches: {cause}; {way_out}"))
}

fn mib(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
