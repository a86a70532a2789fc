//! The size of everything that a caller can make the supervisor or a launcher hold.

/// Workers at once: one for each combination of uid, gid and groups.
pub const WORKERS: usize = 512;

/// Workers of one uid, who could otherwise take them all by changing group.
pub const WORKERS_PER_USER: usize = 16;

/// Helpers of one sandbox, with those that are still ending.
pub const HELPERS: usize = 8;

/// Helpers of one worker that have no sandbox: those of pulls, of the store, and of terminals that have ended.
pub const LONE_HELPERS: usize = 18;

/// The memory of a helper that has no sandbox: room for the largest screen and the largest patterns.
pub const LONE_HELPER_BYTES: u64 = 512 << 20;

/// The threads of a helper that has no sandbox. It serves one call, so it needs few.
pub const LONE_HELPER_THREADS: u32 = 16;

/// How long a helper may outlive its sandbox, to deliver what that last wrote.
pub const HELPER_AFTERLIFE: std::time::Duration = std::time::Duration::from_secs(30);

/// Host paths in one sandbox. The kernel passes at most 253 descriptors in a message.
pub const GRANTS: usize = 248;

/// Mounts, links and files in one plan.
pub const MOUNTS: usize = 2048;

/// Layers of one overlay. Their numbers must fit the one page of options that `mount` takes.
pub const LAYERS: usize = 256;

/// Layers of snapshots beneath one overlay's changes, beside [`LAYERS`]. At this depth a first lookup takes three times
/// as long as with none.
pub const SAVED_LAYERS: usize = 32;

/// Entries of a system's `/run` that are looked at, to make its directories in the sandbox's.
pub const RUN_DIRECTORIES: usize = 512;

/// Free loop devices that are tried, while other processes take them first.
pub const LOOP_DEVICE_TRIES: usize = 256;

/// Numbered backups of what a command left in the way of one mount point.
pub const BACKUPS: usize = 100;

/// A profile, or a file of settings read from the caller's home or workspace.
pub const SETTINGS_FILE_BYTES: u64 = 1 << 20;

/// The tmpfs that holds a sandbox's mount points, generated files and shell scripts.
pub const ROOTFS_BYTES: u64 = 32 << 20;

/// Room in the private directories for each file that they may hold. An inode costs about 1 KiB of kernel memory.
pub const TMP_BYTES_PER_FILE: u64 = 4096;

/// Terminals open at once in one sandbox, so that it cannot use up the machine's.
pub const TERMINALS: u32 = 256;
