//! When to try again, and how often.

use std::time::{Duration, SystemTime};

use hyper::HeaderMap;
use hyper::header::{DATE, RETRY_AFTER};

use crate::failure::Failure;
use crate::limits;

/// The failures of one download so far.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    /// Waits until the next try, or returns the failure if there is to be none.
    pub async fn wait(&mut self, failure: Failure) -> Result<(), Failure> {
        let Failure::Transient(error, asked) = failure else { return Err(failure) };
        self.0 += 1;
        match asked {
            Some(asked) if asked > limits::LONGEST_WAIT => {
                Err(error.advise(format!("it asks for a wait of {} s", asked.as_secs())).into())
            }
            _ if self.0 == limits::ATTEMPTS => Err(error.advise(format!("gave up after {} tries", self.0)).into()),
            _ => {
                tokio::time::sleep(asked.unwrap_or_default().max(limits::FIRST_BACKOFF * (1 << (self.0 - 1)))).await;
                Ok(())
            }
        }
    }
}

/// `Retry-After`, which is seconds or a date. A date is compared with the server's own clock, if that is known.
pub fn asked_wait(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let until_date = || date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or_else(SystemTime::now)).ok();
    text(RETRY_AFTER)?.parse().ok().map(Duration::from_secs).or_else(until_date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        for (value, seconds) in [
            ("7", Some(7)),
            ("Sun, 06 Nov 1994 08:50:07 GMT", Some(30)),
            ("Sun, 06 Nov 1994 08:00:00 GMT", None),
            ("-1", None),
            ("soon", None),
        ] {
            let headers = [(RETRY_AFTER, value), (DATE, "Sun, 06 Nov 1994 08:49:37 GMT")];
            let headers = headers.into_iter().map(|(name, value)| (name, value.parse().unwrap())).collect();
            assert_eq!(asked_wait(&headers), seconds.map(Duration::from_secs), "{value}");
        }
    }
}
