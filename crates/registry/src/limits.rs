//! The size of everything that a registry can make a pull hold, and how long a pull waits.

use std::time::Duration;

/// The answer of a token server, or the body of an error.
pub const ANSWER_BYTES: u64 = 1 << 20;
/// Redirects of one request.
pub const REDIRECTS: usize = 10;
/// Mirrors of one registry.
pub const MIRRORS: usize = 8;
/// Connections that are kept for further requests: a registry's, its token server's and its storage's.
pub const KEPT_CONNECTIONS: usize = 16;
/// Characters of a registry's own text in an error.
pub const SHOWN_CHARACTERS: usize = 200;

/// Tries of one download at one source.
pub const ATTEMPTS: u32 = 5;
/// A download that has come this much further since its last failure gets all its tries again.
pub const PROGRESS_BYTES: u64 = 1 << 20;
/// The wait before the second try. It doubles for each further one.
pub const FIRST_BACKOFF: Duration = Duration::from_millis(250);
/// The longest `Retry-After` that is waited for. With a longer one the pull fails, and says when to try again.
pub const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// For the lookup, the proxy, the connection and TLS together.
pub const CONNECT_TIME: Duration = Duration::from_secs(30);
/// For the head of an answer, and for each piece of its body.
pub const STALL_TIME: Duration = Duration::from_secs(60);
