//! Why a request failed, and so whether to make it again.

use std::time::Duration;

use sandboxd_protocol::{Error, text};

use crate::limits;

#[derive(Debug)]
pub enum Failure {
    /// Another try may work, after the time that the server asked for if it did.
    Transient(Error, Option<Duration>),
    /// Only another source can help.
    Permanent(Error),
    /// The fault is on this machine, so no source can help.
    Local(Error),
}

impl Failure {
    pub fn into_error(self) -> Error {
        let (Self::Transient(error, _) | Self::Permanent(error) | Self::Local(error)) = self;
        error
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

/// A server's text, fit for a message.
pub fn shown(word: &str) -> String {
    text::escape(text::shorten(word, limits::SHOWN_CHARACTERS).as_ref())
}
