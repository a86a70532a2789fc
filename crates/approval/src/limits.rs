//! The bounds on what a client can grow.

use std::time::Duration;

/// A longer command is unparsed, and is cut in approvals and in the log.
pub const MAX_COMMAND_BYTES: usize = 32 << 10;
/// How much of an unparsed command is searched for `deny` rules: the most that Linux passes as one argument.
pub const MAX_SEARCHED_BYTES: usize = 128 << 10;
/// From the question to the use of its answer.
pub const APPROVAL_LIFETIME: Duration = Duration::from_secs(5 * 60);
/// More than a person answers in an approval's lifetime.
pub const MAX_PENDING: usize = 256;
/// So that one sandbox cannot use up the others' share.
pub const MAX_PENDING_PER_SANDBOX: usize = 32;
/// Of `allow`, of `deny`, and of remembered answers. Each is held against every part of every command.
pub const MAX_RULES: usize = 1024;
/// The text of one rule.
pub const MAX_RULE_BYTES: usize = 1024;
/// What one answer may remember: few enough to read before answering.
pub const MAX_RULES_PER_ANSWER: usize = 8;
/// The audit log moves on to a new file at this size.
pub const AUDIT_FILE_BYTES: u64 = 8 << 20;
/// The audit files kept, the current one included.
pub const AUDIT_FILES: u64 = 8;
/// Items in each list of an audit entry.
pub const MAX_AUDIT_ITEMS: usize = 1024;
/// Entries in one page of the log.
pub const MAX_PAGE_ENTRIES: usize = 1000;
/// A page ends with the entry that takes it past this size.
pub const MAX_PAGE_BYTES: usize = 1 << 20;
/// Entries of discards that wait in memory while the log's disk is full. Past it, a discard is refused like any call.
pub const MAX_WAITING_ENTRIES: usize = 256;
