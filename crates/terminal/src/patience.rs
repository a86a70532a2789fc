//! Time limits that a stall does not use up.
//!
//! Some waits have no event for "never", such as the wait for a prompt from a shell that will not show one. Their
//! limits count only the time that the foreground job spends asleep or on a processor. Time in which it is stopped or
//! starved, or in which we are, delays the result and does not change it.

use std::time::Duration;

use tokio::time::Instant;

use crate::limits::STALL_TIME;
use crate::messages::InputWait;

/// The first and the longest pause. The kernel has no event for a change of modes, or for input having been read.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(32));

pub struct Patience {
    left: Duration,
    pause: Duration,
    looked_at: Instant,
    /// The job's processor time when it was last seen busy.
    processor_time: Option<Duration>,
    give_up_at: Instant,
}

impl Patience {
    pub fn new(limit: Duration) -> Self {
        let now = Instant::now();
        let give_up_at = now + limit + STALL_TIME;
        Self { left: limit, pause: Duration::ZERO, looked_at: now, processor_time: None, give_up_at }
    }

    /// Counts the time since the last look, and tells when to look again. `None` once the limit is reached.
    pub fn next_look(&mut self, job: InputWait) -> Option<Instant> {
        let now = Instant::now();
        let used = match job {
            InputWait::Unanswered => Duration::ZERO,
            // The total is of all the job's threads, and can grow faster than the clock.
            InputWait::Busy(total) => {
                total.saturating_sub(self.processor_time.replace(total).unwrap_or(total)).min(now - self.looked_at)
            }
            InputWait::Reading | InputWait::NotReading | InputWait::Unknown => self.pause.min(now - self.looked_at),
        };
        self.left = self.left.saturating_sub(used);
        (self.pause, self.looked_at) = ((self.pause * 2).clamp(PAUSES.0, PAUSES.1), now);
        (!self.left.is_zero() && now < self.give_up_at).then(|| now + self.pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `looks` a limit of 10 ms allows, if each comes an hour late.
    fn allowed(looks: impl Iterator<Item = InputWait>) -> usize {
        let hour = Duration::from_secs(3600);
        let mut patience = Patience::new(Duration::from_millis(10));
        patience.give_up_at += hour;
        let is_allowed = |job: &InputWait| {
            patience.looked_at -= hour;
            patience.next_look(*job).is_some()
        };
        looks.take(100).take_while(is_allowed).count()
    }

    #[test]
    fn only_the_jobs_own_time_counts() {
        let busy = |millis| InputWait::Busy(Duration::from_millis(millis));
        assert_eq!(allowed(std::iter::repeat(InputWait::NotReading)), 4);
        assert_eq!(allowed((500..).map(busy)), 10);
        assert_eq!(allowed(std::iter::repeat(busy(500))), 100);
        assert_eq!(allowed(std::iter::repeat(InputWait::Unanswered)), 100);
    }

    #[test]
    fn a_job_on_many_processors_does_not_shorten_the_limit() {
        let hour = Duration::from_secs(3600);
        let mut patience = Patience::new(hour);
        assert!((0..10).all(|hours| patience.next_look(InputWait::Busy(hour * hours)).is_some()));
    }

    #[test]
    fn a_stall_is_not_waited_out_for_ever() {
        let mut patience = Patience { give_up_at: Instant::now(), ..Patience::new(Duration::from_secs(1)) };
        assert_eq!(patience.next_look(InputWait::Unanswered), None);
    }
}
