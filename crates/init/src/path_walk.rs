//! The steps of following a path one name at a time, for code that cannot leave links to the kernel.

use std::fs::File;
use std::os::fd::AsFd;

use rustix::fs::{Mode, OFlags};

/// Opens a name with `O_PATH`, which neither follows a link nor calls a device's driver.
pub fn locate(directory: impl AsFd, name: &[u8]) -> rustix::io::Result<File> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(directory, name, flags, Mode::empty()).map(File::from)
}

/// The last name comes first, for use as a stack. A closing slash gives no name.
pub fn names_in_reverse(path: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    path.rsplit(|byte| *byte == b'/').filter(|name| !name.is_empty()).map(Vec::from)
}
