//! Finds whether a copy has changes, and records what the host has at their paths, which makes the finding of later
//! conflicts exact. That is wanted whenever a command ends, so a small copy is checked at once and a large one later.
//!
//! Nothing is recorded beneath a directory that the host lacks, so no check looks there. A new `node_modules` is one name.

use std::io;
use std::os::fd::AsFd;
use std::sync::MutexGuard;

use rustix::fs;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{ErrorKind, Result};

use crate::base::UPPER;
use crate::baseline::{self, Baseline};
use crate::checked::{Checked, Stamps};
use crate::entry::{Entry, Trees};
use crate::layer::{BASELINE, Layer};
use crate::limits::{MAX_ENTRIES, SMALL_BASELINE_BYTES, SMALL_CONTENT_BYTES, SMALL_ENTRIES};
use crate::origin::Origins;
use crate::originals::Gathered;
use crate::path::RelPath;
use crate::scan::differs;
use crate::tree::{self, Access, Node, Tree};
use crate::walk::{Skip, Walk};
use crate::{Workspace, disk, json_file};

const DRAFT: &str = "baseline.draft";

impl Layer {
    /// Whether there is anything to apply, however long that takes to find.
    pub fn check(&self, workspace: Workspace<'_>) -> Result<bool> {
        Ok(self.check_within(workspace, Effort::Any)?.unwrap_or(true))
    }

    /// As [`Self::check`], but gives up with `None` after a millisecond or two of work.
    pub fn check_if_small(&self, workspace: Workspace<'_>) -> Result<Option<bool>> {
        let checked = match self.check_within(workspace, Effort::Small) {
            Err(error) if error.kind == ErrorKind::LimitExceeded => None,
            checked => checked?,
        };
        self.checks.set_large(checked.is_none());
        Ok(checked)
    }

    /// As [`Self::check`], beside commands and other calls: it keeps none of them waiting, and changes no mode. It gives
    /// way with `None` to a call that is under way, or that reads or replaces all the changes. Run one at a time.
    pub fn check_in_background(&self, workspace: Workspace<'_>) -> Result<Option<bool>> {
        let (mut trees, epoch) = {
            let Some(_guard) = self.try_lock() else { return Ok(None) };
            self.refuse_interrupted()?;
            (self.trees(workspace.directory, Access::AsIs)?, self.checks.epoch())
        };
        let mut check = || {
            let Some(found) = self.look(&mut trees, workspace, Effort::During(epoch))? else { return Ok(None) };
            let saved = found.baseline.as_ref().map_or(Ok(()), |baseline| {
                let saved = self.save_during(epoch, baseline);
                // A draft that is left would keep the last room of a full disk.
                saved.and(tree::remove_all(&self.directory, DRAFT)).step("write the sandbox's baseline")
            });
            self.lock_during(epoch).map(|_guard| self.conclude(found, saved)).transpose()
        };
        // An error may only mean that the files were taken away from under it.
        check().or_else(|error| if self.checks.epoch() == epoch { Err(error) } else { Ok(None) })
    }

    /// Whether the last check found the copy too large for [`Self::check_if_small`]. It does not block.
    pub fn is_large(&self) -> bool {
        self.checks.is_large()
    }

    /// The answer of the last check, if the sandbox has done nothing since that another would record or answer
    /// otherwise. It waits for no other call.
    pub fn last_check(&self) -> Option<bool> {
        let last = self.checks.last().clone()?;
        let mut upper = Tree::open(&self.directory, UPPER, Access::AsIs).ok()?;
        last.stamps.hold(&mut upper).then_some(last.has_changes)
    }

