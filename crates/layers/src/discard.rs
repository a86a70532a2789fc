//! Decides what a discard drops, and whether it may. It never writes to the workspace.

use std::os::fd::AsFd;

use sandboxd_protocol::changes::{DiscardChanges, Discarded};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};

use crate::baseline::Baseline;
use crate::entry::{self, Entry, count};
use crate::git::repository::Repository;
use crate::path::Selection;
use crate::scan::Scan;
use crate::{Layer, Workspace, disk, journal, originals, rebuild, unlink};

impl Layer {
    /// The overlay must be unmounted. Discarding everything works even when the changes are past the limits.
    pub fn discard(&self, workspace: Workspace<'_>, request: &DiscardChanges) -> Result<Discarded> {
        let selection = Selection::parse(request.paths.as_deref(), request.path_encoding, &self.metadata().workspace)?;
        let _guard = self.lock();
        if selection.is_everything() {
            self.finish_interrupted(workspace.directory)?;
            let discarded = Scan::new(self, workspace).ok().map(|scan| count(&Vec::from_iter(&scan.entries)));
            rebuild::clear(self, workspace.directory)?;
            Baseline::now(&self.directory)?.save(self)?;
            return Ok(Discarded { discarded, remaining: 0 });
        }
        let mut scan = self.scan(workspace)?;
        scan.check_named(&selection)?;
        let (taken, remaining) = choose(&scan.entries, &scan.repositories, &selection, request)?;
        let discarded = Discarded { discarded: Some(count(&taken)), remaining: count(&remaining) };
        let rebuilt = rebuild::build(self, workspace, &mut scan.trees, &remaining, &[]);
        drop(scan.trees);
        match rebuilt.and_then(|()| journal::discard(self, workspace.directory, &taken)) {
            Err(error) if disk::is_full(&error) => {
                self.finish_interrupted(workspace.directory)?;
                let unlink = || unlink::discard(self, workspace, &selection, &taken, &remaining);
                originals::around(self.directory.as_fd(), &remaining, unlink)
                    .step("drop the sandbox's originals")??;
                self.discard_rest(workspace, &selection, request).map(|()| discarded)
            }
            done => done.map(|()| discarded),
        }
    }

    /// Drops what could not be unlinked, in the room that unlinking the rest has made.
    fn discard_rest(&self, workspace: Workspace<'_>, selection: &Selection, request: &DiscardChanges) -> Result<()> {
        let mut scan = self.scan(workspace)?;
        let (taken, remaining) = choose(&scan.entries, &scan.repositories, selection, request)?;
        if taken.is_empty() {
            return Ok(());
        }
        let rebuilt = rebuild::build(self, workspace, &mut scan.trees, &remaining, &[]);
        drop(scan.trees);
        rebuilt.and_then(|()| journal::discard(self, workspace.directory, &taken)).map_err(|error| {
            error.advise(format!(
                "{} is not discarded yet, since that takes room where something was renamed, a directory replaced or \
                 removed, or a snapshot taken; discarding both names, that whole directory, or everything, takes none",
                taken[0].path
            ))
        })
    }
}

/// The entries to drop, and those that remain.
fn choose<'a>(
    entries: &'a [Entry],
    repositories: &[Repository],
    selection: &Selection,
    request: &DiscardChanges,
) -> Result<(Vec<&'a Entry>, Vec<&'a Entry>)> {
    let mut chosen: Vec<_> = entries.iter().map(|entry| selection.contains(&entry.path)).collect();
    for index in entry::directories_above(entries, |index| chosen[index], |entry| entry.was_dir() && !entry.is_dir()) {
        let Entry { path, new, .. } = &entries[index];
        if let Some(new) = new.filter(|_| request.force != Some(true)) {
            return Err(Error::conflict(format!(
                "the sandbox replaced the directory {path} with a {}, so nothing was discarded; \
                 drop that too with `force`",
                new.kind
            )));
        }
        chosen[index] = true;
    }
    for repository @ Repository { path, .. } in repositories {
        let objects = repository.part(entries, "objects");
        let is_data = |entry: &Entry| !entry.sensitive && entry.applied().is_some_and(|new| !new.is_dir());
        let drops = |index: usize| chosen[index] && entries[index].old.is_none() && is_data(&entries[index]);
        let needs = |index: usize| !chosen[index] && !objects.contains(&index) && is_data(&entries[index]);
        if objects.clone().any(drops) && entry::range(entries, path).any(needs) {
            return Err(Error::conflict(format!(
                "the sandbox's commits in {path} may need these objects, so nothing was discarded; \
                 discard all of {path} to drop the commits too"
            )));
        }
    }
    let those = |wanted| entries.iter().zip(&chosen).filter(|(_, is)| **is == wanted).map(|(entry, _)| entry).collect();
    Ok((those(true), those(false)))
}
