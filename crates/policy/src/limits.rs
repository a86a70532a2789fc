//! The limits on what a profile or a workspace can make the policy read, and the smallest resource limits that a
//! profile may set.

/// Directories read in one search for git worktrees. Each worktree is one, and is watched.
pub const WORKTREE_DIRECTORIES: usize = 4096;

/// The processor time of that search.
pub const WORKTREE_SEARCH_TIME: std::time::Duration = std::time::Duration::from_secs(1);

/// In a grant that is not itself a repository: how many subdirectories are listed in the search for repositories, and
/// how many entries of each are tried.
pub const LISTINGS_IN_A_GRANT: usize = 64;

/// Submodules whose hooks and configuration are guarded. Each takes about eight mounts.
pub const SUBMODULES: usize = 128;

/// Directories read in the search for them.
pub const MODULE_DIRECTORIES: usize = 2048;

/// The configurations of a repository and its submodules together: room for some thousands of branches.
pub const GIT_CONFIG_BYTES: usize = 512 << 10;

/// Files that one repository's configuration includes, and that are protected with it.
pub const GIT_INCLUDES: usize = 32;

/// How often one sandbox's changes are written to a configuration of the host's, and from then on once a second.
pub const GIT_CONFIG_WRITES: u64 = 256;

/// Keys that are remembered as ones that a command may have changed in one configuration of the host's.
pub const SUSPECT_KEYS: usize = 1024;

/// How long git's lock on a configuration is waited for. Git holds it for a millisecond.
pub const GIT_LOCK_WAIT: std::time::Duration = std::time::Duration::from_millis(250);

/// Object directories that a hint names for one repository. Git follows them five deep.
pub const ALTERNATES: usize = 8;

/// Git's keys that one warning names.
pub const NAMED_KEYS: usize = 12;

/// Directories of `PATH` that are looked at, and again of `LD_LIBRARY_PATH`.
pub const SEARCH_PATH_ENTRIES: usize = 128;

/// Grants that those can add. Each makes a start slower.
pub const SEARCH_PATH_GRANTS: usize = 96;

/// Entries that are looked at in one directory of programs, hooks or certificates, or of a command's files.
pub const PROGRAMS: usize = 1024;

/// The system's files for ssh that a rootless sandbox gets copies of.
pub const SSH_FILES: usize = 32;

/// Secrets of one sandbox. Its proxy searches every answer for each, in several encodings.
pub const SECRETS: usize = 64;

/// A secret's value. Servers take no longer header.
pub const SECRET_BYTES: usize = 16 << 10;

/// A shorter value turns up in other text by chance.
pub const DISTINCT_SECRET_BYTES: usize = 8;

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

/// The Landlock ABI from which a socket of the host's needs a writable grant.
pub const SOCKET_ABI: u32 = 9;

/// The paths, present or not, that one policy may depend on and still be kept. A usual one has about 300.
pub const WATCHED_PATHS: usize = 4096;

/// The least `limits.disk`. A smaller ext4 filesystem would have no room beside its journal.
pub const LEAST_DISK: u64 = 16 << 20;
