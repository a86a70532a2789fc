//! The size of what a program can make the scanner hold or skip.

/// The longest escape sequence that is understood. It leaves room for a path in the shell's mark.
pub const SEQUENCE_BYTES: usize = 4200;
/// The longest control string that is skipped. After that, a stray introducer stops hiding the output.
pub const CONTROL_STRING_BYTES: usize = 1 << 20;
