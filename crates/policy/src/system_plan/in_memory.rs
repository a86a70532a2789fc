//! Puts mount points, links and settings among the generated files of a copy of the host's system.
//!
//! Generated files are in memory. Whatever the launcher makes itself is written to disk and deleted later, which slows a start.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::FileType;
use sandbox_core::plan::MountKind;
use sandbox_core::system::GeneratedKind;

use super::files::Files;
use crate::placed::{Placed, is_grant};

/// The launcher mounts on these, whatever the plan says.
const ALWAYS_MOUNTED: [&str; 4] = ["/dev", "/proc", "/run", "/sys"];

const DIRECTORY: GeneratedKind = GeneratedKind::Directory { mode: 0o755 };

/// The launcher then finds each in place. `is_copied` says where the host's own directories must keep their attributes.
pub(super) fn generate(placed: &[Placed], is_copied: impl Fn(&Path) -> bool, files: &mut Files) {
    let mounted = placed.iter().filter(|it| is_grant(&it.kind)).map(|it| &*it.at).chain(ALWAYS_MOUNTED.map(Path::new));
    let mounted = Vec::from_iter(mounted);
    let is_dir = |source| rustix::fs::fstat(source).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_dir());
    files.generated.extend(ALWAYS_MOUNTED.map(|path| (path.into(), DIRECTORY)));
    for Placed { at, kind, sources, .. } in placed {
        let is_file = |path| files.generated.get(path).is_some_and(|it| !matches!(it, GeneratedKind::Directory { .. }));
        let is_free = at.ancestors().skip(1).all(|up| !mounted.contains(&up) && !is_copied(up) && !is_file(up))
            && !is_copied(at)
            && !files.generated.keys().any(|other| other.starts_with(at));
        match kind {
            _ if !is_free => {}
            MountKind::Link(target) => files.link(at, OsStr::from_bytes(target)),
            MountKind::Seed(content) => {
                files.generated.insert(at.clone(), GeneratedKind::File { mode: 0o644, content: content.clone() });
            }
            MountKind::Host { .. } | MountKind::Cache { .. } if sources.iter().all(is_dir) => {
                files.generated.insert(at.clone(), DIRECTORY);
            }
            _ => {}
        }
    }
}
