//! Writes a stored time for a client.

use std::time::{Duration, SystemTime};

/// The end of the year 9999, which is the last time that RFC 3339 can write.
const LATEST: Duration = Duration::from_secs(253_402_300_799);

/// A command can give a file any time, and a damaged record can hold any.
pub fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.clamp(SystemTime::UNIX_EPOCH, SystemTime::UNIX_EPOCH + LATEST)).to_string()
}
