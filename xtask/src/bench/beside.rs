//! The hot paths of this build and of another, to show whether a change made one slower.

use anyhow::Result;

use super::report::{Row, Target};
use super::sampling::{Samples, in_blocks};
use super::setting::Setting;
use super::{command, network, start, terminal};

pub fn run(ours: &Setting, theirs: &Setting) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (work, pace) in
        [(start::AFTER_A_PAUSE, ours.paused(start::PAUSED_SAMPLES)), (start::BACK_TO_BACK, ours.bursts())]
    {
        rows.push(row(work, in_blocks(pace, [&mut start::sbx_run(ours)?, &mut start::sbx_run(theirs)?])?));
    }

    let samples = in_blocks(ours.bursts(), [&mut command::run_true(ours)?, &mut command::run_true(theirs)?])?;
    rows.push(row(command::WORK, samples));
    let samples = in_blocks(ours.bursts(), [&mut terminal::echo_hi(ours)?, &mut terminal::echo_hi(theirs)?])?;
    rows.push(row(terminal::WORK, samples));

    let server = network::Server::start(ours)?;
    let [mut one, mut other] = [server.download(ours)?, server.download(theirs)?];
    rows.push(row(&server.work(), in_blocks(ours.few(network::SAMPLES), [&mut one, &mut other])?));
    Ok(rows)
}

fn row(work: &str, [ours, theirs]: [Samples; 2]) -> Row {
    Row::new(work, "ms", ours).beside("the other build", theirs).target(Target::AtMost(1.1))
}
