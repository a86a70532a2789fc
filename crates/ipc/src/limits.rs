//! The size of everything that one of our processes can make another hold.

/// One message. It holds the largest `write_file`, and the largest result of a terminal method as JSON.
pub const MESSAGE_BYTES: usize = 32 << 20;
