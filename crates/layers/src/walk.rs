//! Goes through the paths at which the sandbox may differ from the host, one directory at a time.
//!
//! A host directory is read only if the sandbox deleted, replaced or renamed it.

use std::collections::BTreeMap;
use std::io;

use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use crate::entry::{Entry, Place, Trees};
use crate::limits::{MAX_DEPTH, MAX_ENTRIES, MAX_PATH_BYTES};
use crate::overlay_xattrs::ReadXattrs;
use crate::path::RelPath;
use crate::stack::{Lookup, Merged};

pub struct Walk<'a> {
    waiting: Vec<Visit>,
    xattrs: &'a ReadXattrs<'a>,
    skip: Skip,
    /// With more names than this, the walk fails.
    pub max_names: usize,
    pub names: usize,
    bytes: usize,
    /// The paths so far that more than one of the copy's layers has, each with its versions, top first.
    pub stacked: BTreeMap<RelPath, Vec<Place>>,
}

/// The directories whose content is left out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Skip {
    Nothing,
    /// Those that only the host has.
    Removed,
    /// Those that only the sandbox has, and in one layer.
    Added,
}

/// A path that is a directory on either side.
struct Visit {
    path: RelPath,
    merged: Merged,
    is_on_host: bool,
}

impl<'a> Walk<'a> {
    pub fn new(trees: &Trees, xattrs: &'a ReadXattrs<'a>, skip: Skip) -> Self {
        let top = Visit { path: RelPath::default(), merged: Merged::top(trees), is_on_host: true };
        Self { waiting: vec![top], xattrs, skip, max_names: MAX_ENTRIES, names: 0, bytes: 0, stacked: BTreeMap::new() }
    }

    /// The entries of the next directory, whether they differ or not. A directory comes before its content.
    pub fn next(&mut self, trees: &mut Trees) -> Result<Option<Vec<Entry>>> {
        let Some(visit) = self.waiting.pop() else { return Ok(None) };
        let (mut entries, mut directories) = (Vec::new(), Vec::new());
        for (name, holders) in names(trees, &visit, self.max_names + 1).step_with(|| format!("list {}", visit.path))? {
            let path = visit.path.join(&name);
            let places = holders.into_iter().map(|part| Place { layer: part.layer, path: part.path.join(&name) });
            let places = Vec::from_iter(places);
            let entry = entry(trees, &visit, &path, places.first()).step_with(|| format!("look at {path}"))?;
            self.count(&entry)?;
            if entry.is_dir() && entry.source.is_none() {
                directories.extend(places.iter().cloned());
            }
            if places.len() > 1 {
                self.stacked.insert(path, places);
            }
            entries.push(entry);
        }
        entries.retain(|entry| entry.old.is_some() || entry.new.is_some());
        let mut lookup = Lookup::new(self.xattrs);
        lookup.prefetch(trees, directories)?;
        for entry in &mut entries {
            let merged = match &entry.source {
                None if entry.is_dir() => lookup.directory(trees, &visit.merged, entry.path.name())?,
                Some(source) if entry.is_dir() => Merged { lower: Some(source.clone()), ..Merged::default() },
                _ if entry.was_dir() && self.skip != Skip::Removed => Merged::default(),
                _ => continue,
            };
            if let Some(lower) = merged.lower.as_ref().filter(|lower| merged.is_hosts_renamed && **lower != entry.path)
            {
                // The host has moved or deleted a directory that the sandbox renamed.
                entry.conflict = trees.host.find(lower).step_with(|| format!("open {lower}"))?.is_none();
            }
            if self.skip != Skip::Added || entry.was_dir() || merged.parts.len() > 1 {
                self.waiting.push(Visit { path: entry.path.clone(), merged, is_on_host: entry.was_dir() });
            }
        }
        Ok(Some(entries))
    }

    fn count(&mut self, entry: &Entry) -> Result<()> {
        let elsewhere = entry.source.as_ref().or(entry.saved.as_ref().map(|place| &place.path));
        self.names += 1;
        self.bytes += entry.path.len().max(elsewhere.map_or(0, RelPath::len));
        let excess = if entry.path.names().count() > MAX_DEPTH {
            format!("are more than {MAX_DEPTH} directories deep")
        } else if self.names > self.max_names || self.bytes > MAX_PATH_BYTES {
            format!("have more than {} paths, or {} MiB of them", self.max_names, MAX_PATH_BYTES >> 20)
        } else {
            return Ok(());
        };
        let top = entry.path.prefixes().next().unwrap_or_default();
        Err(Error::limit(format!("the changes {excess}, under {top}; remove some in the sandbox, or discard them all")))
    }
}

/// The names at which the two sides may differ, each with the parts of the directory that have it. Once there
/// are `limit` of them, others may be left out.
fn names<'a>(trees: &mut Trees, visit: &'a Visit, limit: usize) -> io::Result<BTreeMap<Vec<u8>, Vec<&'a Place>>> {
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for part in &visit.merged.parts {
        for name in trees.layer(part.layer).some_names(&part.path, limit)? {
            names.entry(name).or_default().push(part);
        }
        if names.len() >= limit {
            break;
        }
    }
    if visit.merged.lower.as_ref() != Some(&visit.path) {
        for directory in visit.merged.lower.iter().chain([&visit.path]) {
            for name in trees.host.some_names(directory, limit)? {
                names.entry(name).or_default();
            }
        }
    }
    Ok(names)
}

/// `top` is the highest of the copy's layers that had the name.
fn entry(trees: &mut Trees, visit: &Visit, path: &RelPath, top: Option<&Place>) -> io::Result<Entry> {
    let old = if visit.is_on_host { trees.host.node(path)? } else { None };
    let own = top.map(|place| trees.layer(place.layer).node(&place.path)).transpose()?.flatten();
    let (new, source) = match (own, &visit.merged.lower) {
        (None, Some(lower)) => {
            let source = lower.join(path.name());
            (trees.host.node(&source)?, Some(source))
        }
        (own, _) => (own, None),
    };
    let new = new.filter(|node| !node.whiteout);
    let saved = top.filter(|place| place.layer > 0 && new.is_some() && source.is_none()).cloned();
    Ok(Entry { source: source.filter(|_| new.is_some()), saved, ..Entry::new(path.clone(), old, new) })
}
