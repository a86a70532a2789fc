//! Fetches the overlay's extended attributes in batches. `sandbox-core` makes the system calls.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use sandbox_core::overlay_xattrs::OverlayXattrs;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use crate::entry::{Place, Trees};
use crate::limits::XATTRS_BATCH;
use crate::tree::is_gone;

/// Returns the attributes of each descriptor, in order. They are open for reading, and there are at most
/// [`XATTRS_BATCH`].
pub type ReadXattrs<'a> = dyn Fn(&[BorrowedFd<'_>]) -> io::Result<Vec<OverlayXattrs>> + 'a;

/// The xattrs of files and directories in the copy's layers. Anything else has none.
pub(crate) fn read_xattrs(trees: &mut Trees, places: &[Place], read: &ReadXattrs<'_>) -> Result<Vec<OverlayXattrs>> {
    let mut xattrs = Vec::new();
    for batch in places.chunks(XATTRS_BATCH) {
        // What a running sandbox has just removed has no xattrs.
        let open = |Place { layer, path }: &Place| match trees.layer(*layer).open_readable(path) {
            Err(cause) if is_gone(&cause) => Ok(None),
            opened => opened.map(Some).step_with(|| format!("open {path} in the sandbox's changes")),
        };
        let files = batch.iter().map(open).collect::<Result<Vec<_>>>()?;
        let descriptors: Vec<_> = files.iter().flatten().map(|(_, file)| file.as_fd()).collect();
        let found = if descriptors.is_empty() { Ok(Vec::new()) } else { read(&descriptors) };
        let mut found = found.step("read the overlay's attributes")?.into_iter();
        for file in &files {
            let next = if file.is_some() { found.next() } else { Some(OverlayXattrs::default()) };
            xattrs.push(next.ok_or(io::ErrorKind::UnexpectedEof).step("read the overlay's attributes")?);
        }
    }
    Ok(xattrs)
}
