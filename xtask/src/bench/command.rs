//! A command in a lasting sandbox, beside starting it with no sandbox.

use anyhow::Result;
use serde_json::json;

use super::report::{Row, Target};
use super::sampling::{interleave, time, timed};
use super::setting::Setting;

pub const WORK: &str = "`run_command` of `/bin/true`, lasting sandbox";

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let [ours, bare] =
        interleave(setting.bursts(), [&mut run_true(setting)?, &mut timed(setting.command("/bin/true")?)])?;
    Ok(vec![Row::new(WORK, "ms", ours).beside("a bare spawn", bare).target(Target::AtMost(1.5))])
}

/// Makes a sandbox, and returns what times one command in it.
pub fn run_true(setting: &Setting) -> Result<impl FnMut() -> Result<f64>> {
    let mut wire = setting.connect()?;
    let id = wire.create(setting.spec(json!({})))?;
    Ok(move || time(|| wire.run_true(&id)))
}
