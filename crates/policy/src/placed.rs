//! Moves mounts from their paths on the host to where the sandbox has them. Nothing here does I/O.
//!
//! Grants and covers are decided on the host's paths. A tree that is shown elsewhere takes all of its mounts along, so
//! what is hidden or protected in it stays so.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use sandbox_core::plan::{InsidePath, Mount, MountKind, is_within};
use sandboxd_protocol::{Error, Result};

use crate::layout;
use crate::resolve::Sources;
use crate::view::{Moved, View};

/// One mount of a plan.
pub struct Placed {
    /// Its path on the host.
    pub origin: PathBuf,
    pub at: PathBuf,
    pub kind: MountKind,
    pub sources: Vec<OwnedFd>,
}

/// Each mount at its own path, with its share of `sources`. A named home's descriptor is not among those.
pub fn in_place((mounts, sources): (Vec<Mount>, Vec<OwnedFd>)) -> Vec<Placed> {
    let mut sources = sources.into_iter();
    let place = |Mount { at, kind }: Mount| {
        let (at, count) = (at.as_path().to_owned(), if kind == MountKind::NamedHome { 0 } else { kind.descriptors() });
        Placed { origin: at.clone(), at, kind, sources: sources.by_ref().take(count).collect() }
    };
    mounts.into_iter().map(place).collect()
}

/// Moves the workspace, and adds the view's `mounts`. `mounted` has the view and the sources of each.
pub fn move_trees(placed: &mut Vec<Placed>, view: &View, mounted: Vec<(View, Sources)>) -> Result<()> {
    if let Some(moved) = &view.moved_workspace {
        let tree = Vec::from_iter(placed.extract_if(.., |it| is_within(&it.origin, &moved.from)));
        add(placed, tree, moved)?;
    }
    for ((own, sources), moved) in mounted.into_iter().zip(&view.mounts) {
        add(placed, in_place(layout::mounts(&own, sources, &[], Vec::new())?), moved)?;
    }
    Ok(())
}

/// Adds `tree`, which are the mounts at and beneath `moved.from`, at `moved.to`.
fn add(placed: &mut Vec<Placed>, tree: impl IntoIterator<Item = Placed>, moved: &Moved) -> Result<()> {
    let to = &moved.to;
    placed.retain(|it| it.at != *to || it.kind != MountKind::Private);
    // What has been moved there itself is meant to be in this tree.
    let clashes = |it: &&Placed| it.at == *to || (is_within(&it.at, to) && it.at == it.origin);
    if let Some(other) = placed.iter().filter(|it| is_grant(&it.kind)).find(clashes) {
        return Err(Error::invalid(format!(
            "{} cannot be shown at {}, since the sandbox has {} there; choose another path",
            moved.from.display(),
            to.display(),
            other.origin.display()
        )));
    }
    placed.retain(|it| {
        !(matches!(it.kind, MountKind::Link(_) | MountKind::Seed(_)) && is_within(&it.at, to) && it.at == it.origin)
    });
    placed.extend(tree.into_iter().filter_map(|it| Some(Placed { at: moved.inside(&it.origin)?, ..it })));
    // Grants come first, each after its parents. The rest keep their order.
    placed.sort_by(|one, other| {
        grant_path(one).is_none().cmp(&grant_path(other).is_none()).then(grant_path(one).cmp(&grant_path(other)))
    });
    Ok(())
}

/// The plan's mounts, the host path of each, and their descriptors.
pub fn finish(placed: Vec<Placed>) -> Result<(Vec<Mount>, Vec<PathBuf>, Vec<OwnedFd>)> {
    let (mut mounts, mut origins, mut all_sources) = (Vec::new(), Vec::new(), Vec::new());
    for Placed { origin, at, kind, sources } in placed {
        mounts.push(Mount { at: InsidePath::new(&at)?, kind });
        origins.push(origin);
        all_sources.extend(sources);
    }
    Ok((mounts, origins, all_sources))
}

fn grant_path(placed: &Placed) -> Option<&Path> {
    is_grant(&placed.kind).then_some(&placed.at)
}

pub fn is_grant(kind: &MountKind) -> bool {
    matches!(kind, MountKind::Host { .. } | MountKind::Cache { .. } | MountKind::NamedHome | MountKind::Private)
}
