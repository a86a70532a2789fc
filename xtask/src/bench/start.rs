//! The whole of `sbx run -- /bin/true`: back to back, and after a pause in which the daemon goes cold.

use std::time::Duration;

use anyhow::Result;

use super::peers::{self, BWRAP};
use super::report::{Row, Target};
use super::sampling::{Pace, Samples, interleave, timed};
use super::setting::Setting;

/// The daemon keeps a launcher ready for one second after a start.
const PAUSE: Duration = Duration::from_millis(1200);

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let mut sbx = sbx_run(setting)?;
    let mut bwrap = timed(peers::bwrap(setting, &["/bin/true"])?);
    let mut runc = timed(peers::runc(setting, &["/bin/true"])?);

    let mut rows = Vec::new();
    for (work, pace) in paces(setting) {
        let [ours, bwrap, runc] = interleave(pace, [&mut sbx, &mut bwrap, &mut runc])?;
        rows.push(Row::new(&work, "ms", ours.clone()).beside(BWRAP, bwrap).target(Target::AtMost(0.5)));
        rows.push(Row::new(&work, "ms", ours.clone()).beside("runc", runc));
        if let Some(p99) = ours.p99() {
            let tail = Row::new(format!("{work}: p99"), "ms", Samples::one(p99));
            rows.push(tail.beside("its median", Samples::one(ours.median())).target(Target::AtMost(3.0)));
        }
    }
    Ok(rows)
}

pub fn sbx_run(setting: &Setting) -> Result<impl FnMut() -> Result<f64>> {
    Ok(timed(setting.sbx(&["run", "--", "/bin/true"])?))
}

/// Each way to pace the starts, with the name of its row.
pub fn paces(setting: &Setting) -> [(String, Pace); 2] {
    [("back to back", setting.bursts()), ("after a pause", setting.turns(21).pausing(PAUSE))]
        .map(|(when, pace)| (format!("`sbx run -- /bin/true`, {when}"), pace))
}
