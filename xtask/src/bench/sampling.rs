//! Taking samples from several contenders, each in blocks of its own runs.
//!
//! The daemon works after it has answered: it tears one sandbox down and makes the next. In strict turns a peer would
//! pay for that work and give it time to finish. In a block it falls on our own next run, as it does in real use.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::shell::Run;

/// Does the work once and returns what it measured.
pub type Contender<'a> = &'a mut dyn FnMut() -> Result<f64>;

/// Before each block, so that nobody pays for the last contender's teardown.
const SETTLE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Pace {
    /// How many blocks each contender has.
    blocks: usize,
    /// The runs at the start of a block that are not counted.
    warm_ups: usize,
    /// The runs of a block that are counted.
    samples: usize,
    /// Before each run that is counted.
    pause: Duration,
}

/// In the order in which they were taken, and never empty.
#[derive(Clone)]
pub struct Samples(Vec<f64>);

impl Pace {
    pub fn new(blocks: usize, samples: usize) -> Self {
        Self { blocks, warm_ups: 0, samples, pause: Duration::ZERO }
    }

    /// Each block starts with a run that is not counted, so that every sample follows a run of the same contender.
    pub fn warmed(self) -> Self {
        Self { warm_ups: 1, ..self }
    }

    pub fn pausing(self, pause: Duration) -> Self {
        Self { pause, ..self }
    }

    /// How often each contender runs.
    pub fn runs(self) -> usize {
        self.blocks * (self.warm_ups + self.samples)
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
        let sorted = self.sorted();
        f64::midpoint(sorted[(self.count() - 1) / 2], sorted[self.count() / 2])
    }

    /// By nearest rank. Fewer than a hundred samples have none.
    pub fn p99(&self) -> Option<f64> {
        (self.count() >= 100).then(|| self.sorted()[(self.count() * 99).div_ceil(100) - 1])
    }

    /// The mean of each block. A median of single runs would hide work that only some runs wait for.
    pub fn block_means(&self, pace: Pace) -> Self {
        Self(self.0.chunks(pace.samples).map(|block| block.iter().sum::<f64>() / block.len() as f64).collect())
    }

    fn sorted(&self) -> Vec<f64> {
        let mut values = self.0.clone();
        values.sort_by(f64::total_cmp);
        values
    }
}

/// Gives each contender one block a round. Who goes first changes, so that a drift in the load falls on all alike.
pub fn in_blocks<const N: usize>(pace: Pace, contenders: [Contender<'_>; N]) -> Result<[Samples; N]> {
    let mut taken = [const { Vec::new() }; N];
    for round in 0..pace.blocks {
        for index in (0..N).map(|place| (place + round) % N) {
            std::thread::sleep(SETTLE);
            for _ in 0..pace.warm_ups {
                contenders[index]()?;
            }
            for _ in 0..pace.samples {
                std::thread::sleep(pace.pause);
                taken[index].push(contenders[index]()?);
            }
        }
    }
    Ok(taken.map(Samples))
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
    fn contenders_run_in_blocks_and_warm_ups_are_left_out() {
        let clock = Cell::new(0.0);
        let tick = || Ok(clock.replace(clock.get() + 1.0));
        let pace = Pace::new(2, 2).warmed();
        let [first, second] = in_blocks(pace, [&mut { tick }, &mut { tick }]).unwrap();
        assert_eq!(first.block_means(pace).0, [1.5, 10.5]);
        assert_eq!((first.0, second.0), (vec![1.0, 2.0, 10.0, 11.0], vec![4.0, 5.0, 7.0, 8.0]));
    }

    #[test]
    fn median_and_p99() {
        for (count, median, p99) in [(1, 1.0, None), (4, 2.5, None), (100, 50.5, Some(99.0)), (501, 251.0, Some(496.0))]
        {
            let samples = Samples((1..=count).rev().map(f64::from).collect());
            assert_eq!((samples.median(), samples.p99()), (median, p99));
        }
    }
}