    /// Whether there is anything to apply. It stops at the first change, records nothing, and waits for no other call.
    pub fn peek(&self, workspace: Workspace<'_>) -> Result<bool> {
        self.refuse_interrupted()?;
        let mut trees = self.trees(workspace.directory, Access::AsIs)?;
        let mut walk = Walk::new(&trees, workspace.xattrs, Skip::Added);
        while let Some(entries) = walk.next(&mut trees)? {
            for entry in entries.iter().filter(|entry| entry.is_change()) {
                if differs(&mut trees, entry)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn check_within(&self, workspace: Workspace<'_>, effort: Effort) -> Result<Option<bool>> {
        let _guard = self.lock();
        self.checks.interrupt();
        self.finish_interrupted(workspace.directory)?;
        let mut trees = self.trees(workspace.directory, Access::Read)?;
        let Some(found) = self.look(&mut trees, workspace, effort)? else { return Ok(None) };
        let saved = found.baseline.as_ref().map_or(Ok(()), |it| json_file::save(&self.directory, BASELINE, it));
        self.conclude(found, saved).map(Some)
    }

    /// It writes nothing. `None` if it would take more than `effort`.
    fn look(&self, trees: &mut Trees, workspace: Workspace<'_>, effort: Effort) -> Result<Option<Found>> {
        let step = "open the sandbox's changes";
        let goes_on = |is_large: bool| match effort {
            Effort::Any => true,
            Effort::Small => !is_large,
            Effort::During(epoch) => self.checks.epoch() == epoch,
        };
        let stored = Node::at(self.directory.as_fd(), BASELINE.as_bytes()).step(step)?;
        let mut is_large = stored.is_some_and(|stored| stored.size > SMALL_BASELINE_BYTES);
        if !goes_on(is_large) {
            return Ok(None);
        }
        let (baseline, mut stamps) = (Baseline::load(self)?, Stamps::begin());
        stamps.add(&RelPath::default(), trees.upper.node(&RelPath::default()).step(step)?.unwrap_or_default());
        let mut walk = Walk::new(trees, workspace.xattrs, Skip::Added);
        walk.max_names = if effort == Effort::Small { SMALL_ENTRIES } else { MAX_ENTRIES };
        let (mut entries, mut has_changes, mut content_bytes) = (Vec::new(), false, 0u64);
        while let Some(listed) = walk.next(trees)? {
            for entry in listed {
                // Once one change is known, a recorded path has nothing more to tell, whatever its content.
                let needs_comparing = !has_changes || !baseline.seen.contains_key(&entry.path);
                content_bytes =
                    content_bytes.saturating_add(if needs_comparing { bytes_to_compare(&entry) } else { 0 });
                is_large |= walk.names > SMALL_ENTRIES || content_bytes > SMALL_CONTENT_BYTES;
                if !goes_on(is_large) {
                    return Ok(None);
                }
                let is_different = !needs_comparing || differs(trees, &entry)?;
                let is_first_change = !has_changes && is_different && entry.is_change();
                let is_watched = if entry.is_dir() { entry.was_dir() } else { !is_different || is_first_change };
                if let Some(new) = entry.new.filter(|_| is_watched && entry.saved.is_none() && entry.source.is_none()) {
                    stamps.add(&entry.path, new);
                }
                has_changes |= is_first_change;
                entries.extend(is_different.then_some(entry));
            }
        }
        entries.sort_unstable_by(|one, other| one.path.cmp(&other.path));
        let origins = Origins { xattrs: workspace.xattrs, stacked: &walk.stacked };
        let baseline = baseline::find_conflicts(baseline, &mut entries, trees, &origins)?;
        let originals = self.gather_originals(&entries, &mut trees.host);
        Ok(Some(Found { baseline, originals, is_large, checked: Checked { has_changes, stamps } }))
    }

    /// `saved` is how the saving of the baseline went. On a full disk the earlier one stays, until the next check.
    fn conclude(&self, Found { originals, is_large, checked, .. }: Found, saved: Result<()>) -> Result<bool> {
        self.keep_originals(originals);
        let has_changes = checked.has_changes;
        self.checks.set_large(is_large);
        *self.checks.last() = saved.is_ok().then(|| checked.into());
        saved.or_else(|error| if disk::is_full(&error) { Ok(()) } else { Err(error) }).map(|()| has_changes)
    }

    /// Holds the lock only to make a name and to rename it.
    fn save_during(&self, epoch: u64, baseline: &Baseline) -> io::Result<()> {
        let directory = &self.directory;
        tree::remove_all(directory, DRAFT)?;
        let Some(draft) = self.lock_during(epoch).map(|_guard| tree::create(directory, DRAFT)) else { return Ok(()) };
        json_file::fill(draft?, baseline)?.sync_all()?;
        Ok(self.lock_during(epoch).map_or(Ok(()), |_guard| fs::renameat(directory, DRAFT, directory, BASELINE))?)
    }

    fn lock_during(&self, epoch: u64) -> Option<MutexGuard<'_, ()>> {
        Some(self.lock()).filter(|_| self.checks.epoch() == epoch)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Effort {
    Any,
    Small,
    /// Any, for as long as this epoch lasts.
    During(u64),
}

struct Found {
    /// If there is anything new to record.
    baseline: Option<Baseline>,
    originals: Gathered,
    is_large: bool,
    checked: Checked,
}

/// How much may have to be read to tell the sandbox's file from the host's.
fn bytes_to_compare(entry: &Entry) -> u64 {
    entry.old.zip(entry.new).filter(|(old, new)| !new.is_dir() && old.size == new.size).map_or(0, |(_, new)| new.size)
}
