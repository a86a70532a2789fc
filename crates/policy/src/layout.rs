//! Turns a view into an ordered list of mounts. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandbox_core::plan::{Access, InsidePath, Mount, MountKind, Owners, is_reserved};
use sandboxd_protocol::{Error, Result};

use crate::paths::Link;
use crate::view::{GrantKind, View};

/// The mounts, and the descriptors of those that come from the host.
pub fn mounts(
    view: &View,
    mut host_fds: BTreeMap<PathBuf, OwnedFd>,
    links: &[Link],
    files: Vec<(PathBuf, MountKind)>,
) -> Result<(Vec<Mount>, Vec<OwnedFd>)> {
    let mut steps: Vec<(&Path, MountKind)> = Vec::new();
    let mut fds = Vec::new();
    for grant in &view.grants {
        let owners = if grant.is_system { Owners::Kept } else { Owners::Mapped };
        let access = match grant.kind {
            GrantKind::Private => {
                steps.push((&grant.path, MountKind::Private));
                continue;
            }
            GrantKind::Cache => {
                fds.extend(host_fds.remove(&grant.path));
                steps.push((&grant.path, MountKind::Cache { has_kept: false, has_host: true }));
                continue;
            }
            GrantKind::Copy => Access::CopyOnWrite,
            kind if kind.is_writable() => Access::Write,
            _ => Access::Read,
        };
        let missing = || Error::not_found(format!("{} was not opened", grant.path.display()));
        fds.push(host_fds.remove(&grant.path).ok_or_else(missing)?);
        steps.push((&grant.path, MountKind::Host { access, owners }));
    }

    // A link or a generated file is created only on the sandbox's own tmpfs, and only where no grant needs the path.
    let is_free = |path: &Path| {
        !view.is_from_host(path) && !is_reserved(path) && !view.grants.iter().any(|grant| grant.path.starts_with(path))
    };
    let links: BTreeSet<&Link> = links.iter().collect();
    let own_links = links.iter().filter(|link| is_free(&link.at));
    steps.extend(
        own_links.map(|link| (link.at.as_path(), MountKind::Link(link.target.as_os_str().as_bytes().to_vec().into()))),
    );
    let is_hidden = |path: &Path| view.covers.iter().any(|cover| cover.kind.hides() && path.starts_with(&cover.path));
    for (path, kind) in &files {
        let below_link = links.iter().any(|link| path.starts_with(&link.at));
        if matches!(kind, MountKind::Replace(_)) || (is_free(path) && !below_link && !is_hidden(path)) {
            steps.push((path, kind.clone()));
        }
    }

    steps.extend(guards(view, &links));
    let mount = |(at, kind)| Ok(Mount { at: InsidePath::new(at)?, kind });
    Ok((steps.into_iter().map(mount).collect::<Result<_>>()?, fds))
}

/// The mounts that guard paths, in this order so that each wins over the one before: pins (bind mounts that stop a
/// rename), read-only binds, and the mounts that hide.
fn guards<'a>(view: &'a View, links: &BTreeSet<&'a Link>) -> Vec<(&'a Path, MountKind)> {
    let covered = |hides: bool| {
        let covers = view.covers.iter().filter(move |cover| cover.kind.hides() == hides);
        covers.map(|cover| cover.path.as_path())
    };
    let hidden: BTreeSet<&Path> = covered(true).filter(|path| view.is_from_host(path)).collect();
    let mut protected = BTreeSet::new();
    for path in covered(false) {
        if view.is_from_host(path) {
            protected.insert(path);
        } else {
            let inside = view.grants.iter().filter(|grant| grant.kind.is_writable() && grant.path.starts_with(path));
            protected.extend(inside.map(|grant| grant.path.as_path()));
        }
    }

    // A mount point cannot be renamed, but its parent can, and the next sandbox would then not guard the moved file. So
    // each such parent is made a mount point too.
    let is_grant = |path: &Path| view.grants.iter().any(|grant| grant.path == path);
    let inner = hidden.iter().chain(&protected).copied().chain(view.grants.iter().map(|grant| grant.path.as_path()));
    let parents = inner.flat_map(|path| path.ancestors().skip(1));
    let pinned: BTreeSet<&Path> = parents
        .chain(links.iter().flat_map(|link| link.at.ancestors()))
        .filter(|path| view.has_writable_parent(path) && !is_grant(path))
        .collect();

    let below_hidden = |path: &Path| path.ancestors().skip(1).any(|parent| hidden.contains(parent));
    let steps = [(&pinned, MountKind::Pin), (&protected, MountKind::Protect), (&hidden, MountKind::Hide)];
    let steps = steps.into_iter().flat_map(|(paths, kind)| paths.iter().map(move |path| (*path, kind.clone())));
    steps.filter(|(path, _)| !below_hidden(path)).collect()
}
