//! The limits on snapshots, and on what a sandbox's files can make a copy of them hold.

/// Snapshots of one user. Finding one by its name lists them all.
pub const SNAPSHOTS: usize = 10_000;

/// A snapshot's name, which is part of a file's.
pub const NAME_BYTES: usize = 128;

/// Directories in one path. A merge holds a descriptor for each, in each layer that has it.
pub const DEPTH: usize = 256;

/// The path of a file with several names, which `linkat` must take, and all such paths in one tree, which are kept in memory.
pub const LINK_PATH_BYTES: usize = 4095;
pub const LINK_PATHS_BYTES: usize = 64 << 20;

/// What a file counts for beside its content, for its inode.
pub const ENTRY_BYTES: u64 = 1 << 10;

/// Private directories up to this size are copied by the worker. For more it starts a helper, whose memory is bounded
/// and counts against a sandbox.
pub const SMALL_BYTES: u64 = 1 << 20;
