//! A command in a lasting sandbox, beside starting it with no sandbox.

use anyhow::Result;
use serde_json::json;

use super::report::{Row, Target};
use super::sampling::{interleave, time, timed};
use super::setting::Setting;

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let mut wire = setting.connect()?;
    let id = wire.create(setting.spec(json!({})))?;
    let [ours, bare] =
        interleave(setting.bursts(), [&mut || time(|| wire.run_true(&id)), &mut timed(setting.command("/bin/true")?)])?;
    let row = Row::new("`run_command` of `/bin/true`, lasting sandbox", "ms", ours);
    Ok(vec![row.beside("a bare spawn", bare).target(Target::AtMost(1.5))])
}
