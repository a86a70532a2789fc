//! What deciding about a command adds to it in a lasting sandbox, and that mode `off` does not decide at all.

use anyhow::Result;
use serde_json::{Value, json};

use super::report::{Row, Target};
use super::sampling::{in_blocks, time};
use super::setting::Setting;

/// Quick to run, so that the decision's share is as large as it gets.
const LINE: &str = "test -d . && echo \"$PWD\" >/dev/null; /bin/true";

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let running = |mode: &str, params: Value| {
        let mut wire = setting.lasting(json!({ "approval": { "mode": mode } }))?;
        anyhow::Ok(move || time(|| wire.run(params.clone())))
    };
    let line = json!({ "command": LINE });
    let [auto, off] = in_blocks(setting.bursts(), [&mut running("auto", line.clone())?, &mut running("off", line)?])?;

    // The shell exits at once either way. Only a classifier would read the script in the first and not the second.
    let script = format!("{LINE}\n").repeat(100);
    let code = json!({ "command": "sh", "args": ["-c", format!("exit\n{script}")] });
    let data = json!({ "command": "sh", "args": ["-c", "exit", script] });
    let [code, data] = in_blocks(setting.bursts(), [&mut running("off", code)?, &mut running("off", data)?])?;
    Ok(vec![
        Row::new("`run_command` in approval mode `auto`", "ms", auto)
            .beside("mode `off`", off)
            .target(Target::AtMost(1.25)),
        Row::new("Mode `off`, a 100-line script that exits first", "ms", code)
            .beside("the script as mere data", data)
            .target(Target::AtMost(1.05)),
    ])
}
