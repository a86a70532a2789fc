//! The choice of workspace when none is named.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::Uid;

use crate::daemon::remote;
use crate::{name_service, output};

const STICKY: u32 = 0o1000;

/// The git work tree around here, else this directory, but never a home directory or one above it.
pub fn choose() -> Result<Option<PathBuf>> {
    if let Some(remote) = remote() {
        if remote.caller().is_some() {
            output::note("the workspace is a private empty one; `--workspace DIR` names a directory of that machine");
        }
        return Ok(None);
    }
    let here = std::env::current_dir().context("find the current directory")?;
    let workspace = around(&here);
    if workspace.is_none() {
        output::note(format!(
            "{} is a home directory or above one, so the workspace is a private empty one; `--workspace DIR` names another",
            here.display()
        ));
    }
    Ok(workspace.map(Path::to_owned))
}

/// As [`choose`], for a sandbox that may get a snapshot's workspace instead.
pub fn choose_quietly() -> Result<Option<PathBuf>> {
    let here = std::env::current_dir().context("find the current directory")?;
    Ok(around(&here).filter(|_| remote().is_none()).map(Path::to_owned))
}

/// The workspace that a sandbox gets when it is started from the directory `here` of this machine.
pub fn around(here: &Path) -> Option<&Path> {
    let home = own_home().and_then(|home| home.canonicalize().ok());
    work_tree(here).into_iter().chain([here]).find(|dir| !is_too_wide(dir, home.as_deref()))
}

/// Whether `path` is in a work tree that could be a workspace, however many others lie between.
pub fn is_in_project(path: &Path) -> bool {
    let home = own_home().and_then(|home| home.canonicalize().ok());
    let is_project = |dir: &Path| dir.parent().is_some() && !home.iter().any(|home| home.starts_with(dir));
    path.ancestors().any(|dir| is_project(dir) && dir.join(".git").symlink_metadata().is_ok())
}

pub fn own_home() -> Option<PathBuf> {
    std::env::var_os("HOME").map(PathBuf::from).or_else(|| listed_home(Uid::effective()))
}

/// Anyone can make a `.git` in a shared directory such as /tmp, so that one is not believed. The search still ends
/// there: a command could make its workspace look shared, to be given the work tree around it next time.
fn work_tree(here: &Path) -> Option<&Path> {
    let nearest = here.ancestors().find(|dir| dir.join(".git").symlink_metadata().is_ok());
    nearest.filter(|dir| dir.metadata().is_ok_and(|top| top.mode() & STICKY == 0))
}

/// Under sudo, the home directory at hand is not the one in `HOME`, so an owner who is not the caller is looked up too.
fn is_too_wide(dir: &Path, home: Option<&Path>) -> bool {
    let owner = dir.metadata().ok().map(|dir| Uid::from_raw(dir.uid())).filter(|owner| *owner != Uid::effective());
    let owners_home = || listed_home(owner?)?.canonicalize().ok();
    home.into_iter().chain([Path::new("/home")]).any(|home| home.starts_with(dir))
        || dir.join(".ssh").is_dir()
        || owners_home().is_some_and(|home| home.starts_with(dir))
}

fn listed_home(uid: Uid) -> Option<PathBuf> {
    Some(name_service::user_by_id(uid.as_raw())?.home)
}
