//! Taking samples from several contenders in turn, so that a change in the machine's load falls on all alike.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::shell::Run;

/// Does the work once and returns what it measured.
pub type Contender<'a> = &'a mut dyn FnMut() -> Result<f64>;

/// Before each turn, so that nobody pays for the last contender's teardown.
const SETTLE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Pace {
    rounds: usize,
    pause: Duration,
    warm_ups: usize,
    samples: usize,
}

/// Sorted, and never empty.
#[derive(Clone)]
pub struct Samples(Vec<f64>);

impl Pace {
    /// Each turn is one run that is not counted, and then `samples` runs back to back.
    pub fn bursts(rounds: usize, samples: usize) -> Self {
        Self { rounds, pause: SETTLE, warm_ups: 1, samples }
    }

    /// Each turn is one run.
    pub fn turns(rounds: usize) -> Self {
        Self { rounds, pause: SETTLE, warm_ups: 0, samples: 1 }
    }

    pub fn pausing(self, pause: Duration) -> Self {
        Self { pause, ..self }
    }
}

impl Samples {
    pub fn one(value: f64) -> Self {
        Self(vec![value])
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn median(&self) -> f64 {
        f64::midpoint(self.0[(self.count() - 1) / 2], self.0[self.count() / 2])
    }

    /// By nearest rank. Fewer than a hundred samples have none.
    pub fn p99(&self) -> Option<f64> {
        (self.count() >= 100).then(|| self.0[(self.count() * 99).div_ceil(100) - 1])
    }
}

/// Gives each contender one turn a round. Who goes first changes from round to round.
pub fn interleave<const N: usize>(pace: Pace, contenders: [Contender<'_>; N]) -> Result<[Samples; N]> {
    let mut taken = [const { Vec::new() }; N];
    for round in 0..pace.rounds {
        for index in (0..N).map(|place| (place + round) % N) {
            std::thread::sleep(pace.pause);
            for run in 0..pace.warm_ups + pace.samples {
                let value = contenders[index]()?;
                taken[index].extend((run >= pace.warm_ups).then_some(value));
            }
        }
    }
    Ok(taken.map(|mut values| {
        values.sort_by(f64::total_cmp);
        Samples(values)
    }))
}

/// How long `work` takes, in milliseconds.
pub fn time<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64() * 1000.0)
}

/// Times a whole process, which must succeed.
pub fn timed(mut command: Command) -> impl FnMut() -> Result<f64> {
    command.stdout(Stdio::null());
    move || time(|| command.run())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn contenders_take_turns_and_warm_ups_are_left_out() {
        let clock = Cell::new(0.0);
        let tick = || Ok(clock.replace(clock.get() + 1.0));
        let pace = Pace::bursts(2, 2).pausing(Duration::ZERO);
        let [first, second] = interleave(pace, [&mut { tick }, &mut { tick }]).unwrap();
        assert_eq!((first.0, second.0), (vec![1.0, 2.0, 10.0, 11.0], vec![4.0, 5.0, 7.0, 8.0]));
    }

    #[test]
    fn median_and_p99() {
        for (count, median, p99) in [(1, 1.0, None), (4, 2.5, None), (100, 50.5, Some(99.0)), (501, 251.0, Some(496.0))]
        {
            let samples = Samples((1..=count).map(f64::from).collect());
            assert_eq!((samples.median(), samples.p99()), (median, p99));
        }
    }
}
