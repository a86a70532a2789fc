//! Takes out of a command's changes what was there only for it to run. The helper's root is the overlay's upper directory.

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, ResolveFlags};
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use super::{paths, walk};
use crate::messages::Scaffolding;

/// Returns the bytes that the rest takes.
pub fn trim(Scaffolding { trees, directories }: &Scaffolding) -> Result<u64> {
    // What is behind a link that the command has made is the command's own.
    let locate = |path| {
        let (directory, name) = paths::split(path);
        let (directory, flags) = ([b"/", directory].concat(), OFlags::DIRECTORY | OFlags::CLOEXEC);
        Some((fs::openat2(CWD, directory, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).ok()?, name))
    };
    for (parent, name) in trees.iter().map(Vec::as_slice).filter_map(locate) {
        walk::remove(&parent, name).step("remove a mount from the layer")?;
    }
    for (parent, name) in directories.iter().rev().map(Vec::as_slice).filter_map(locate) {
        let _ = fs::unlinkat(parent, name, AtFlags::REMOVEDIR);
    }
    walk::measure_root().step("measure the layer")
}
