//! What an overlay's extended attributes mean for the lower directory. `sandbox-core` reads them.

use std::io;
use std::os::fd::BorrowedFd;

use sandbox_core::overlay_xattrs::OverlayXattrs;

use crate::path::RelPath;

/// Returns the attributes of each descriptor, in order. They are open for reading, and there are at most
/// [`XATTRS_BATCH`](crate::limits::XATTRS_BATCH).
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
