//! The bounds of init and its children.

/// Symbolic links followed in one path, as in the kernel.
pub const LINKS: usize = 40;

/// The longest path that a system call takes, with its NUL.
pub const PATH_BYTES: usize = libc::PATH_MAX as usize;

/// What is read of a `status` in `/proc`, over which a command can mount an endless file. It has room for 65,536 groups.
pub const STATUS_BYTES: u64 = 1 << 20;

/// The stack of a command until its `execve`. It makes a few system calls there, and nothing recurses.
pub const SPAWN_STACK_BYTES: usize = 32 << 10;

/// What is read of `/etc/passwd` or `/etc/group`. It has room for every id of a system.
pub const ACCOUNT_FILE_BYTES: u64 = 8 << 20;

/// The groups of one user, as in the kernel.
pub const GROUPS: usize = 65536;
