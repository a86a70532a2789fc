//! The whole of `sbx run -- /bin/true`: after a pause, back to back, and in a workspace that has had no sandbox.

use std::process::Command;

use anyhow::{Context, Result};

use super::peers::{self, BWRAP};
use super::project;
use super::report::{Row, Target};
use super::sampling::{Samples, in_blocks, timed};
use super::setting::Setting;

pub const AFTER_A_PAUSE: &str = "`sbx run -- /bin/true`, after a pause";
pub const BACK_TO_BACK: &str = "`sbx run -- /bin/true`, back to back";
pub const PAUSED_SAMPLES: usize = 14;

const TRUE: [&str; 1] = ["/bin/true"];
const RUN: [&str; 3] = ["run", "--", "/bin/true"];

pub fn after_a_pause(setting: &Setting) -> Result<Vec<Row>> {
    let (mut sbx, mut bwrap) = (sbx_run(setting)?, timed(peers::bwrap(setting, &TRUE)?));
    let [ours, bwrap] = in_blocks(setting.paused(PAUSED_SAMPLES), [&mut sbx, &mut bwrap])?;
    Ok(vec![Row::new(AFTER_A_PAUSE, "ms", ours).beside(BWRAP, bwrap).target(Target::AtMost(0.6)).goal(0.5)])
}

pub fn back_to_back(setting: &Setting) -> Result<Vec<Row>> {
    let (mut sbx, mut bwrap) = (sbx_run(setting)?, timed(peers::bwrap(setting, &TRUE)?));
    let pace = setting.bursts();
    let [ours, bwrap] = in_blocks(pace, [&mut sbx, &mut bwrap])?;
    let row = Row::new(BACK_TO_BACK, "ms", ours.block_means(pace)).beside(BWRAP, bwrap.block_means(pace));
    let tail = ours.p99().map(|p99| {
        let row = Row::new(format!("{BACK_TO_BACK}: p99"), "ms", Samples::one(p99));
        row.beside("its median", Samples::one(ours.median())).target(Target::AtMost(3.0))
    });
    Ok([row.target(Target::AtMost(0.75)).goal(0.5)].into_iter().chain(tail).collect())
}

/// Each run has a repository of its own, so a sample follows a start in another one.
pub fn first(setting: &Setting) -> Result<Vec<Row>> {
    let pace = setting.paused(PAUSED_SAMPLES);
    let (mut sbx, mut bwrap) = (Vec::new(), Vec::new());
    for pair in project::copies(setting, "new", 2 * pace.runs())?.chunks(2) {
        let mut command = setting.sbx(&RUN)?;
        command.current_dir(&pair[0]);
        sbx.push(command);
        bwrap.push(peers::bwrap_in(setting, &pair[1], &TRUE)?);
    }
    let next = |commands: &mut Vec<Command>| timed(commands.pop().context("no repository is left")?)();
    let [ours, bwrap] = in_blocks(pace, [&mut || next(&mut sbx), &mut || next(&mut bwrap)])?;
    let row = Row::new("The first start in another workspace, after a pause", "ms", ours);
    Ok(vec![row.beside(BWRAP, bwrap).target(Target::AtMost(1.0)).goal(0.8)])
}

/// The peers that set no target, with fewer samples.
pub fn other_peers(setting: &Setting) -> Result<Vec<Row>> {
    let mut sbx = sbx_run(setting)?;
    let (mut sandlock, mut runc) = (timed(peers::sandlock(setting, &TRUE)?), timed(peers::runc(setting, &TRUE)?));
    let mut rows = Vec::new();
    for (work, pace) in [(AFTER_A_PAUSE, setting.paused(6)), (BACK_TO_BACK, setting.few(100).warmed())] {
        let [ours, sandlock, runc] = in_blocks(pace, [&mut sbx, &mut sandlock, &mut runc])?;
        rows.push(Row::new(work, "ms", ours.clone()).beside("sandlock", sandlock));
        rows.push(Row::new(work, "ms", ours).beside("runc", runc));
    }
    Ok(rows)
}

pub fn sbx_run(setting: &Setting) -> Result<impl FnMut() -> Result<f64>> {
    Ok(timed(setting.sbx(&RUN)?))
}
