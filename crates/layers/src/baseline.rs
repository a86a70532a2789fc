//! Finds conflicts: whether the host changed a path since the sandbox was made, without ever scanning the whole
//! workspace.
//!
//! The baseline starts as one instant: a file whose change time is not before it has changed. Each scan then
//! records what the host has at the paths that the sandbox changed, and each apply what it left there, and from then
//! on those paths are held against the record. A deletion leaves no time behind, so before there is a record it is
//! inferred: the sandbox's file was copied up, the host has none, and the host's directory has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::fs::{self, Timespec, Timestamps};
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::files::FileType;
use serde::{Deserialize, Serialize};

use crate::entry::{self, Entry, Trees};
use crate::layer::{BASELINE, Layer};
use crate::limits::{MAX_ENTRIES, MAX_PATH_BYTES};
use crate::origin::Origins;
use crate::path::RelPath;
use crate::tree::{self, Node, Time, Tree};
use crate::{disk, json_file};

#[derive(Serialize, Deserialize)]
pub struct Baseline {
    pub since: Time,
    pub seen: BTreeMap<RelPath, Seen>,
}

/// What the host had at a path.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Seen {
    Absent,
    Present(Node),
    Conflict,
}

impl Seen {
    pub fn of(node: Option<Node>) -> Self {
        node.map_or(Self::Absent, Self::Present)
    }

    fn matches(self, now: Option<Node>) -> bool {
        match (self, now) {
            (Self::Absent, None) => true,
            // Replacing one hard link of a file updates the ctime of its other links.
            (Self::Present(then), Some(now)) => {
                now.is_still(&then) && (now.is_dir() || now.changed == then.changed || now.links != then.links)
            }
            _ => false,
        }
    }
}

impl Baseline {
    /// A baseline that accepts the host's files as they are now. `directory` is one of ours, and is touched to read the
    /// filesystem's clock.
    pub fn now(directory: impl AsFd) -> Result<Self> {
        Ok(Self { since: next_file_time(directory).step("read the file-time clock")?, seen: BTreeMap::new() })
    }

    pub fn load(layer: &Layer) -> Result<Self> {
        json_file::load(&layer.directory, BASELINE)
    }

    /// Saves the baseline. On a full disk the earlier one stays, so that the changes can still be reviewed and
    /// discarded; some paths that this one accepts then show as conflicts.
    pub fn save(&self, layer: &Layer) -> Result<()> {
        json_file::save(&layer.directory, BASELINE, self)
            .or_else(|error| if disk::is_full(&error) { Ok(()) } else { Err(error) })
    }

    /// A filesystem that keeps whole seconds cannot tell before from after within one, so that counts as after.
    fn is_recent(&self, time: Time) -> bool {
        time >= self.since || time == (self.since.0, 0)
    }

    /// Whether the host has renamed a directory to `path`, or to one above it. That leaves its files' times alone.
    fn was_moved_in(&self, host: &mut Tree, path: &RelPath) -> io::Result<bool> {
        let mut above = (RelPath::default(), host.node(&RelPath::default())?.unwrap_or_default());
        for path in path.prefixes() {
            let Some(directory) = host.node(&path)? else { break };
            let is_another = match self.seen.get(&path) {
                Some(Seen::Present(then)) => then.inode != directory.inode,
                // Adding an entry to a directory updates its ctime and its mtime. Renaming the directory updates only
                // its ctime.
                _ => self.is_recent(directory.changed) && directory.changed != directory.modified,
            };
            if is_another && self.had_names_changed(&above.0, &above.1) {
                return Ok(true);
            }
            above = (path, directory);
        }
        Ok(false)
    }

    fn had_names_changed(&self, path: &RelPath, directory: &Node) -> bool {
        match self.seen.get(path) {
            Some(Seen::Present(then)) => then.modified != directory.modified,
            _ => self.is_recent(directory.changed),
        }
    }
}

