//! The crate's only unsafe code.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::unix::AsyncFd;

/// Registers a descriptor with the current runtime.
pub fn watch(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the `OwnedFd` moves into the `AsyncFd`, and this crate never borrows it mutably, so the descriptor stays
    // open and the same for as long as that lives.
    Ok(unsafe { AsyncFd::register(fd) }?)
}
