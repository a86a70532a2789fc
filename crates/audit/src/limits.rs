//! The limits on the size of the log, of an entry, and of a page that is read.

/// Each text of an entry, and each list of texts as a whole, is cut to this: the longest command that is classified.
pub const MAX_TEXT_BYTES: usize = 32 << 10;
/// The audit log moves on to a new file at this size.
pub const FILE_BYTES: u64 = 8 << 20;
/// The audit files kept, the current one included.
pub const KEPT_FILES: u64 = 8;
/// Items in each list of an audit entry.
pub const MAX_LIST_ITEMS: usize = 1024;
/// Entries in one page of the log.
pub const MAX_PAGE_ENTRIES: usize = 1000;
/// A page ends with the entry that takes it past this size.
pub const MAX_PAGE_BYTES: usize = 1 << 20;
/// Entries of discards that wait in memory while the log's disk is full. Past it, a discard is refused like any call.
pub const MAX_WAITING_ENTRIES: usize = 256;
