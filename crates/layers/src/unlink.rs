//! Discards on a full disk, where there is no room for a new upper directory: takes names out of the one in use.
//!
//! A name is taken out only if the host's version then shows through, and by one rename. So wherever we are killed,
//! each path is either discarded or as it was.

use std::io;

use rustix::fs;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use crate::baseline::{Baseline, Seen};
use crate::entry::{Entry, Place, Trees};
use crate::layer::Layer;
use crate::overlay_xattrs::{ReadXattrs, read_xattrs};
use crate::path::{RelPath, Selection};
use crate::stack::{Lookup, Merged};
use crate::tree::Access;
use crate::view::View;
use crate::{Workspace, rebuild};

/// Drops as many of `taken` as can be dropped without writing.
pub fn discard(
    layer: &Layer,
    workspace: Workspace<'_>,
    selection: &Selection,
    taken: &[&Entry],
    remaining: &[&Entry],
) -> Result<()> {
    let mut trees = layer.trees(workspace.directory, Access::Write)?;
    let renamed = Renamed::find(&mut trees, remaining, workspace.xattrs)?;
    let mut baseline = Baseline::load(layer)?;
    // A named directory goes at once if it can, and otherwise what can of its content.
    for path in selection.paths().chain(taken.iter().map(|entry| &entry.path)) {
        let step = || format!("discard {path}");
        let Some(node) = trees.upper.node(path).step_with(step)? else { continue };
        let parent = merged(&mut trees, &path.parent(), workspace.xattrs)?;
        if is_saved(&mut trees, &parent, path.name()).step_with(step)? {
            continue;
        }
        let below = parent.lower.map(|lower| lower.join(path.name()));
        let mut is_absent = |path| trees.host.node(path).map(|node| node.is_none()).step_with(step);
        let is_exact =
            below.as_ref() == Some(path) || is_absent(path)? && below.as_ref().map_or(Ok(true), &mut is_absent)?;
        let dropped = View(taken).changes_within(path);
        // The whiteout of a removed directory also stands for the removals beneath it that are to stay.
        let is_whole = View(remaining).changes_within(path).is_empty();
        if is_exact && is_whole && !renamed.may_be_from(dropped, &mut trees, workspace.xattrs)? {
            let mut remove = || -> io::Result<()> {
                // Moving a directory takes the right to write in it.
                if node.is_dir() {
                    trees.upper.set_directory_mode(path, node.mode | 0o700, None)?;
                }
                rebuild::remove_atomically(layer, trees.upper.parent(path)?, path.name())
            };
            remove().step_with(step)?;
            baseline.seen.extend(dropped.iter().map(|entry| (entry.path.clone(), Seen::of(entry.old))));
        }
    }
    fs::syncfs(&layer.directory).step("sync the sandbox's changes")?;
    baseline.save(layer)
}

fn merged(trees: &mut Trees, directory: &RelPath, xattrs: &ReadXattrs<'_>) -> Result<Merged> {
    let (top, mut lookup) = (Merged::top(trees), Lookup::new(xattrs));
    directory.names().try_fold(top, |parent, name| lookup.directory(trees, &parent, name))
}

/// Whether a saved layer has the name, which would then show in place of the host's.
fn is_saved(trees: &mut Trees, parent: &Merged, name: &[u8]) -> io::Result<bool> {
    for Place { layer, path } in parent.parts.iter().filter(|part| part.layer > 0) {
        if trees.layer(*layer).node(&path.join(name))?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// What the sandbox has renamed and keeps. If the old name showed again, the kernel would answer `ESTALE` for one of
/// the two.
struct Renamed<'a> {
    /// The old paths of what moved with its directory, sorted.
    sources: Vec<&'a RelPath>,
    /// Whether a file was copied up and has a new name. Its old one cannot be told.
    has_files: bool,
}

impl<'a> Renamed<'a> {
    fn find(trees: &mut Trees, remaining: &[&'a Entry], xattrs: &ReadXattrs<'_>) -> Result<Self> {
        let mut sources: Vec<_> = remaining.iter().filter_map(|entry| entry.source.as_ref()).collect();
        sources.sort_unstable();
        let added = remaining.iter().filter(|entry| entry.old.is_none() && is_upper_file(entry));
        let xattrs = read_xattrs(trees, &Vec::from_iter(added.map(|entry| entry.place())), xattrs)?;
        Ok(Self { sources, has_files: xattrs.iter().any(|xattrs| xattrs.origin) })
    }

    fn may_be_from(&self, dropped: &[&Entry], trees: &mut Trees, xattrs: &ReadXattrs<'_>) -> Result<bool> {
        if dropped.iter().any(|entry| self.sources.binary_search(&&entry.path).is_ok()) {
            return Ok(true);
        } else if !self.has_files {
            return Ok(false);
        }
        // A file that was copied up and is still in its place has not been renamed.
        let hosts = Vec::from_iter(dropped.iter().filter(|entry| entry.old.is_some_and(|old| !old.is_dir())));
        let places = Vec::from_iter(hosts.iter().map(|entry| entry.place()));
        Ok(!hosts.iter().all(|entry| is_upper_file(entry))
            || !read_xattrs(trees, &places, xattrs)?.iter().all(|xattrs| xattrs.origin))
    }
}

fn is_upper_file(entry: &Entry) -> bool {
    entry.saved.is_none() && entry.is_own_file()
}
