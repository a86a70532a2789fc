//! Where a credential helper may be looked for: in no directory that a sandbox can write, since it runs on the host.

use std::path::{Path, PathBuf};

use anyhow::Result;
use sandboxd_client::Client;
use sandboxd_protocol::project::WhichProfile;
use sandboxd_protocol::spec::{Filesystem, Spec, WorkspaceAccess};

use crate::daemon::remote;
use crate::workspace;

/// The directories of `PATH` that no command can change, and what one can.
pub struct SafePath {
    pub dirs: Vec<PathBuf>,
    /// With links resolved.
    writable: Vec<PathBuf>,
}

/// For the sandbox that `spec` makes, and for one that would be started from the current directory.
pub fn safe_path(client: &mut Client, spec: Spec) -> Result<SafePath> {
    let mut writable = Vec::from_iter(workspace_here());
    // With `--host`, the spec's paths are another machine's.
    if remote().is_none() {
        let workspace = spec.workspace.clone().map(PathBuf::from);
        let Filesystem { write, write_if_present, mounts, .. } =
            client.call(&WhichProfile { sandbox: spec })?.profile.filesystem;
        let mounts = mounts.into_iter().filter(|mount| mount.access != Some(WorkspaceAccess::Read));
        let written = write.into_iter().chain(write_if_present).chain(mounts.map(|mount| mount.from));
        writable.extend(written.filter_map(|path| expand(&path, workspace.as_deref())));
        writable.extend(workspace);
    }
    let writable = writable.iter().filter_map(|path| path.canonicalize().ok()).collect();
    let mut safe = SafePath { dirs: Vec::new(), writable };
    let path = std::env::var_os("PATH").unwrap_or_default();
    safe.dirs = std::env::split_paths(&path).filter(|dir| safe.is_out_of_reach(dir)).collect();
    Ok(safe)
}

pub fn workspace_here() -> Option<PathBuf> {
    workspace::around(&std::env::current_dir().ok()?).map(Path::to_owned)
}

impl SafePath {
    /// Whether `path` exists, and no command can change it or any link on the way to it. Any project may have had a sandbox.
    pub fn is_out_of_reach(&self, path: &Path) -> bool {
        let is_written = |real: &Path| self.writable.iter().any(|top| real.starts_with(top));
        let is_fixed =
            |path: &Path| path.canonicalize().is_ok_and(|real| !is_written(&real) && !workspace::is_in_project(&real));
        // Links that go round in a circle fail the first test, so this ends.
        path.is_absolute()
            && path.ancestors().all(is_fixed)
            && path.ancestors().all(|part| match (part.parent(), part.read_link()) {
                (Some(parent), Ok(target)) => self.is_out_of_reach(&parent.join(target)),
                _ => true,
            })
    }
}

/// A profile's path, as the daemon reads it.
fn expand(written: &str, workspace: Option<&Path>) -> Option<PathBuf> {
    let (first, rest) = written.split_once('/').unwrap_or((written, ""));
    let start = match first.strip_prefix('$').map(|name| name.trim_matches(['{', '}'])) {
        Some(variable) if variable != "HOME" => std::env::var_os(variable)?.into(),
        None if first.is_empty() => "/".into(),
        None if first != "~" => workspace?.join(first),
        _ => workspace::own_home()?,
    };
    Some(start.join(rest.trim_start_matches('/')))
}
