//! For integration tests: a private daemon and sandbox that end on drop.

mod daemon;

pub use self::daemon::Daemon;
