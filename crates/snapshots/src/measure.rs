//! Adds up what layers take on disk. They share files by hard links, and each counts for the first layer that has it.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, AtFlags, FileType};

use crate::copy::directory;
use crate::limits::DEPTH;

/// The bytes of each of `keys`, which are names in `layers`. What cannot be read is left out.
pub fn layers(layers: BorrowedFd<'_>, keys: &[String]) -> Vec<u64> {
    let mut counted = HashSet::new();
    keys.iter().map(|key| tree(layers, key.as_bytes(), 0, &mut counted).unwrap_or(0)).collect()
}

fn tree(parent: BorrowedFd<'_>, name: &[u8], depth: usize, counted: &mut HashSet<u64>) -> Option<u64> {
    let stat = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
    let own = u64::try_from(stat.st_blocks).ok()?.saturating_mul(512);
    if !FileType::from_raw_mode(stat.st_mode).is_dir() {
        return (stat.st_nlink == 1 || counted.insert(stat.st_ino)).then_some(own);
    }
    let Some(opened) = directory(parent, name).ok().flatten().filter(|_| depth < DEPTH) else { return Some(own) };
    let names = sandboxd_layers::names(&opened, usize::MAX).unwrap_or_default();
    Some(names.iter().filter_map(|name| tree(opened.as_fd(), name, depth + 1, counted)).fold(own, u64::saturating_add))
}
