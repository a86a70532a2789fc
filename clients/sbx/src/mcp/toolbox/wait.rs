//! How long a model's call may wait, and its cancellation.

use std::time::Duration;

use sandboxd_client::Error;
use sandboxd_protocol::ErrorKind;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// How long the methods wait unless told.
pub const DEFAULT_WAIT: Duration = Duration::from_secs(30);

/// What ends a call early.
pub struct Limits {
    pub cancel: CancellationToken,
    /// When to stop waiting, and return how things stand.
    pub deadline: Option<Instant>,
}

impl Limits {
    /// The time that is left, if that is less than `wanted`.
    pub fn shortens(&self, wanted: Duration) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())).filter(|left| *left < wanted)
    }

    pub async fn expired(&self) {
        match self.deadline {
            Some(deadline) => tokio::time::sleep_until(deadline).await,
            None => std::future::pending().await,
        }
    }
}

/// The error of a call that was cancelled.
pub fn cancelled() -> Error {
    sandboxd_protocol::Error::new(ErrorKind::Cancelled, "the user cancelled this call").into()
}
