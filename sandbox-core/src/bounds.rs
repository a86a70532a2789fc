//! The size of everything that a plan or a sandbox can grow. The worker's own are in the daemon's `bounds`.

/// A message between our processes. It holds the content of the largest `write_file`.
pub const MESSAGE_BYTES: usize = 17 << 20;

/// Host paths in one sandbox. The kernel passes at most 253 descriptors in a message.
pub const GRANTS: usize = 240;

/// Mounts, links and files in one plan.
pub const MOUNTS: usize = 2048;

/// A profile, or a file of settings read from the caller's home or workspace.
pub const SETTINGS_FILE_BYTES: u64 = 1 << 20;

/// Directories read in one search for git worktrees. Each worktree is one, and is watched.
pub const WORKTREE_DIRECTORIES: usize = 4096;

/// The processor time of that search.
pub const WORKTREE_SEARCH_TIME: std::time::Duration = std::time::Duration::from_secs(1);

/// In a grant that is no repository: the directories that are listed to find some, and the names tried in each.
pub const LISTINGS_IN_A_GRANT: usize = 64;

/// Profiles in a chain of `extends`.
pub const PROFILE_DEPTH: usize = 16;

/// Symbolic links followed in one path, as in the kernel.
pub const LINKS: usize = 40;

/// The tmpfs that holds a sandbox's mount points, generated files and shell scripts.
pub const FRAME_BYTES: u64 = 32 << 20;

/// Room in the private directories for each file that they may hold. An inode costs about 1 KiB of kernel memory.
pub const TMP_BYTES_PER_FILE: u64 = 4096;

/// Terminals open at once in one sandbox, so that it cannot use up the machine's.
pub const TERMINALS: u32 = 256;

/// The smallest memory limit under which init and a shell can start.
pub const LEAST_MEMORY: u64 = 8 << 20;

/// The smallest process limit: init, a command's keeper, and the command.
pub const LEAST_PIDS: u32 = 3;

/// The smallest CPU limit: the kernel's 1 ms in each 100 ms.
pub const LEAST_CPUS: f64 = 0.01;
