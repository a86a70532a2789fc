//! Turns a view into an ordered list of mounts. Nothing here does I/O.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandbox_core::plan::{Access, InsidePath, Mount, MountKind, Owners, is_reserved, is_within};
use sandboxd_protocol::{Error, Result};

use crate::paths::Link;
use crate::resolve::Sources;
use crate::view::{CoverKind, GrantKind, View};

/// The mounts, and their descriptors but for a named home's.
pub fn mounts(
    view: &View,
    mut sources: Sources,
    links: &[Link],
    files: Vec<(PathBuf, MountKind)>,
) -> Result<(Vec<Mount>, Vec<OwnedFd>)> {
    let mut steps: Vec<(&Path, MountKind)> = Vec::new();
    let mut fds = Vec::new();
    let is_private = |path: &Path| view.grant(path).is_some_and(|grant| !grant.kind.is_from_host());
    for grant in &view.grants {
        let missing = || Error::not_found(format!("{} was not opened", grant.path.display()));
        let host =
            grant.kind.is_from_host().then(|| sources.host.remove(&grant.path).ok_or_else(missing)).transpose()?;
        let kept = sources.kept.remove(&grant.path).filter(|_| grant.kind.is_cache());
        let owners = if grant.is_system { Owners::Kept } else { Owners::Mapped };
        let kind = match grant.kind {
            GrantKind::Private => MountKind::Private,
            GrantKind::NamedHome => MountKind::NamedHome,
            // With nothing to show, a plain directory will do, and commands make that themselves.
            GrantKind::PrivateCache if kept.is_none() && grant.path.parent().is_some_and(is_private) => continue,
            GrantKind::Cache | GrantKind::PrivateCache => {
                MountKind::Cache { has_kept: kept.is_some(), has_host: host.is_some() }
            }
            GrantKind::Copy => MountKind::Host { access: Access::CopyOnWrite, owners },
            kind if kind.is_writable() => MountKind::Host { access: Access::Write, owners },
            _ => MountKind::Host { access: Access::Read, owners },
        };
        fds.extend(kept.into_iter().chain(host));
        steps.push((&grant.path, kind));
    }
    steps.extend(view.devices.iter().map(|at| (at.as_path(), MountKind::Device)));
    fds.extend(sources.devices.into_values());

    // A link or a generated file is created only on the sandbox's own tmpfs, and only where no grant needs the path.
    let is_free = |path: &Path| {
        !view.is_from_host(path) && !is_reserved(path) && !view.grants.iter().any(|grant| is_within(&grant.path, path))
    };
    let links: BTreeSet<&Link> = links.iter().collect();
    let own_links = links.iter().filter(|link| is_free(&link.at));
    steps.extend(
        own_links.map(|link| (link.at.as_path(), MountKind::Link(link.target.as_os_str().as_bytes().to_vec().into()))),
    );
    let (seeds, covering): (Vec<_>, _) = files.iter().partition(|(_, kind)| matches!(kind, MountKind::Seed(_)));
    let seeds = seeds.into_iter().filter(|(path, _)| is_free(path) && !links.iter().any(|it| path.starts_with(&it.at)));
    steps.extend(seeds.chain(covering).map(|(path, kind)| (path.as_path(), kind.clone())));

    steps.extend(guards(view, &links));
    let mount = |(at, kind)| Ok(Mount { at: InsidePath::new(at)?, kind });
    Ok((steps.into_iter().map(mount).collect::<Result<_>>()?, fds))
}

/// The mounts that guard paths, in this order so that each wins over the one before: pins (bind mounts that stop a
/// rename), read-only binds, and the mounts that hide.
fn guards<'a>(view: &'a View, links: &BTreeSet<&'a Link>) -> Vec<(&'a Path, MountKind)> {
    let covered = |is_wanted: fn(CoverKind) -> bool| {
        view.covers.iter().filter(move |cover| is_wanted(cover.kind)).map(|cover| cover.path.as_path())
    };
    let hidden: BTreeSet<&Path> = covered(CoverKind::hides).filter(|path| view.is_from_host(path)).collect();
    let mut protected = BTreeSet::new();
    for path in covered(|kind| matches!(kind, CoverKind::DefaultProtect | CoverKind::Protect)) {
        if view.is_from_host(path) {
            protected.insert(path);
        } else {
            let inside = view.grants.iter().filter(|grant| grant.kind.is_writable() && is_within(&grant.path, path));
            protected.extend(inside.map(|grant| grant.path.as_path()));
        }
    }

    // A mount point cannot be renamed, but its parent can, and the next sandbox would then not guard the moved file. So
    // each such parent is made a mount point too.
    let is_grant = |path: &Path| view.grants.iter().any(|grant| grant.path == path);
    let replaced = covered(|kind| matches!(kind, CoverKind::GitConfig | CoverKind::Filtered));
    let granted = view.grants.iter().map(|grant| grant.path.as_path());
    let inner = hidden.iter().chain(&protected).copied().chain(replaced).chain(granted);
    let parents = inner.flat_map(|path| path.ancestors().skip(1));
    let pinned: BTreeSet<&Path> = parents
        .chain(links.iter().map(|link| &link.at).chain(&view.pinned_links).flat_map(|link| link.ancestors()))
        .filter(|path| view.has_writable_parent(path) && !is_grant(path))
        .collect();

    let below_hidden = |path: &Path| path.ancestors().skip(1).any(|parent| hidden.contains(parent));
    let steps = [(&pinned, MountKind::Pin), (&protected, MountKind::Protect), (&hidden, MountKind::Hide)];
    let steps = steps.into_iter().flat_map(|(paths, kind)| paths.iter().map(move |path| (*path, kind.clone())));
    let mut steps = Vec::from_iter(steps.filter(|(path, _)| !below_hidden(path)));
    // Pinning or protecting a directory above a named home replaces the mounts in the home with copies. The launcher
    // could find those only by paths that another sandbox can rename, so it comes after all that goes in the home.
    if let Some(home) = view.grants.iter().find(|grant| grant.kind == GrantKind::NamedHome) {
        steps.sort_by_key(|(path, _)| home.path.starts_with(path));
    }
    steps
}
