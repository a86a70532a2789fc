//! The saved layers that an overlay's upper directory stands on.
//!
//! A saved layer is a directory that never changes, named by a key of 16 hex digits. A *base* is a list of keys, top
//! first. It is stored as a symbolic link, which is read and replaced in one step. Nothing here syncs.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, AtFlags, Mode, RenameFlags};
use rustix::io::Errno;

use crate::attributes;
use crate::tree::{Access, Node, Tree};

/// Where the saved layers are, from the user's state directory.
pub const SAVED_LAYERS: &str = "snapshots/layers";

pub(crate) const UPPER: &str = "upper";
const LINK: &str = "base";
const DRAFT: &str = "base.draft";

/// The base of `dir`. Without a link it is empty.
pub fn read(dir: impl AsFd) -> io::Result<Vec<String>> {
    let target = match fs::readlinkat(dir, LINK, Vec::new()) {
        Err(Errno::NOENT) => return Ok(Vec::new()),
        target => target?,
    };
    target.to_string_lossy().split(':').map(|key| check_key(key).map(|()| key.into())).collect()
}

/// Replaces the base of `dir`, atomically.
pub fn write(dir: impl AsFd, keys: &[String]) -> io::Result<()> {
    keys.iter().try_for_each(|key| check_key(key))?;
    let remove = |name| match fs::unlinkat(&dir, name, AtFlags::empty()) {
        Err(Errno::NOENT) => Ok(()),
        removed => removed,
    };
    if keys.is_empty() {
        return Ok(remove(LINK)?);
    }
    remove(DRAFT)?;
    fs::symlinkat(keys.join(":"), &dir, DRAFT)?;
    Ok(fs::renameat(&dir, DRAFT, &dir, LINK)?)
}

/// Turns `upper` in `changes` into the saved layer `key` in `layers`, on top of the base of `dir`, in constant time.
///
/// The stack shows the same after each step: the layer joins the base while it is empty, and then trades places with
/// the upper directory.
pub fn push(dir: BorrowedFd<'_>, changes: BorrowedFd<'_>, layers: BorrowedFd<'_>, key: &str) -> io::Result<()> {
    check_key(key)?;
    let (below, upper) = (read(dir)?, Node::at(changes, UPPER.as_bytes())?.ok_or(Errno::NOENT)?);
    fs::mkdirat(layers, key, Mode::RWXU)?;
    let exchange = || {
        attributes::set(layers, key.as_bytes(), &upper)?;
        write(dir, &[&[key.into()], &below[..]].concat())?;
        // Moving a directory takes the right to write in it.
        let _writable = (Tree::open(changes, UPPER, Access::Write)?, Tree::open(layers, key, Access::Write)?);
        Ok(fs::renameat_with(changes, UPPER, layers, key, RenameFlags::EXCHANGE)?)
    };
    exchange().inspect_err(|_| {
        // If the base cannot be put back, the empty layer stays in it, where it changes nothing.
        if read(dir).is_ok_and(|keys| keys == below) || write(dir, &below).is_ok() {
            let _ = fs::unlinkat(layers, key, AtFlags::REMOVEDIR);
        }
    })
}

pub fn check_key(key: &str) -> io::Result<()> {
    if key.len() == 16 && key.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Ok(());
    }
    Err(io::Error::new(io::ErrorKind::InvalidData, "the key of a saved layer is not 16 hex digits"))
}
