//! The size of everything that one of our processes can make another hold.

/// One message. It holds the largest `write_file`, and the largest result of a terminal method as JSON.
pub const MESSAGE_BYTES: usize = 32 << 20;

/// Calls that one side of a link works on at once, and messages that wait to be sent. Past either, the link is closed.
/// A sandbox at all of its limits has about half as many.
#[cfg(feature = "runtime")]
pub const CALLS: usize = 16 << 10;

/// The size of the messages that wait to be sent. Past it, a call or an answer fails.
#[cfg(feature = "runtime")]
pub const UNSENT_BYTES: usize = 2 * MESSAGE_BYTES;

/// What a descriptor counts as among those. It leaves room for one for each of a sandbox's connections and listeners.
#[cfg(feature = "runtime")]
pub const DESCRIPTOR_BYTES: usize = 32 << 10;

/// What a link receives before it lets the thread's other tasks run.
#[cfg(feature = "runtime")]
pub const TURN_BYTES: usize = 256 << 10;

/// How soon to try a full channel again, when there is no descriptor left to watch it with.
#[cfg(feature = "runtime")]
pub const SEND_RETRY: std::time::Duration = std::time::Duration::from_millis(10);
