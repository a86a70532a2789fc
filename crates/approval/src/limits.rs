//! The limits on what a client can grow.

use std::time::Duration;

/// A longer command is unparsed, and is cut in approvals.
pub const MAX_COMMAND_BYTES: usize = 32 << 10;
/// How much of an unparsed command is searched for `deny` rules: the longest command line that runs.
pub const MAX_SEARCHED_BYTES: usize = 2 << 20;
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
