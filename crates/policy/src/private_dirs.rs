//! Lists the directories that a sandbox has on its scratch tmpfs, for a snapshot. Nothing here does I/O.

use std::path::{Path, PathBuf};

use sandbox_core::plan::{MountKind, Plan, RUN_SOURCE};

use crate::git::CONFIG_COPIES;
use crate::scratch;

pub struct PrivateDir {
    /// Its path in the sandbox, with `~` for the home.
    pub at: PathBuf,
    /// Its path on the tmpfs.
    pub place: PathBuf,
    /// It holds the changes to a cache, as an overlay's upper directory.
    pub is_cache: bool,
    /// A name in it that is the daemon's.
    pub skipped: Option<&'static str>,
    /// The copies of the user's settings that it starts with, from its top.
    pub seeds: Vec<PathBuf>,
}

pub fn private_dirs(plan: &Plan, home: &Path) -> Vec<PrivateDir> {
    let seeds = plan.mounts.iter().filter(|mount| matches!(mount.kind, MountKind::Seed(_)));
    let place = |file: &Path| Some(scratch::place(plan, file.parent()?)?.join(file.file_name()?));
    let seeds = Vec::from_iter(seeds.filter_map(|mount| place(mount.at.as_path())));
    let own = plan.mounts.iter().filter(|mount| matches!(mount.kind, MountKind::Private | MountKind::Cache { .. }));
    let dirs = own.filter_map(|mount| {
        let (at, place) = (mount.at.as_path(), scratch::place(plan, mount.at.as_path())?);
        Some(PrivateDir {
            at: at.strip_prefix(home).map_or(at.to_owned(), |below| Path::new("~").join(below).components().collect()),
            is_cache: mount.kind != MountKind::Private,
            skipped: None,
            seeds: seeds.iter().filter_map(|seed| Some(seed.strip_prefix(&place).ok()?.to_owned())).collect(),
            place,
        })
    });
    let (at, place) = ("/run".into(), RUN_SOURCE.into());
    dirs.chain([PrivateDir { at, place, is_cache: false, skipped: Some(CONFIG_COPIES), seeds: Vec::new() }]).collect()
}
