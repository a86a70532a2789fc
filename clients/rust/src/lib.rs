//! A blocking client for sandboxd.
//!
//! ```no_run
//! use sandboxd_client::Client;
//! use sandboxd_client::protocol::processes::RunCommand;
//!
//! let mut client = Client::discover()?;
//! let ran = client.call(&RunCommand { command: "echo hi".into(), ..RunCommand::default() })?;
//! assert_eq!(ran.stdout, "hi\n");
//! # Ok::<(), sandboxd_client::Error>(())
//! ```

mod client;
mod discover;
mod frames;
#[cfg(feature = "harness")]
pub mod harness;

pub use sandboxd_protocol as protocol;

pub use self::client::Client;
pub use self::discover::daemon_program;
pub use self::frames::{FrameReader, FrameWriter};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No daemon could be reached or started.
    #[error("{0}")]
    NoDaemon(String),
    /// The daemon went away in the middle of a call.
    #[error("the connection to the daemon was lost; if the daemon has stopped, its commands ended with it")]
    Lost,
    /// The read timeout that was set on [`Client::stream`] has passed. The answer can be waited for again.
    #[error("the daemon did not answer in time")]
    TimedOut,
    /// The other side does not speak this protocol.
    #[error("the daemon's answer is not understood ({0}); make sure that sbx and sandboxd are the same release")]
    Garbled(String),
    /// The daemon refused the call.
    #[error(transparent)]
    Refused(#[from] protocol::Error),
}

impl Error {
    /// The daemon's kind of error, if it gave one.
    pub fn kind(&self) -> Option<protocol::ErrorKind> {
        match self {
            Self::Refused(error) => Some(error.kind),
            _ => None,
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(cause: serde_json::Error) -> Self {
        Self::Garbled(cause.to_string())
    }
}
