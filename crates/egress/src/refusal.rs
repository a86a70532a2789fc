//! Why a connection was not made.

use std::fmt::Display;

use sandboxd_protocol::Error;
use sandboxd_protocol::processes::{Denial, DenialKind};

pub enum Failure {
    /// A rule or an upstream proxy forbids it.
    Refused(Denial),
    Failed(Error),
}

pub fn denial(target: impl Display, hint: String) -> Denial {
    Denial { kind: DenialKind::Network, target: target.to_string(), hint }
}

impl From<Denial> for Failure {
    fn from(refusal: Denial) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}
