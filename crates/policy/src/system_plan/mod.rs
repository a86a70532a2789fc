//! Turns a sandbox's own system into its part of the plan, with the files that are generated in it.

mod files;
mod in_memory;
mod stand_ins;

use std::path::Path;

use sandbox_core::plan::{HOSTNAME, InsidePath, MountKind};
use sandbox_core::system::{Base, Durability, Generated, GeneratedKind, System};
use sandboxd_protocol::Result;
use sandboxd_protocol::spec::NetworkMode;

pub(crate) use self::files::Files;
use crate::generated;
use crate::placed::Placed;
use crate::system::{APT_SETTINGS, OwnSystem};
use crate::view::{GrantKind, TEMPORARY, View};

/// Whichever user commands run as, an empty workspace is theirs to write.
const EMPTY_WORKSPACE: u32 = 0o777;

/// Takes out of `placed` all that is part of the system instead of a mount.
pub(crate) fn plan(
    system: &OwnSystem,
    view: &View,
    placed: &mut Vec<Placed>,
    mut files: Files,
    network: NetworkMode,
    disk: Option<u64>,
) -> Result<System> {
    let is_copied = |path: &Path| view.grant(path).is_some_and(|grant| grant.kind == GrantKind::SystemCopy);
    // A private directory in a grant must go on hiding the host's.
    let is_in_system = |path: &Path| {
        path != Path::new("/dev/shm") && path.parent().is_some_and(|it| is_copied(it) || !view.is_from_host(it))
    };
    let is_taken = |Placed { origin, at, kind, .. }: &mut Placed| match kind {
        MountKind::Private if origin == at => is_in_system(origin),
        MountKind::Private => *origin == view.workspace && !view.is_from_host(origin),
        _ => origin == at && is_copied(origin),
    };
    for Placed { origin, at, kind, .. } in placed.extract_if(.., is_taken) {
        match kind {
            MountKind::Private if system.image.is_none() => {
                let is_shared = TEMPORARY.iter().any(|dir| at == Path::new(dir));
                let mode = if origin == view.workspace { EMPTY_WORKSPACE } else { 0o755 };
                files.hidden.extend(at.parent().is_some_and(is_copied).then(|| at.clone()));
                files.generated.insert(at, GeneratedKind::Directory { mode: if is_shared { 0o1777 } else { mode } });
            }
            MountKind::Private if origin == view.workspace && system.working_dir().as_ref() != Some(&at) => {
                files.generated.insert(at, GeneratedKind::Directory { mode: EMPTY_WORKSPACE });
            }
            MountKind::Replace(content) => _ = files.generated.insert(at, GeneratedKind::File { mode: 0o644, content }),
            MountKind::Redirect(target) => files.link(&at, target.as_path()),
            MountKind::Hide => _ = files.hidden.insert(at),
            _ => {}
        }
    }
    generated::network_files(network).into_iter().for_each(|(path, text)| files.write(path, 0o644, text));
    files.write("/etc/hostname", 0o644, format!("{HOSTNAME}\n"));
    if system.ids.range.is_none() {
        files.write(APT_SETTINGS.0, 0o644, APT_SETTINGS.1.to_owned());
    }
    let base = match &system.image {
        Some(image) => Base::Image(image.layers.clone()),
        None => {
            let shown = stand_ins::complete(view, &mut files)?;
            in_memory::generate(placed, is_copied, &mut files);
            Base::Host(shown)
        }
    };
    let generated = files.generated.into_iter().map(|(at, kind)| Ok(Generated { at: InsidePath::new(&at)?, kind }));
    Ok(System {
        base,
        generated: generated.collect::<Result<_>>()?,
        hidden: files.hidden.iter().map(|path| InsidePath::new(path)).collect::<Result<_>>()?,
        disk,
        durability: Durability::Volatile,
        needs_tmp: !system.is_for_a_build(),
    })
}
