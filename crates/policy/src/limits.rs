//! The limits on what a profile or a workspace can make the policy read, and the smallest resource limits that a
//! profile may set.

/// Directories read in one search for git worktrees. Each worktree is one, and is watched.
pub const WORKTREE_DIRECTORIES: usize = 4096;

/// The processor time of that search.
pub const WORKTREE_SEARCH_TIME: std::time::Duration = std::time::Duration::from_secs(1);

/// In a grant that is not itself a repository: how many subdirectories are listed in the search for repositories, and
/// how many entries of each are tried.
pub const LISTINGS_IN_A_GRANT: usize = 64;

/// Profiles in a chain of `extends`.
pub const PROFILE_DEPTH: usize = 16;

/// The text of an `sbx.toml` and the files that it extends, together. A person has to read it, and a copy is stored.
pub const TRUSTED_BYTES: usize = 64 << 10;

/// Workspaces for which one user has trusted an `sbx.toml`. Each is a file in the state directory.
pub const TRUSTED_WORKSPACES: usize = 4096;

/// Symbolic links followed in one path, as in the kernel.
pub const LINKS: usize = 40;

/// The smallest memory limit under which init and a shell can start.
pub const LEAST_MEMORY: u64 = 8 << 20;

/// The smallest process limit: init, a command's reaper, and the command.
pub const LEAST_PIDS: u32 = 3;

/// The smallest CPU limit: the kernel's 1 ms in each 100 ms.
pub const LEAST_CPUS: f64 = 0.01;
