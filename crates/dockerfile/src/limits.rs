//! The size of everything that a Dockerfile can make a worker hold.

/// A Dockerfile with its here-documents, or a `.dockerignore`.
pub const FILE_BYTES: u64 = 1 << 20;

/// All that planning expands, copies and compiles, counted for each instruction that gets it. `ENV a=$a$a` doubles it.
pub const PLAN_BYTES: usize = 32 << 20;

/// Images that one build names. It holds the configuration of each.
pub const IMAGES: usize = 128;

/// `${a:-${b:-…}}`.
pub const NESTED_SUBSTITUTIONS: usize = 16;

/// Lines of a `.dockerignore` that are patterns.
pub const PATTERNS: usize = 4096;

/// `ONBUILD` instructions of one base image.
pub const TRIGGERS: usize = 256;

/// The text of an error, which may quote the file or a command's output.
pub const MESSAGE_CHARACTERS: usize = 4000;
