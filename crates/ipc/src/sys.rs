//! The crate's one unsafe call.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Puts a descriptor under the runtime's watch. It is reached only by shared reference from then on.
pub fn watch<T: AsRawFd + Into<OwnedFd>>(fd: T, interest: Interest) -> io::Result<AsyncFd<T>> {
    // SAFETY: `T` owns its descriptor and moves into the `AsyncFd`, so the descriptor stays open as long as that.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
