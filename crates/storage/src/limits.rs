//! The limits on what is stored, and on what a sandbox's files can make the worker do.

use std::time::Duration;

/// Caches that no sandbox has used for this long are removed: a month off a project is a fair sign that it is done.
pub const MAX_IDLE: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// The caches of all of a user's workspaces together: several large projects.
pub const MAX_TOTAL_BYTES: u64 = 40 << 30;
/// Caches leave this much of the disk free, or a tenth of it if that is less, for the audit log and unapplied changes.
pub const DISK_RESERVE_BYTES: u64 = 1 << 30;
/// What each name counts for beside its content, so that empty files are not free: a block of most filesystems.
pub const ENTRY_BYTES: u64 = 4096;
/// Directories in one path beneath a cache directory. A walk holds two descriptors for each.
pub const MAX_DEPTH: usize = 64;
/// Names that one sandbox can add to the caches: several large dependency trees, in at most 200 MiB of memory.
pub const MAX_ENTRIES: usize = 500_000;
/// Directories in one path that count towards a size. It leaves room for the cache directory's own path.
pub const MAX_MEASURED_DEPTH: usize = 2 * MAX_DEPTH;
/// Names that count towards one size: some seconds of work.
pub const MAX_MEASURED_ENTRIES: usize = 4_000_000;
/// Files with a shadow that a start looks at in each of the host's caches, at about a microsecond each.
pub const MAX_WATCHED_FILES: usize = 64;
/// The same for directories: enough for the top levels, where a tool's every download leaves a trace.
pub const MAX_WATCHED_DIRECTORIES: usize = 32;
/// Kept names that a start compares with one of the host's caches after that has changed: under a second of work.
pub const MAX_COMPARED_ENTRIES: usize = 100_000;
/// Up to this many new files and directories are synced one by one. For more, one sync of the whole filesystem is
/// faster, though it also waits for what other programs wrote.
pub const MAX_SINGLE_SYNCS: usize = 64;
/// The length of a home's name, which is shown in tables.
pub const MAX_NAME_BYTES: usize = 64;
/// A larger file in a home is no settings file of ours, and is not read.
pub const MAX_SETTINGS_BYTES: u64 = 16 << 20;
