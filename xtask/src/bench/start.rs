//! The whole of `sbx run -- /bin/true`: back to back, and after a pause in which the daemon goes cold.

use std::time::Duration;

use anyhow::Result;

use super::peers::{self, BWRAP};
use super::report::{Row, Target};
use super::sampling::{Samples, interleave, timed};
use super::setting::Setting;

/// The daemon keeps a launcher ready for one second after a start.
const PAUSE: Duration = Duration::from_millis(1200);

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let mut sbx = timed(setting.sbx(&["run", "--", "/bin/true"])?);
    let mut bwrap = timed(peers::bwrap(setting, &["/bin/true"])?);
    let mut runc = timed(peers::runc(setting, &["/bin/true"])?);

    let mut rows = Vec::new();
    for (when, pace) in [("back to back", setting.bursts()), ("after a pause", setting.turns(21).pausing(PAUSE))] {
        let [ours, bwrap, runc] = interleave(pace, [&mut sbx, &mut bwrap, &mut runc])?;
        let work = format!("`sbx run -- /bin/true`, {when}");
        rows.push(Row::new(&work, "ms", ours.clone()).beside(BWRAP, bwrap).target(Target::AtMost(0.5)));
        rows.push(Row::new(&work, "ms", ours.clone()).beside("runc", runc));
        if let Some(p99) = ours.p99() {
            let tail = Row::new(format!("{work}: p99"), "ms", Samples::one(p99));
            rows.push(tail.beside("its median", Samples::one(ours.median())).target(Target::AtMost(3.0)));
        }
    }
    Ok(rows)
}
