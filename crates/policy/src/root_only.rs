//! Lists the system files that only root may read, for a sandbox that has to run as uid 0.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::host_files;
use crate::view::View;

/// Searched for each sandbox. The other system directories are large, and are searched once.
const OFTEN_CHANGED: &str = "/etc";

pub fn find(view: &View) -> Vec<PathBuf> {
    static SEARCHED: Mutex<BTreeMap<PathBuf, Vec<PathBuf>>> = Mutex::new(BTreeMap::new());
    let mut searched = SEARCHED.lock().unwrap_or_else(PoisonError::into_inner);
    searched.remove(Path::new(OFTEN_CHANGED));
    let mut found = Vec::new();
    for grant in view.grants.iter().filter(|grant| grant.is_system) {
        let paths = searched.entry(grant.path.clone()).or_insert_with(|| search(&grant.path));
        // What the caller granted by name inside a system directory is the caller's to show.
        let is_named = |path: &Path| {
            view.grants.iter().any(|inner| inner.kind.is_named() && !inner.is_system && inner.path.starts_with(path))
        };
        found.extend(paths.iter().filter(|path| view.grant(path) == Some(grant) && !is_named(path)).cloned());
    }
    found
}

fn search(top: &Path) -> Vec<PathBuf> {
    let (mut found, mut pending) = (Vec::new(), vec![top.to_owned()]);
    while let Some(dir) = pending.pop() {
        for entry in host_files::entries(&dir) {
            let Ok(metadata) = entry.metadata() else { continue };
            let for_everyone = if metadata.is_dir() { 0o005 } else { 0o004 };
            if metadata.mode() & for_everyone != for_everyone && (metadata.uid() == 0 || metadata.gid() == 0) {
                found.push(entry.path());
            } else if metadata.is_dir() {
                pending.push(entry.path());
            }
        }
    }
    found
}
