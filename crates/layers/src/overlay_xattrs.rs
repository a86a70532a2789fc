//! Fetches the overlay's extended attributes in batches, and says what they mean for the lower directory.
//! `sandbox-core` makes the system calls.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use sandbox_core::overlay_xattrs::OverlayXattrs;
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use crate::limits::XATTRS_BATCH;
use crate::path::RelPath;
use crate::tree::{Tree, is_gone};

/// Returns the attributes of each descriptor, in order. They are open for reading, and there are at most
/// [`XATTRS_BATCH`].
pub type ReadXattrs<'a> = dyn Fn(&[BorrowedFd<'_>]) -> io::Result<Vec<OverlayXattrs>> + 'a;

/// The host's directory that shows through the upper one called `name`, given the one that shows in its parent.
pub(crate) fn lower(xattrs: &OverlayXattrs, parent: Option<&RelPath>, name: &[u8]) -> Option<RelPath> {
    let sibling = |name| parent.map(|parent| parent.join(name));
    match xattrs.redirect.as_deref() {
        _ if xattrs.opaque => None,
        None => sibling(name),
        Some(absolute @ [b'/', ..]) => RelPath::parse(absolute),
        Some(name) => RelPath::parse(name).and_then(|_| sibling(name)).filter(|_| !name.contains(&b'/')),
    }
}

/// The xattrs of files and directories in the upper directory.
pub(crate) fn read_xattrs(upper: &mut Tree, paths: &[&RelPath], read: &ReadXattrs<'_>) -> Result<Vec<OverlayXattrs>> {
    let mut xattrs = Vec::new();
    for batch in paths.chunks(XATTRS_BATCH) {
        // What a running sandbox has just removed has no xattrs.
        let open = |path: &&RelPath| match upper.open_readable(path) {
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
