//! A command in a lasting sandbox, beside starting it with no sandbox.

use anyhow::Result;
use serde_json::json;

use super::report::{Row, Target};
use super::sampling::{in_blocks, time, timed};
use super::setting::Setting;
use super::start::PAUSED_SAMPLES;
use crate::shell::Run;

pub const WORK: &str = "`run_command` of `/bin/true`, lasting sandbox";

pub fn exec(setting: &Setting) -> Result<Vec<Row>> {
    let id = setting.sbx(&["create"])?.read()?;
    let (mut sbx, mut bare) = (timed(setting.sbx(&["exec", &id, "/bin/true"])?), timed(setting.command("/bin/true")?));
    let [ours, bare] = in_blocks(setting.paused(PAUSED_SAMPLES), [&mut sbx, &mut bare])?;
    let row = Row::new("`sbx exec` of `/bin/true`, after a pause", "ms", ours);
    Ok(vec![row.beside("a bare spawn", bare).target(Target::AtMost(2.5)).goal(2.0)])
}

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let [ours, bare] =
        in_blocks(setting.bursts(), [&mut run_true(setting)?, &mut timed(setting.command("/bin/true")?)])?;
    Ok(vec![Row::new(WORK, "ms", ours).beside("a bare spawn", bare).target(Target::AtMost(1.5))])
}

/// Makes a sandbox, and returns what times one command in it.
pub fn run_true(setting: &Setting) -> Result<impl FnMut() -> Result<f64>> {
    let mut wire = setting.connect()?;
    let id = wire.create(setting.spec(json!({})))?;
    Ok(move || time(|| wire.run_true(&id)))
}
