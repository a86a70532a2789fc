//! The bounds on what the user's settings can make a sandbox's start read, keep and show.

/// One file. The largest that people write by hand have some tens of KiB.
pub const FILE_BYTES: usize = 512 << 10;

/// All files that are read, and again all copies and variables, which travel in the sandbox's plan.
pub const TOTAL_BYTES: usize = 2 << 20;

/// A setting's name with its sections. They are looked at again for each setting beneath them.
pub const NAME_BYTES: usize = 512;

/// One value or statement. Some checks take time quadratic in it.
pub const VALUE_BYTES: usize = 8 << 10;

/// The digits of a number that comes in under an unknown name. A longer one could be a PIN or a one-time password.
pub const PLAIN_DIGITS: usize = 4;

/// Nesting in YAML, JSON and XML, whose trees are walked by recursion.
pub const NESTING: usize = 32;

/// Nesting of git's includes, as in git.
pub const INCLUDE_DEPTH: usize = 10;

/// Includes in one file of git's: enough for one for each client or employer.
pub const INCLUDES_IN_A_FILE: usize = 64;

/// Includes followed in all. Each costs an open here and a file in the sandbox's home.
pub const INCLUDES: usize = 128;

/// Named paths that are looked at, and so at most shown. Each costs an open and a mount.
pub const SHOWN_PATHS: usize = 64;

/// Keys in which a copy of a repository's configuration differs from the host's. Each change is a pass over the file.
pub const CHANGED_KEYS: usize = 2048;

/// Names listed as left out of one file. Nobody reads a longer list.
pub const LEFT_OUT_NAMES: usize = 256;