/// Sets each entry's `conflict`, and returns the baseline to save if any path is seen for the first time.
pub fn find_conflicts(
    mut baseline: Baseline,
    entries: &mut [Entry],
    trees: &mut Trees,
    origins: &Origins<'_>,
) -> Result<Option<Baseline>> {
    // A renamed file was copied up too, but keeps the size and time of one that is gone from its place.
    let moved: BTreeSet<_> = entries.iter().filter_map(|entry| entry.old).map(|old| (old.size, old.modified)).collect();
    let (mut unrecorded, mut suspects) = (Vec::new(), Vec::new());
    let mut moved_in: Option<(RelPath, bool)> = None;
    let mut holder: Option<(RelPath, Option<Node>)> = None;
    for (index, entry) in entries.iter_mut().enumerate() {
        if let Some(seen) = baseline.seen.get(&entry.path) {
            entry.conflict |= !seen.matches(entry.old);
        } else if let Some(old) = entry.old {
            let parent = entry.path.parent();
            if moved_in.as_ref().is_none_or(|(asked, _)| *asked != parent) {
                let answer =
                    baseline.was_moved_in(&mut trees.host, &parent).step_with(|| format!("look at {parent}"))?;
                moved_in = Some((parent, answer));
            }
            entry.conflict |= baseline.is_recent(old.changed) || matches!(moved_in, Some((_, true)));
            unrecorded.push(index);
        } else {
            let parent = entry.path.parent();
            if holder.as_ref().is_none_or(|(asked, _)| *asked != parent) {
                holder = Some((parent.clone(), trees.host.node(&parent).step_with(|| format!("look at {parent}"))?));
            }
            let Some(directory) = holder.as_ref().and_then(|(_, node)| node.filter(Node::is_dir)) else { continue };
            unrecorded.push(index);
            let may_be_a_copy =
                |new: Node| new.is_dir() || new.kind == FileType::File && !moved.contains(&(new.size, new.modified));
            if entry.source.is_none()
                && entry.new.is_some_and(may_be_a_copy)
                && baseline.had_names_changed(&parent, &directory)
            {
                suspects.push(index);
            }
        }
    }
    let are_hosts = origins.are_hosts(trees, &Vec::from_iter(suspects.iter().map(|index| &entries[*index])))?;
    for (index, is_hosts) in suspects.into_iter().zip(are_hosts) {
        entries[index].conflict |= is_hosts;
    }
    if unrecorded.is_empty() {
        return Ok(None);
    }
    if baseline.seen.len() > MAX_ENTRIES || baseline.seen.keys().map(RelPath::len).sum::<usize>() > MAX_PATH_BYTES {
        // The entries may leave out what is beneath an added directory.
        let find = |path: &RelPath| entry::position(entries, path).map(|index| &entries[index]);
        let is_added = |path: RelPath| find(&path).is_some_and(|entry| entry.is_dir() && !entry.was_dir());
        baseline
            .seen
            .retain(|path, seen| find(path).is_some() || *seen != Seen::Absent && path.prefixes().any(is_added));
    }
    for entry in unrecorded.into_iter().map(|index| &entries[index]) {
        baseline.seen.insert(entry.path.clone(), if entry.conflict { Seen::Conflict } else { Seen::of(entry.old) });
    }
    Ok(Some(baseline))
}

/// A time later than that of every change made so far, and no later than that of any to come.
///
/// File times come from a clock that may tick only every few milliseconds, so this touches a directory until its
/// time moves. Since Linux 6.13 it moves at once.
pub fn next_file_time(directory: impl AsFd) -> io::Result<Time> {
    let directory = tree::open_directory(directory, ".")?.into();
    let touch = || {
        let now = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
        fs::futimens(&directory, &Timestamps { last_access: now, last_modification: now })?;
        Node::of(&directory).map(|node| node.changed)
    };
    let first = touch()?;
    loop {
        match touch()? {
            time if time != first => return Ok(time),
            _ => std::thread::sleep(Duration::from_micros(250)),
        }
    }
}
