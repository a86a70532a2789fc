//! Why a call failed: the daemon could not be reached or understood, or it refused.

use sandboxd_protocol as protocol;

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
    /// The read timeout that was set on [`Client::stream`](crate::Client::stream) has passed. The answer can be waited for again.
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
