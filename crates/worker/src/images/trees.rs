//! Deletes and measures a directory of a system's root user, whose content may belong to any of that system's users.

use std::io;
use std::path::Path;

use sandbox_core::store_helper::Root;
use sandboxd_images::messages::Request;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use super::store_helper;
use crate::blocking;
use crate::supervisor::Supervisor;

/// Deletes the directory with all that is in it. It may be missing.
pub async fn remove_tree(supervisor: &Supervisor, path: &Path) -> Result<()> {
    // Most trees need no helper, and root's worker never does.
    if remove_own(path).await.is_ok() {
        return Ok(());
    }
    store_helper::ask::<()>(supervisor, (path, Root::Directory), Request::Empty, &[]).await?;
    remove_own(path).await
}

/// The bytes that it takes on disk.
pub async fn measure_tree(supervisor: &Supervisor, path: &Path) -> Result<u64> {
    store_helper::ask(supervisor, (path, Root::Directory), Request::Measure, &[]).await
}

async fn remove_own(path: &Path) -> Result<()> {
    let path = path.to_str().ok_or(io::ErrorKind::InvalidFilename).step("delete stored files")?.to_owned();
    blocking::run(move || {
        let (parent, name) = path.rsplit_once('/').unwrap_or((".", &path));
        match std::fs::File::open(parent) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            parent => parent.and_then(|parent| sandboxd_layers::remove_all(parent, name)).step("delete stored files"),
        }
    })
    .await
}
